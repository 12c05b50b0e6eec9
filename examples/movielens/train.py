"""Trains one ranker twice on MovieLens, eagerly and compiled, and reports held-out AUC and step time.

python examples/movielens/train.py ml-100k/u.data
python examples/movielens/train.py ml-100k/u.data --device cuda --sharded --pipeline

MovieLens is the work of GroupLens Research, University of Minnesota: https://grouplens.org/datasets/movielens/
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from ratings import RatingsError, read_ratings
from sharding import join_ranks, shard
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from visits import KEYS, LIKED_FROM, Batch, Visits

import compilepath

WIDTH = 32
ADAGRAD = {"lr": 0.03, "eps": 1e-5}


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
        logits = self.head(torch.cat([*(pooled[key] for key in KEYS), *matches], dim=1))[:, 0]
        return nn.functional.binary_cross_entropy_with_logits(logits, liked), logits.detach()


class Run:
    """A ranker and its optimizers. `losses` trains, on one batch of each rank's at a time."""

    def __init__(self, visits: Visits, device: torch.device, sharded: bool = False) -> None:
        torch.manual_seed(0)
        ranker = Ranker(int(visits.users.max()) + 1, int(visits.movies.max()) + 1).to(device)
        self.device, self.optimizers = device, [torch.optim.Adam(ranker.head.parameters(), lr=1e-3)]
        if sharded:
            self.model = shard(ranker, device, ADAGRAD)
        else:
            self.model = ranker
            self.optimizers.append(torch.optim.Adagrad(ranker.tables.parameters(), **ADAGRAD))
        self.scorer = compilepath.compile(self.model) if sharded or device.type != "cpu" else self.model

    def moved(self, batch: Batch) -> Batch:
        return batch[0].to(self.device), batch[1].to(self.device)


class Eager(Run):
    """The reference. It is on the CPU and not sharded, so it trains on the mean of all ranks' losses."""

    def losses(self, rounds: Iterator[list[Batch]], rank: int) -> Iterator[Tensor]:
        for batches in rounds:
            self.model.zero_grad()
            losses = torch.stack([self.model(*self.moved(batch))[0] for batch in batches])
            losses.mean().backward()
            for optimizer in self.optimizers:
                optimizer.step()
            yield losses[rank].detach()


class Compiled(Run):
    def __init__(self, visits: Visits, device: torch.device, sharded: bool) -> None:
        super().__init__(visits, device, sharded)
        self.step = compilepath.compile_step(self.model, self.optimizers)

    def losses(self, rounds: Iterator[list[Batch]], rank: int) -> Iterator[Tensor]:
        for batches in rounds:
            yield self.step(*self.moved(batches[rank]))[0]
        self.step.check()


class Pipelined(Run):
    def __init__(self, visits: Visits, device: torch.device, sharded: bool) -> None:
        super().__init__(visits, device, sharded)
        self.pipeline = compilepath.CompiledAutogradPipeline(
            self.model, self.optimizers, device, custom_model_fwd=self.forward
        )

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        loss, _ = self.model(*batch)
        return loss, loss.detach()

    def losses(self, rounds: Iterator[list[Batch]], rank: int) -> Iterator[Tensor]:
        loader = (batches[rank] for batches in rounds)
        with contextlib.suppress(StopIteration):
            while True:
                yield self.pipeline.progress(loader)


class Clock:
    """Leaves out the time that making batches takes."""

    def __init__(self) -> None:
        self._paused = 0.0

    def now(self) -> float:
        return time.perf_counter() - self._paused

    def rounds(self, batches: Iterator[Batch], ranks: int) -> Iterator[list[Batch]]:
        """One batch for each rank. A last few that would leave a rank without one are dropped."""
        start = time.perf_counter()
        for each in zip(*[batches] * ranks):
            self._paused += time.perf_counter() - start
            yield list(each)
            start = time.perf_counter()


def auc(scores: np.ndarray, liked: np.ndarray) -> float:
    """The chance that a liked movie scores above one that was not. A tie counts half."""
    positives, negatives = int(liked.sum()), int((~liked).sum())
    ranks = pd.Series(scores).rank().to_numpy()
    return float((ranks[liked].sum() - positives * (positives + 1) / 2) / (positives * negatives))


@torch.no_grad()
def held_out_auc(run: Run, visits: Visits) -> float:
    scores = torch.cat([run.scorer(*run.moved(batch))[1] for batch in visits.batches(1024, held_out=True)])
    return auc(scores.cpu().numpy(), visits.liked[visits.is_held_out])


def popularity_auc(visits: Visits) -> float:
    """The mark to beat: each movie scored by its share of likes, the same for every user."""
    seen = ~visits.is_held_out
    likes, ratings = np.bincount(visits.movies, visits.liked & seen), np.bincount(visits.movies, seen)
    return auc(((likes + 1) / (ratings + 2))[visits.movies[~seen]], visits.liked[~seen])


def train(visits: Visits, options: argparse.Namespace, device: torch.device) -> None:
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if options.sharded else (0, 1)
    compiled = (Pipelined if options.pipeline else Compiled)(visits, device, options.sharded)
    runs, clock = {"eager": Eager(visits, torch.device("cpu")), "compiled": compiled}, Clock()
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for epoch in range(options.epochs):
        losses: dict[str, list[float]] = {name: [] for name in runs}
        # They take turns, so that the machine's noise hits both, and each gets its own copy of a batch.
        running = {
            name: run.losses(clock.rounds(visits.batches(options.visits, seed=epoch), ranks), rank)
            for name, run in runs.items()
        }
        while running:
            for name, steps in list(running.items()):
                start, loss = clock.now(), next(steps, None)
                if loss is None:
                    del running[name]
                else:
                    losses[name].append(float(loss))
                    seconds[name].append(clock.now() - start)
        if not losses["eager"]:
            raise SystemExit(f"there are fewer batches than the {ranks} ranks; lower --visits")
        means = ", ".join(f"{name} {statistics.mean(each):.4f}" for name, each in losses.items())
        report(f"epoch {epoch + 1}: loss {means}")
    report(f"{'popularity':10}  held-out AUC {popularity_auc(visits):.4f}")
    for name, run in runs.items():
        first, median = seconds[name][0], statistics.median(seconds[name][1:] or seconds[name])
        timing = f"{1e3 * median:.2f} ms a step on {run.device}, after a first step of {first:.1f} s"
        report(f"{name:10}  held-out AUC {held_out_auc(run, visits):.4f}, {timing}")


def report(line: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="u.data, ratings.dat, ratings.csv, a RecBole .inter, or their folder")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--visits", type=int, default=32, help="visits in a batch")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--sharded", action="store_true", help="shard the tables, over torchrun's ranks if any")
    parser.add_argument("--pipeline", action="store_true", help="train through CompiledAutogradPipeline")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"--device cuda: torch {torch.__version__} sees no GPU")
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
    device = join_ranks(torch.device(options.device)) if options.sharded else torch.device(options.device)
    try:
        report(
            f"{len(visits.liked)} ratings by {visits.users.max() + 1} users of {visits.movies.max() + 1} movies, "
            f"{visits.is_held_out.sum()} held out"
        )
        train(visits, options, device)
    finally:
        if options.sharded:
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
