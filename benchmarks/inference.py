"""Inference latency of an exported package, against eager TorchRec and FBGEMM's fused tables.

python benchmarks/inference.py [--workloads criteo ranking] [--batches 1 256] [--rounds 30]
"""

import argparse
import copy
import re
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch._inductor.codecache
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor, KeyedTensor
from workloads import WORKLOADS, Workload, build_batch, build_model

import compilepath

CALLS_PER_TURN = 10


class Scorer(nn.Module):
    """The MLP ranker without its loss."""

    def __init__(self, ranker: nn.Module) -> None:
        super().__init__()
        self.tables, self.head = ranker.tables, ranker.head

    def forward(self, dense: Tensor, features: KeyedJaggedTensor) -> Tensor:
        return self.head(torch.cat([dense, self.tables(features).values()], dim=1))


class FusedTables(nn.Module):
    """FBGEMM called directly, on a batch whose keys are already in the tables' order."""

    def __init__(self, tables: EmbeddingBagCollection) -> None:
        super().__init__()
        weights = [bag.weight for bag in tables.embedding_bags.values()]
        self.widths = [weight.size(1) for weight in weights]
        self.fused = SplitTableBatchedEmbeddingBagsCodegen(
            [(*weight.shape, EmbeddingLocation.HOST, ComputeDevice.CPU) for weight in weights]
        )
        for target, weight in zip(self.fused.split_embedding_weights(), weights):
            target.copy_(weight)

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        return KeyedTensor(features.keys(), self.widths, self.fused(features.values(), features.offsets()))


def with_fused_tables(model: nn.Module) -> nn.Module:
    tables = next(module for module in model.modules() if isinstance(module, EmbeddingBagCollection))
    return copy.deepcopy(model, {id(tables): FusedTables(tables)})


def request(w: Workload, seed: int, size: int) -> tuple[Tensor, KeyedJaggedTensor]:
    batch = build_batch(w, seed, size)
    return batch.dense_features, batch.sparse_features


def race(contenders: dict[str, tuple[Callable[..., Any], Callable[[int], Any]]], rounds: int) -> dict[str, float]:
    """Median seconds a call. Contenders take turns, and every call gets a new request, made outside the clock."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds + 2):
        for name, (run, make) in contenders.items():
            for arguments in [make(turn * CALLS_PER_TURN + call) for call in range(CALLS_PER_TURN)]:
                start = time.perf_counter()
                run(*arguments)
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[2 * CALLS_PER_TURN :]) for name, each in times.items()}


@contextmanager
def added_memory() -> Iterator[list[int]]:
    """Samples of this process's growth in bytes, without mapped files. There are none off Linux."""
    status, samples, done = Path("/proc/self/status"), [], threading.Event()

    def used() -> int:
        return int(re.search(r"RssAnon:\s*(\d+)", status.read_text())[1]) * 1024

    def sample(before: int) -> None:
        while not done.wait(0.01):
            samples.append(used() - before)

    if status.exists():
        threading.Thread(target=sample, args=(used(),), daemon=True).start()
    try:
        yield samples
    finally:
        done.set()


def measure_tracing() -> None:
    """Export time and symbols by the number of features."""
    for count in (2, 8, 400):
        w = replace(WORKLOADS["ranking"], features=count, rows=100)
        model, example = Scorer(build_model(w)), request(w, 0, 16)
        start = time.perf_counter()
        symbols = len(compilepath.export(model, example).program.range_constraints)
        if count > 2:  # the first export pays for imports
            print(f"{count} features: export {time.perf_counter() - start:.2f} s, {symbols} symbols")


@torch.no_grad()
def measure(name: str, batches: Sequence[int], rounds: int, folder: Path) -> None:
    w = WORKLOADS[name]
    with torch.enable_grad():
        trained = build_model(w)
    eager = (trained.model if w.dlrm else Scorer(trained)).eval()
    fused = with_fused_tables(eager)
    with added_memory() as peak:
        start = time.perf_counter()
        exported = compilepath.export(eager, request(w, 0, w.samples))
        traced = time.perf_counter()
        exported.save(folder / f"{name}.pt2")
        saved = time.perf_counter()
        exported.package(folder / f"{name}.pt2")
        packaged = time.perf_counter()
    print(f"{name}: export {traced - start:.1f} s, save {saved - traced:.1f} s, package {packaged - saved:.1f} s")
    if peak:
        print(f"  peak memory beyond the model's: {max(peak) / (w.features * w.rows * w.width * 4):.2f}x the tables")
    package = torch._inductor.aoti_load_package(str(folder / f"{name}.pt2"))

    def flatten_and_run(*arguments: Any) -> Tensor:
        return package(*exported.flatten(*arguments))

    for size in batches:

        def make(seed: int, size: int = size) -> Any:
            return request(w, seed, size)

        for other in (fused, flatten_and_run):
            torch.testing.assert_close(other(*make(1)), eager(*make(1)), rtol=1e-3, atol=1e-4)
        contenders = {
            "eager": (eager, make),
            "FBGEMM": (fused, make),
            "package": (package, lambda seed: exported.flatten(*make(seed))),
            "flatten + package": (flatten_and_run, make),
        }
        times = race(contenders, rounds)
        results = (f"{who} {seconds * 1e3:.3f} ms ({times['eager'] / seconds:.2f}x)" for who, seconds in times.items())
        print(f"  batch {size}: " + ", ".join(results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fixed = [name for name, w in WORKLOADS.items() if not w.user_features]
    parser.add_argument("--workloads", nargs="+", choices=fixed, default=["criteo", "ranking"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 256])
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    measure_tracing()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.workloads:
            measure(name, options.batches, options.rounds, Path(folder))


if __name__ == "__main__":
    main()
