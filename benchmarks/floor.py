"""The least time a training step could take: its matrix work at the GEMM rate, plus its bytes at copy speed."""

import timeit
from dataclasses import dataclass, replace

import torch
from torch.utils.flop_counter import FlopCounterMode
from workloads import Workload, build_batch, build_model, build_optimizer

from compilepath.dense import launch as dense_kernels


@dataclass(frozen=True)
class Rates:
    flops: float  # a second, in a large fp32 matrix product
    bytes: float  # a second, read plus written, in a copy far larger than the caches

    def __str__(self) -> str:
        return f"GEMM {self.flops / 1e9:.0f} GFLOP/s, memory {self.bytes / 1e9:.1f} GB/s"


@dataclass(frozen=True)
class Work:
    flops: int
    bytes: int

    def milliseconds(self, rates: Rates) -> float:
        return 1e3 * (self.flops / rates.flops + self.bytes / rates.bytes)


def measure_rates(side: int = 1024, copied_bytes: int = 256 << 20) -> Rates:
    left, right, product = torch.randn(3, side, side)
    source, target = torch.ones(2, copied_bytes // 4)
    ways = [lambda: torch.mm(left, right, out=product)]
    if dense_kernels.is_served():  # torch's product is far from the peak on some CPUs
        ways.append(lambda: dense_kernels.layers(left, [right], [None], [0]))
    multiplying = min(min(timeit.repeat(way, number=1, repeat=10)) for way in ways)
    copying = min(timeit.repeat(lambda: target.copy_(source), number=1, repeat=5))
    return Rates(2 * side**3 / multiplying, 2 * copied_bytes / copying)


def count_work(w: Workload) -> Work:
    """Activations count as staying in cache. Whatever outlives a step is read once and, if it trains, written once."""
    without_rows = replace(w, rows=2)  # the dense part is the same
    model = build_model(without_rows)
    with FlopCounterMode(display=False) as counter:
        model(build_batch(without_rows, 0))[0].backward()
    optimizer = build_optimizer(w, model)
    optimizer.step()
    dense = [p for group in optimizer.param_groups for p in group["params"]]
    dense += [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]

    batch = build_batch(w, 0)
    features = batch.sparse_features
    rows = sum(len(ids.unique()) for ids in features.values().split(features.length_per_key()))
    row_bytes = 4 * (w.width + (0 if w.dlrm else 1))  # row-wise Adagrad keeps one number a row
    inputs = [batch.dense_features, batch.labels, features.values(), features.lengths()]
    if w.user_features:
        inputs.append(features.inverse_indices()[1])
    trained = rows * row_bytes + sum(each.nbytes for each in dense)
    return Work(counter.get_total_flops(), 2 * trained + sum(each.nbytes for each in inputs))
