"""Sharded training on gloo ranks of this machine, beside TorchRec's `TrainPipelineSparseDist`.

python benchmarks/sharded.py [WORKLOAD ...] [--ranks 2] [--at-least 1.5]
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from contenders import describe_machine
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from workloads import WORKLOADS, Workload, build_batch, build_model, build_optimizer

import compilepath
from compilepath.demo.stock import one_bag_per_sample, with_fused_tables

CPU = torch.device("cpu")
STOCK, EXPANDED, PIPELINE, STEP = (
    "stock pipeline",
    "stock pipeline, expanded",
    "CompiledAutogradPipeline",
    "compile_step",
)
Progress = Callable[[Iterator[Any]], Any]


def build_trainer(w: Workload, name: str) -> Progress:
    model = with_fused_tables(build_model(w), CPU)
    optimizer = build_optimizer(w, model)
    if name == STEP:
        step = compilepath.compile_step(model, optimizer)
        return lambda batches: step(next(batches))[1]
    kind = compilepath.CompiledAutogradPipeline if name == PIPELINE else TrainPipelineSparseDist
    return kind(model, optimizer, CPU).progress


def take_turn(w: Workload, name: str, progress: Progress, steps: range) -> tuple[float, list[Any]]:
    """Milliseconds a step on the slowest rank, and the outputs. Building and expanding batches is not timed."""
    batches = [build_batch(w, step * dist.get_world_size() + dist.get_rank()) for step in steps]
    for batch in batches if name == EXPANDED else ():
        batch.sparse_features = one_bag_per_sample(batch.sparse_features)
    loader = iter(batches)
    dist.barrier()
    start = time.perf_counter()
    outputs = [progress(loader) for _ in steps]
    dist.barrier()
    return 1e3 * (time.perf_counter() - start) / len(steps), outputs


def race(w: Workload, rounds: int, steps: int) -> dict[str, float]:
    """Median milliseconds a step. Fails unless every trainer starts out with stock's outputs."""
    names = [STOCK, *[EXPANDED] * bool(w.user_features), PIPELINE, STEP]  # on a CPU, FBGEMM pads a variable batch
    trainers = {name: build_trainer(w, name) for name in names}
    outputs = {name: take_turn(w, name, progress, range(6))[1] for name, progress in trainers.items()}
    for name in names:
        torch.testing.assert_close(
            outputs[name], outputs[STOCK], rtol=1e-2, atol=1e-2, msg=f"{name} differs from stock"
        )
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(1, rounds + 1):
        for name, progress in trainers.items():
            times[name].append(take_turn(w, name, progress, range(turn * steps, (turn + 1) * steps))[0])
    return {name: statistics.median(each) for name, each in times.items()}


def run_rank(rank: int, options: argparse.Namespace, folder: str) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // options.ranks))
    warnings.simplefilter("error", compilepath.SlowPathWarning)  # timing a fallback would mislead
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=options.ranks)
    lines, lowest = [f"{options.ranks} ranks, table-wise; each on {describe_machine()}"], float("inf")
    for name in options.workloads or ("ranking", "variable"):
        milliseconds = race(WORKLOADS[name], options.rounds, options.steps)
        stock = min(milliseconds.get(each, float("inf")) for each in (STOCK, EXPANDED))
        lines.append(f"\n{name:28}{'ms a step':>10}{'speed-up':>10}")
        lines += [f"  {who:26}{each:10.2f}{stock / each:10.2f}" for who, each in milliseconds.items()]
        lowest = min(lowest, stock / milliseconds[PIPELINE])
    dist.destroy_process_group()
    if rank == 0:
        print("\n".join(lines), flush=True)
        if lowest < options.at_least:
            raise SystemExit(f"the pipeline's speed-up is {lowest:.2f}, below {options.at_least}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=8, help="turns that each trainer takes")
    parser.add_argument("--steps", type=int, default=20, help="in a turn, which fills and drains the pipelines")
    parser.add_argument("--at-least", type=float, default=0.0, help="fail if the pipeline's speed-up is lower")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload {min(unknown)!r}; choose from {', '.join(WORKLOADS)}")
    if os.uname().sysname == "Linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (options, folder), options.ranks)


if __name__ == "__main__":
    main()
