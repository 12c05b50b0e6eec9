"""Simulated: one rank of a large job, on torch's fake process group. No data travels.

python benchmarks/many_ranks.py [RANKS ...]

The rank holds one of eight table-wise tables. Every other rank is taken to send it what it sends itself.
"""

import argparse
import statistics
import time
import warnings
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from contenders import describe_machine
from processes import in_new_process
from torch.testing._internal.distributed.fake_pg import FakeStore
from workloads import Workload, build_batch, build_model, build_optimizer

import compilepath
from compilepath.demo.stock import with_fused_tables

WORKLOAD = Workload(features=8, rows=100_000, width=32, samples=128, bag=10)


class Row(NamedTuple):
    ranks: int
    ids: int  # received
    operators: int  # in Inductor's graph, other than arithmetic on sizes
    symbols: int
    collectives: int
    first_step: float  # seconds of this process's CPU time, without the C++ compiler's
    step: float  # milliseconds of CPU time
    scratch: float  # MiB: the most that a step holds at once, as torch's allocator counts it


class Echo:
    """Stands in for the input dist's all-to-alls, and for their handles."""

    calls = 0

    def __call__(self, received: Any, sent: Any, arriving: Any = None, leaving: Any = None, **_: Any) -> "Echo":
        own = sent[0] if leaving is None else sent[: leaving[0]]
        received.view(dist.get_world_size(), *own.shape).copy_(own)
        self.calls += 1
        return self

    def wait(self) -> None:
        """The copy is done."""


def peak_bytes(profile: Any) -> int:
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return int(torch.tensor([0, *changes]).cumsum(0).max())


def measure(ranks: int) -> Row:
    warnings.simplefilter("error", compilepath.SlowPathWarning)
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    model, graphs = with_fused_tables(build_model(WORKLOAD), torch.device("cpu")), list[list[torch.fx.Node]]()
    options = {"post_grad_custom_pre_pass": lambda graph: graphs.append(list(graph.nodes))}
    step = compilepath.compile_step(model, build_optimizer(WORKLOAD, model), options=options)
    batches, seconds = [build_batch(WORKLOAD, seed) for seed in range(8)], []
    with (
        mock.patch.object(dist, "all_to_all_single", Echo()) as input_dist,
        mock.patch.object(dist, "all_gather_object"),  # its list already holds this rank's value
    ):
        for batch in batches:
            start = time.process_time()
            step(batch)
            seconds.append(time.process_time() - start)
        input_dist.calls = 0
        with torch.profiler.profile(profile_memory=True) as profile:
            step(batches[0])
    (nodes,) = graphs
    is_size = {node: isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool) for node in nodes}
    calls = [node for node in nodes if node.op == "call_function" and not is_size[node]]
    return Row(
        ranks,
        ranks * len(batches[0].sparse_features["f0"].values()),
        len(calls),
        sum(is_size[node] for node in nodes if node.op == "placeholder"),
        input_dist.calls + sum(".all_" in str(node.target) for node in calls),
        seconds[0],
        1e3 * statistics.median(seconds[2:]),
        peak_bytes(profile) / 2**20,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ranks", nargs="*", type=int, default=[8, 64, 512])
    torch.set_num_threads(1)
    print(f"simulated, on {describe_machine()}")
    print("".join(f"{name:>13}" for name in (*Row._fields[:5], "first step s", "step ms", "scratch MiB")))
    for ranks in parser.parse_args().ranks:
        row = in_new_process(measure, ranks)
        print("".join(f"{each:13}" for each in row[:5]) + "".join(f"{each:13.1f}" for each in row[5:]), flush=True)


if __name__ == "__main__":
    main()
