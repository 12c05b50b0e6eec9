"""Ratings in MovieLens's shape."""

import numpy as np
import pandas as pd


def made_up_ratings(users=150, movies=40):
    """Users like the movies of their own parity, so a movie's popularity says nothing."""
    random = np.random.default_rng(0)
    rows = [
        (10 + user, 3 * movie, 5 if (user + movie) % 2 else 2, 900000000 + place)
        for user in range(users)
        for place, movie in enumerate(random.permutation(movies)[: random.integers(20, movies)])
    ]
    return pd.DataFrame(rows, columns=["user", "movie", "rating", "time"]).sample(frac=1, random_state=0)
