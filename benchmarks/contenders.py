"""The ways to train a workload that the benchmarks compare, and the check that they train alike."""

import platform
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fbgemm_gpu
import torch
from torchrec.datasets.utils import Batch
from workloads import Workload, build_batch, build_model, build_optimizer

import compilepath
from compilepath.demo.stock import one_bag_per_sample, with_fused_tables
from compilepath.demo.timing import loop_step, take_turns

STEP, WRAPPER, TORCH_DENSE = ROUTES = "compile_step", "compile", "dense_kernels=False"


@dataclass(frozen=True)
class Trainer:
    step: Callable[[Batch], Any]
    expands: bool = False  # takes one bag per sample; expanding is not timed

    def arguments(self, w: Workload, seed: int) -> tuple[Batch]:
        batch = build_batch(w, seed)
        if self.expands:
            batch.sparse_features = one_bag_per_sample(batch.sparse_features)
        return (batch,)


def ours(w: Workload, route: str = STEP) -> Trainer:
    warnings.simplefilter("error", compilepath.SlowPathWarning)  # timing a fallback would mislead
    model = build_model(w)
    if route == WRAPPER:
        return Trainer(loop_step(compilepath.compile(model), build_optimizer(w, model)))
    options = {"dense_kernels": route != TORCH_DENSE}
    return Trainer(compilepath.compile_step(model, build_optimizer(w, model), options=options))


def stock(w: Workload) -> dict[str, Trainer]:
    """FBGEMM's fused tables under `DistributedModelParallel`, in each set-up that can be the fastest."""
    trainers = {"stock": Trainer(_stock_step(w, False)), "stock, dense compiled": Trainer(_stock_step(w, True))}
    if w.user_features:  # on a CPU, FBGEMM pads a variable batch
        trainers["stock, dense compiled, expanded"] = Trainer(_stock_step(w, True), expands=True)
    return trainers


def _stock_step(w: Workload, compile_dense: bool) -> Callable[[Batch], Any]:
    sharded = with_fused_tables(build_model(w), torch.device("cpu"))
    if compile_dense:
        parent = sharded.module.model if w.dlrm else sharded.module
        for name in ("dense_arch", "inter_arch", "over_arch") if w.dlrm else ("head",):
            setattr(parent, name, torch.compile(getattr(parent, name)))  # Module.compile() would skip a Sequential
    return loop_step(sharded, build_optimizer(w, sharded.module))


def warm_up(w: Workload, trainers: Mapping[str, Trainer], steps: int = 6) -> dict[str, float]:
    """Compiles every trainer and returns the seconds that took. Fails unless all reach the first one's losses."""
    seconds, losses = {}, {}
    for name, trainer in trainers.items():
        batches = [trainer.arguments(w, seed) for seed in range(steps)]
        start = time.perf_counter()
        losses[name] = [float(trainer.step(*batch)[0]) for batch in batches]
        seconds[name] = time.perf_counter() - start
    reference, *others = losses
    for name in others:
        message = f"{name} has the losses {losses[name]}, but {reference} has {losses[reference]}"
        torch.testing.assert_close(losses[name], losses[reference], rtol=2e-3, atol=1e-4, msg=message)
    return seconds


def race(w: Workload, trainers: Mapping[str, Trainer], rounds: int, steps: int = 8) -> dict[str, float]:
    """Median milliseconds a step. Trainers take turns on equal batches, each built anew."""
    contenders = {
        name: (trainer.step, lambda seed, trainer=trainer: trainer.arguments(w, seed))
        for name, trainer in trainers.items()
    }
    return take_turns(contenders, rounds, steps, first=100)


def fastest_stock(milliseconds: Mapping[str, float]) -> float:
    return min(value for name, value in milliseconds.items() if name not in ROUTES)


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    processor = names[0] if names else platform.machine()
    return f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}, FBGEMM {fbgemm_gpu.__version__}"
