"""FBGEMM's own table modules."""

import itertools
import random
import subprocess
import sys

import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    BoundsCheckMode,
    ComputeDevice,
    DenseTableBatchedEmbeddingBagsCodegen,
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    SparseType,
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)
from support import CLOSE, ROWS, Pair, graphs_compiled, loop_step
from torch import nn

import compilepath

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")


def split_tables(widths=(8, 4), optimizer=OptimType.EXACT_ROWWISE_ADAGRAD, **options):
    specs = [(ROWS, width, EmbeddingLocation.HOST, ComputeDevice.CPU) for width in widths]
    tables = SplitTableBatchedEmbeddingBagsCodegen(
        specs, feature_table_map=[0, 0, 1], optimizer=optimizer, learning_rate=0.1, eps=1e-3, **options
    )
    tables.init_embedding_weights_uniform(-1, 1)
    return tables


def dense_tables(**options):
    return DenseTableBatchedEmbeddingBagsCodegen([(ROWS, 8), (ROWS, 4)], [0, 0, 1], use_cpu=True, **options)


class Model(nn.Module):
    def __init__(self, tables, wanted=None):
        super().__init__()
        self.tables, self.wanted, self.gain = tables, wanted, nn.Parameter(torch.ones(()))

    def forward(self, ids, offsets, weights, sizes):
        out = self.tables(ids, offsets, None if weights is None else weights * self.gain, self.wanted, sizes)
        return (out.float() * self.gain - 1).pow(2).mean(), out


def inputs(seed, ranks=0, weighted=False):
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    sizes = [[choose.randint(1, 6) for _ in range(ranks)] for _ in range(3)] if ranks else None
    bags = sum(map(sum, sizes)) if ranks else 3 * (2 + seed)
    offsets = torch.tensor([0, *itertools.accumulate(choose.randint(0, 4) for _ in range(bags))])
    ids = torch.randint(0, ROWS, (int(offsets[-1]),), generator=generator)
    return ids, offsets, torch.rand(len(ids), generator=generator) if weighted else None, sizes


def train(pair, **shape):
    for seed in range(5):
        for model in pair.models:
            if hasattr(model.tables, "set_learning_rate"):
                model.tables.set_learning_rate(0.1 / (1 + seed))
        pair.train([lambda seed=seed: inputs(seed, **shape)])


DECAYING = {"weight_decay": 0.1, "weight_decay_mode": WeightDecayMode.L2}
CASES = {
    "sgd mean": (lambda: split_tables(optimizer=OptimType.EXACT_SGD, pooling_mode=PoolingMode.MEAN), {}),
    "adagrad weighted": (lambda: split_tables(optimizer=OptimType.EXACT_ADAGRAD), {"weighted": True}),
    "variable weighted": (split_tables, {"ranks": 1, "weighted": True}),
    "variable over ranks": (lambda: split_tables((8, 8)), {"ranks": 2}),
    "unpooled": (lambda: split_tables((8, 8), pooling_mode=PoolingMode.NONE), {}),
    "decay": (lambda: split_tables(**DECAYING), {"ranks": 1, "weighted": True}),
    "dense": (dense_tables, {"weighted": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_step_is_one_graph_with_eagers_result(case):
    build, shape = CASES[case]
    train(Pair(lambda: Model(build())), **shape)
    assert graphs_compiled() == 1


@pytest.mark.parametrize("route", ["wrapper", "backend"])
@pytest.mark.parametrize("case", ["variable weighted", "decay"])
def test_in_the_users_loop(case, route):
    build, shape = CASES[case]
    train(Pair(lambda: Model(build()), route=route, fullgraph=True), **shape)
    assert graphs_compiled() <= (1 if route == "wrapper" else 3)


def test_dense_tables_under_adam():
    train(Pair(lambda: Model(dense_tables()), lambda model: torch.optim.Adam(model.parameters(), eps=1e-3)))


def test_half_precision_tables_and_output():
    options = {"weights_precision": SparseType.FP16, "output_dtype": SparseType.BF16, "stochastic_rounding": False}
    train(Pair(lambda: Model(split_tables(**options)), close={"rtol": 1e-2, "atol": 1e-2}))


def test_feature_requires_grad():
    train(Pair(lambda: Model(split_tables(), torch.tensor([1, 0, 1], dtype=torch.int32))), weighted=True)


class Splitting(Model):
    def forward(self, ids, offsets, weights, sizes):
        counts = [size * width for (size,), width in zip(sizes, (8, 8, 4))]
        first, _, last = self.tables(ids, offsets, batch_size_per_feature_per_rank=sizes).split(counts)
        return (first.view(-1, 8).mean(0)[:4] * last.view(-1, 4) * self.gain - 1).pow(2).mean()


def test_a_model_that_reads_the_batch_sizes_itself():
    Pair(lambda: Splitting(split_tables())).train([(*inputs(seed, 1),) for seed in (0, 5, 7, 9, 11, 12)])
    assert graphs_compiled() == 1


class Twice(Model):
    def forward(self, ids, offsets, weights, sizes):
        return (self.tables(ids, offsets) * self.tables(ids.flip(0), offsets) * self.gain - 1).pow(2).mean()


@pytest.mark.parametrize("kernels", ["auto", "fbgemm"])
@pytest.mark.parametrize("route", ["step", "wrapper", "compiled autograd"])
def test_each_call_updates_exactly_once(route, kernels):
    pair = Pair(lambda: Twice(split_tables()), route="step" if route == "step" else "wrapper", kernels=kernels)
    if route == "compiled autograd":
        plain = pair.step

        def step(*arguments):
            with torch._dynamo.compiled_autograd._enable(torch.compile(dynamic=True)):
                return plain(*arguments)

        pair.step = step
    train(pair)
    assert route != "compiled autograd" or torch._dynamo.utils.counters["compiled_autograd"]["captures"]
    with torch.profiler.profile() as profile:
        pair.step(*inputs(0))
    updates = [event for event in profile.events() if "fbgemm::" in event.name and "backward" in event.name]
    assert bool(updates) == (kernels == "fbgemm")


@pytest.mark.parametrize("kernels", ["auto", "fbgemm"])
def test_bounds_check_modes(kernels):
    def bad():
        ids, *rest = inputs(1)
        ids[-1] = ROWS
        return ids, *rest

    pair = Pair(lambda: Model(split_tables(bounds_check_mode=BoundsCheckMode.WARNING)), kernels=kernels)
    ids, *rest = bad()
    pair.step(ids, *rest)
    loop_step(pair.reference, pair.reference_optimizer, *bad())
    pair.check()  # the count of warnings is in the state dict
    assert ids[-1] == ROWS and pair.model.tables.bounds_check_warning == 1

    pair = Pair(lambda: Model(split_tables(bounds_check_mode=BoundsCheckMode.FATAL)), kernels=kernels)
    with pytest.raises(compilepath.InvalidBatchError, match=f"id {ROWS}"):
        pair.step(*bad())
    pair.train([inputs(2)])


def test_inference_changes_nothing():
    model = Model(split_tables(**DECAYING))
    with torch.no_grad():
        torch.testing.assert_close(compilepath.compile(model)(*inputs(0, 1)), model(*inputs(0, 1)), **CLOSE)
    assert not model.tables.momentum1_host.any()


def test_without_torchrec():
    script = "import sys; sys.modules['torchrec'] = None; from compilepath.demo import run; run.main(20)"
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert "FBGEMM" in printed and "graphs compiled: 1" in printed
