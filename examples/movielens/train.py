"""Trains one ranker twice on MovieLens, eagerly and compiled, and reports held-out AUC and step time.

python examples/movielens/train.py ml-100k/u.data

MovieLens is the work of GroupLens Research, University of Minnesota: https://grouplens.org/datasets/movielens/
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from ratings import RatingsError, read_ratings
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from visits import KEYS, LIKED_FROM, Visits

import compilepath

WIDTH = 32


class Ranker(nn.Module):
    def __init__(self, users: int, movies: int) -> None:
        super().__init__()
        configs = [
            EmbeddingBagConfig(
                users if key == "user" else movies, WIDTH, key, feature_names=[key], pooling=PoolingType.MEAN
            )
            for key in KEYS
        ]
        self.tables = EmbeddingBagCollection(configs)
        self.head = nn.Sequential(nn.Linear(7 * WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, features: KeyedJaggedTensor, liked: Tensor) -> tuple[Tensor, Tensor]:
        pooled = self.tables(features)
        matches = [pooled[key] * pooled["movie"] for key in ("user", "liked", "disliked")]
        logits = self.head(torch.cat([pooled.values(), *matches], dim=1))[:, 0]
        return nn.functional.binary_cross_entropy_with_logits(logits, liked), logits.detach()


def build(visits: Visits) -> tuple[nn.Module, list[torch.optim.Optimizer]]:
    torch.manual_seed(0)
    model = Ranker(int(visits.users.max()) + 1, int(visits.movies.max()) + 1)
    for_tables = torch.optim.Adagrad(model.tables.parameters(), lr=0.03, eps=1e-5)
    return model, [for_tables, torch.optim.Adam(model.head.parameters(), lr=1e-3)]


def eager_step(model: nn.Module, optimizers: list[torch.optim.Optimizer]) -> Callable[..., tuple[Tensor, Tensor]]:
    def step(features: KeyedJaggedTensor, liked: Tensor) -> tuple[Tensor, Tensor]:
        model.zero_grad()
        loss, logits = model(features, liked)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        return loss.detach(), logits

    return step


def auc(scores: np.ndarray, liked: np.ndarray) -> float:
    """The chance that a liked movie scores above one that was not. A tie counts half."""
    positives, negatives = int(liked.sum()), int((~liked).sum())
    ranks = pd.Series(scores).rank().to_numpy()
    return float((ranks[liked].sum() - positives * (positives + 1) / 2) / (positives * negatives))


@torch.no_grad()
def held_out_auc(model: nn.Module, visits: Visits) -> float:
    scores = torch.cat([model(*batch)[1] for batch in visits.batches(1024, held_out=True)])
    return auc(scores.numpy(), visits.liked[visits.is_held_out])


def popularity_auc(visits: Visits) -> float:
    """The mark to beat: each movie scored by its share of likes, the same for every user."""
    seen = ~visits.is_held_out
    likes, ratings = np.bincount(visits.movies, visits.liked & seen), np.bincount(visits.movies, seen)
    return auc(((likes + 1) / (ratings + 2))[visits.movies[~seen]], visits.liked[~seen])


def train(visits: Visits, epochs: int, batch_size: int) -> None:
    eager, compiled = build(visits), build(visits)
    models = {"eager": eager[0], "compiled": compiled[0]}
    steps = {"eager": eager_step(*eager), "compiled": compilepath.compile_step(*compiled)}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for epoch in range(epochs):
        losses: dict[str, list[float]] = {name: [] for name in steps}
        # They take turns, so that the machine's noise hits both, and each gets its own copy of a batch.
        for copies in zip(*(visits.batches(batch_size, seed=epoch) for _ in steps)):
            for (name, step), batch in zip(steps.items(), copies):
                start = time.perf_counter()
                losses[name].append(float(step(*batch)[0]))
                seconds[name].append(time.perf_counter() - start)
        report = ", ".join(f"{name} {statistics.mean(each):.4f}" for name, each in losses.items())
        print(f"epoch {epoch + 1}: loss {report}", flush=True)
    print(f"{'popularity':10}  held-out AUC {popularity_auc(visits):.4f}")
    for name, model in models.items():
        first, median = seconds[name][0], statistics.median(seconds[name][1:] or seconds[name])
        timing = f"{1e3 * median:.2f} ms a step, after a first step of {first:.1f} s"
        print(f"{name:10}  held-out AUC {held_out_auc(model, visits):.4f}, {timing}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="u.data, ratings.dat, ratings.csv, a RecBole .inter, or their folder")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--visits", type=int, default=32, help="visits in a batch")
    options = parser.parse_args()
    if min(options.epochs, options.visits) < 1:
        parser.error("--epochs and --visits must be 1 or more")
    try:
        visits = Visits(read_ratings(options.path))
    except RatingsError as error:
        raise SystemExit(str(error)) from None
    if len(set(visits.liked[visits.is_held_out])) < 2:
        raise SystemExit(
            f"{options.path}: too few ratings for an AUC. The last fifth of the users' ratings must hold "
            f"some of {LIKED_FROM} or more, and some below."
        )
    print(
        f"{len(visits.liked)} ratings by {visits.users.max() + 1} users of {visits.movies.max() + 1} movies, "
        f"{visits.is_held_out.sum()} held out",
        flush=True,
    )
    train(visits, options.epochs, options.visits)


if __name__ == "__main__":
    main()
