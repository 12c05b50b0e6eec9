"""Trains a next-item model on MovieLens, eagerly and compiled, and reports hit rate and NDCG at 10 and step time.

python examples/movielens/next_item.py ml-100k/u.data --seeds 3

MovieLens is the work of GroupLens Research, University of Minnesota: https://grouplens.org/datasets/movielens/
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import fbgemm_gpu  # noqa: F401  (defines torch.ops.fbgemm)
import numpy as np
import pandas as pd
import torch
from ratings import RatingsError, read_ratings
from torch import Tensor, nn
from torch.nn import functional as F

import compilepath

WIDTH, HEADS, BLOCKS, LONGEST, DROPOUT = 64, 2, 2, 128, 0.2
USERS_IN_A_BATCH, LEARNING_RATE, TOP = 32, 3e-3, 10


class Block(nn.Module):
    """Takes jagged rows. For attention it pads them, attends, and drops the padding again."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(DROPOUT)
        self.feed = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        def padded(values: Tensor) -> Tensor:
            dense = torch.ops.fbgemm.jagged_to_padded_dense(values.contiguous(), [offsets], [LONGEST], 0.0)
            return dense.view(-1, LONGEST, HEADS, WIDTH // HEADS).transpose(1, 2)

        query, key, value = map(padded, self.project(x).chunk(3, 1))
        scores = query @ key.transpose(2, 3) / (WIDTH // HEADS) ** 0.5
        later = torch.ones(LONGEST, LONGEST, dtype=torch.bool, device=x.device).triu(1)
        attended = scores.masked_fill(later, -torch.inf).softmax(-1) @ value
        jagged = torch.ops.fbgemm.dense_to_jagged(attended.transpose(1, 2).flatten(2), [offsets], x.size(0))[0]
        x = x + self.dropout(self.mix(jagged))
        return x + self.dropout(self.feed(x))


class NextItem(nn.Module):
    def __init__(self, movies: int) -> None:
        super().__init__()
        self.movies, self.positions = nn.Embedding(movies, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.blocks, self.norm = nn.ModuleList(Block() for _ in range(BLOCKS)), nn.LayerNorm(WIDTH)
        for table in (self.movies, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def encode(self, ids: Tensor, positions: Tensor, offsets: Tensor) -> Tensor:
        x = self.movies(ids) * WIDTH**0.5 + self.positions(positions)
        for block in self.blocks:
            x = block(x, offsets)
        return self.norm(x)

    def forward(self, ids: Tensor, positions: Tensor, offsets: Tensor, following: Tensor) -> Tensor:
        return F.cross_entropy(self.encode(ids, positions, offsets) @ self.movies.weight.T, following)


class Batch(NamedTuple):
    ids: Tensor
    positions: Tensor
    offsets: Tensor
    following: Tensor  # the movie after each of `ids`


class Quality(NamedTuple):
    hit_rate: float
    ndcg: float


def histories_of(ratings: pd.DataFrame) -> list[Tensor]:
    """Each user's movies by time, numbered from 0. Training needs two of them, and the last is held out."""
    in_order = ratings.assign(movie=pd.factorize(ratings.movie, sort=True)[0]).sort_values("time", kind="stable")
    return [torch.tensor(movies.to_numpy()) for _, movies in in_order.groupby("user").movie if len(movies) >= 3]


def batch_of(histories: list[Tensor]) -> Batch:
    recent = [each[-LONGEST - 1 :] for each in histories]
    lengths = [len(each) - 1 for each in recent]
    ids, following = torch.cat([each[:-1] for each in recent]), torch.cat([each[1:] for each in recent])
    positions = torch.cat([torch.arange(length) for length in lengths])
    return Batch(ids, positions, torch.tensor([0, *lengths]).cumsum(0), following)


@torch.no_grad()
def quality(score: Callable[[Batch], Tensor], histories: list[Tensor]) -> Quality:
    """Ranks each user's last movie among all that they have not rated before. A tie, or a NaN, counts against it."""
    ranks = []
    for start in range(0, len(histories), USERS_IN_A_BATCH):
        users = histories[start : start + USERS_IN_A_BATCH]
        for scores, history in zip(score(batch_of(users)), users):
            is_ahead = ~(scores < scores[history[-1]])
            ranks.append(1 + int(is_ahead.index_fill(0, history, False).sum()))
    is_hit = np.array(ranks) <= TOP
    return Quality(float(is_hit.mean()), float((is_hit / np.log2(np.array(ranks) + 1)).mean()))


class Run:
    """Every seed reuses the model and its optimizer, and so one compilation."""

    def __init__(self, movies: int, compiled: bool) -> None:
        self.model = NextItem(movies)
        self.optimizer = torch.optim.Adam(self.model.parameters(), LEARNING_RATE)
        self.step = compilepath.compile_step(self.model, self.optimizer) if compiled else self.eager_step
        self.seconds: list[float] = []
        self.qualities: list[Quality] = []

    def eager_step(self, *batch: Tensor) -> None:
        self.optimizer.zero_grad()
        self.model(*batch).backward()
        self.optimizer.step()

    def train(self, histories: list[Tensor], seed: int, epochs: int) -> None:
        torch.manual_seed(seed)
        self.model.load_state_dict(NextItem(self.model.movies.num_embeddings).state_dict())
        self.optimizer.state.clear()
        self.model.train()
        for _ in range(epochs):
            for users in torch.randperm(len(histories)).split(USERS_IN_A_BATCH):
                batch = batch_of([histories[user][:-1] for user in users])
                start = time.perf_counter()
                self.step(*batch)
                self.seconds.append(time.perf_counter() - start)
        self.model.eval()
        self.qualities.append(quality(self.scores, histories))

    def scores(self, batch: Batch) -> Tensor:
        hidden = self.model.encode(batch.ids, batch.positions, batch.offsets)
        return hidden[batch.offsets[1:] - 1] @ self.model.movies.weight.T


def describe(qualities: list[Quality]) -> str:
    """The mean, and over several seeds the lowest and the highest."""
    parts = []
    for name, values in zip(("hit rate", "NDCG"), zip(*qualities)):
        spread = f" ({min(values):.4f} to {max(values):.4f})" if len(values) > 1 else ""
        parts.append(f"{name}@{TOP} {statistics.mean(values):.4f}{spread}")
    return ", ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="u.data, ratings.dat, ratings.csv, a RecBole .inter, or their folder")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=1, help="how many times to train, each from its own seed")
    options = parser.parse_args()
    if min(options.epochs, options.seeds) < 1:
        parser.error("--epochs and --seeds must be 1 or more")
    try:
        ratings = read_ratings(options.path)
    except RatingsError as error:
        raise SystemExit(str(error)) from None
    histories, movies = histories_of(ratings), ratings.movie.nunique()
    if not histories:
        raise SystemExit(f"{options.path}: too few ratings. No user has three.")
    print(f"{len(histories)} users, {movies} movies")

    runs = {"eager": Run(movies, compiled=False), "compiled": Run(movies, compiled=True)}
    for seed in range(options.seeds):
        for name, run in runs.items():
            run.train(histories, seed, options.epochs)
            print(f"seed {seed}, {name}: {describe(run.qualities[-1:])}", flush=True)
    counts = torch.cat([each[:-1] for each in histories]).bincount(minlength=movies)
    popularity = quality(lambda batch: counts.expand(len(batch.offsets) - 1, -1), histories)
    print(f"{'popularity':10}  {describe([popularity])}")
    for name, run in runs.items():
        first, median = run.seconds[0], statistics.median(run.seconds[1:] or run.seconds)
        print(f"{name:10}  {describe(run.qualities)}, {1e3 * median:.1f} ms a step after a first of {first:.1f} s")


if __name__ == "__main__":
    main()
