"""Cuts ratings into visits, and packs visits into variable batches.

A visit is a few ratings in a row by one user. They share the user's features, which a batch therefore stores once.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

KEYS = ["user", "liked", "disliked", "movie"]
LIKED_FROM = 4
HELD_OUT_PART = 5  # the last fifth of each user's ratings
VISIT_LENGTH = 8
HISTORY_LENGTH = 50

Batch = tuple[KeyedJaggedTensor, Tensor]


class Visits:
    def __init__(self, ratings: pd.DataFrame) -> None:
        # Many ratings share a second. A hash orders those without regard to the file's order or a movie's age.
        ratings = ratings.assign(tie=pd.util.hash_pandas_object(ratings[["user", "movie"]], index=False))
        ratings = ratings.sort_values(["user", "time", "tie"])
        self.users, self.movies = (pd.factorize(ratings[name], sort=True)[0] for name in ("user", "movie"))
        self.liked = ratings["rating"].to_numpy() >= LIKED_FROM

        counts = np.bincount(self.users)
        self._first = counts.cumsum() - counts
        self._first_held_out = self._first + counts - counts // HELD_OUT_PART
        rows = np.arange(len(ratings))
        self.is_held_out = rows >= self._first_held_out[self.users]
        place = rows - np.where(self.is_held_out, self._first_held_out[self.users], self._first[self.users])
        self._starts = np.flatnonzero(place % VISIT_LENGTH == 0)
        self._stops = np.append(self._starts[1:], len(ratings))

    def batches(self, size: int, held_out: bool = False, seed: int = 0) -> Iterator[Batch]:
        """`size` visits at a time. Those to train on are shuffled."""
        visits = np.flatnonzero(self.is_held_out[self._starts] == held_out)
        if not held_out:
            np.random.default_rng(seed).shuffle(visits)
        for first in range(0, len(visits), size):
            yield self._batch(visits[first : first + size])

    def _history(self, start: int, liked: bool) -> np.ndarray:
        """Only what came before the visit, and nothing held out: anything else would give labels away."""
        user = self.users[start]
        earlier = slice(self._first[user], min(start, self._first_held_out[user]))
        return self.movies[earlier][self.liked[earlier] == liked][-HISTORY_LENGTH:]

    def _batch(self, visits: np.ndarray) -> Batch:
        starts, stops = self._starts[visits], self._stops[visits]
        rows = np.concatenate([np.arange(start, stop) for start, stop in zip(starts, stops)])
        histories = [self._history(start, liked) for liked in (True, False) for start in starts]
        visit_of_row = np.repeat(np.arange(len(visits)), stops - starts)
        features = KeyedJaggedTensor(
            KEYS,
            torch.from_numpy(np.concatenate([self.users[starts], *histories, self.movies[rows]])),
            lengths=torch.tensor([1] * len(visits) + [len(each) for each in histories] + [1] * len(rows)),
            stride_per_key_per_rank=[[len(visits)]] * 3 + [[len(rows)]],
            inverse_indices=(KEYS, torch.from_numpy(np.stack([visit_of_row] * 3 + [np.arange(len(rows))]))),
        )
        return features, torch.from_numpy(self.liked[rows]).float()
