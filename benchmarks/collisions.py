"""A training step with managed collision, beside the same TorchRec modules in eager.

python benchmarks/collisions.py [WORKLOAD ...]
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from contenders import describe_machine
from torch import nn
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule
from workloads import WORKLOADS, Workload, build_batch, build_model, build_optimizer

import compilepath
from compilepath.demo.timing import loop_step

INTERVAL = 20  # steps between evictions


class Managed(nn.Module):
    def __init__(self, bags: Any) -> None:
        super().__init__()
        configs, cpu = bags.embedding_bag_configs(), torch.device("cpu")
        maps = {
            c.name: MCHManagedCollisionModule(c.num_embeddings, cpu, LFU_EvictionPolicy(), INTERVAL) for c in configs
        }
        self.managed = ManagedCollisionEmbeddingBagCollection(bags, ManagedCollisionCollection(maps, configs))

    def forward(self, features: Any) -> Any:
        return self.managed(features)[0]


def build_step(w: Workload, compiled: bool) -> Callable[..., Any]:
    model: Any = build_model(w)
    owner, name = (model.model.sparse_arch, "embedding_bag_collection") if w.dlrm else (model, "tables")
    setattr(owner, name, Managed(getattr(owner, name)))
    return (compilepath.compile_step if compiled else loop_step)(model, build_optimizer(w, model))


def race(w: Workload, rounds: int) -> list[float]:
    """Eager's and our milliseconds a step: the median of turns that each hold one eviction."""
    steps, times = [build_step(w, compiled) for compiled in (False, True)], ([], [])
    for turn in range(rounds + 1):
        losses = []
        for step, own in zip(steps, times):
            batches = [build_batch(w, turn * INTERVAL + index) for index in range(INTERVAL)]
            for batch in batches:
                batch.sparse_features.values().mul_(10**12 + 39)
            start = time.perf_counter()
            losses.append([float(step(batch)[0]) for batch in batches])
            own.append(1e3 * (time.perf_counter() - start) / INTERVAL)
        torch.testing.assert_close(*losses, rtol=1e-2, atol=1e-3)
    return [statistics.median(each[1:]) for each in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="criteo, ranking or heavy")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.workloads) - {name for name, w in WORKLOADS.items() if not w.user_features}:
        parser.error(f"no workload {min(unknown)!r} with a fixed batch")
    warnings.simplefilter("error", compilepath.SlowPathWarning)  # timing a fallback would mislead
    print(describe_machine())
    for name in options.workloads or ("criteo", "ranking"):
        eager, ours = race(WORKLOADS[name], options.rounds)
        print(f"{name:10}{eager:8.1f} ms eager{ours:8.1f} ms compile_step{eager / ours:6.1f}x", flush=True)


if __name__ == "__main__":
    main()
