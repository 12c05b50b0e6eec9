"""FBGEMM's own table modules. test_support_table.py has their options, one by one."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import BoundsCheckMode, OptimType, PoolingMode
from fbgemm_models import ROWS, Model, dense_tables, inputs, split_tables
from support import CLOSE, Pair, graphs_compiled, loop_step, plain_sgd
from torch import nn

import compilepath

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")


class Several(nn.Module):
    """One module is called twice. Adagrad's updates do not commute, so a lost, doubled or late one shows."""

    def __init__(self):
        super().__init__()
        self.twice, self.weighted = split_tables(), split_tables()
        self.unpooled = split_tables((8, 8), OptimType.EXACT_SGD, pooling_mode=PoolingMode.NONE)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, ids, offsets, variable):
        some_ids, some_offsets, weights, sizes = variable
        results = [
            self.twice(ids, offsets) * self.twice(ids.flip(0), offsets),
            self.weighted(some_ids, some_offsets, weights * self.gain, batch_size_per_feature_per_rank=sizes),
            self.unpooled(ids, offsets),
        ]
        return sum((each * self.gain - 1).pow(2).sum() for each in results) / 500, results


def several_inputs(seed):
    return *inputs(seed)[:2], inputs(seed + 20, ranks=2, weighted=True)


@pytest.mark.parametrize("kernels", ["auto", "fbgemm"])
@pytest.mark.parametrize("route", ["step", "wrapper", "compiled autograd"])
def test_each_call_updates_exactly_once_and_in_order(route, kernels):
    pair = Pair(Several, route="step" if route == "step" else "wrapper", kernels=kernels)
    if route == "compiled autograd":
        plain = pair.step

        def step(*arguments):
            with torch._dynamo.compiled_autograd._enable(torch.compile(dynamic=True)):
                return plain(*arguments)

        pair.step = step
    for seed in range(5):
        for model in pair.models:
            model.twice.set_learning_rate(0.1 / (1 + seed))
        pair.train([lambda seed=seed: several_inputs(seed)])
    if route == "compiled autograd":
        assert torch._dynamo.utils.counters["compiled_autograd"]["captures"]
    else:
        assert graphs_compiled() == 1
    with torch.profiler.profile() as profile:
        pair.step(*several_inputs(0))
    assert sum(event.name == "compilepath::fbgemm_backward" for event in profile.events()) == 4 * (kernels == "fbgemm")


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("kernels", ["auto", "fbgemm"])
def test_bounds_check_modes(kernels):
    def bad():
        ids, *rest = inputs(1)
        ids[-1] = ROWS
        return ids, *rest

    for mode in (BoundsCheckMode.WARNING, BoundsCheckMode.IGNORE):
        pair = Pair(lambda mode=mode: Model(split_tables(bounds_check_mode=mode)), kernels=kernels)
        ids, *rest = bad()
        pair.step(ids, *rest)
        loop_step(pair.reference, pair.reference_optimizer, *bad())
        pair.check()  # the count of warnings is in the state dict
        assert ids[-1] == ROWS and pair.model.tables.bounds_check_warning == (mode == BoundsCheckMode.WARNING)

    pair = Pair(lambda: Model(split_tables(bounds_check_mode=BoundsCheckMode.FATAL)), kernels=kernels)
    with pytest.raises(compilepath.InvalidBatchError, match=f"id {ROWS}"):
        pair.step(*bad())
    ids, offsets, *rest = inputs(2, ranks=1)
    pair.step(ids.int(), offsets.int(), *rest)
    loop_step(pair.reference, pair.reference_optimizer, ids, offsets, *rest)
    pair.check()


@pytest.mark.usefixtures("without_inductor")
def test_dense_tables_take_variable_batches():
    """FBGEMM's CPU kernel for them ignores the batch sizes, so the reference is the sibling with SGD built in."""
    model, reference = Model(dense_tables()), Model(split_tables(optimizer=OptimType.EXACT_SGD))
    model.tables.weights.data.copy_(reference.tables.weights_host)
    step, optimizer = compilepath.compile_step(model, plain_sgd(model)), plain_sgd(reference)
    for batch in (inputs(seed, ranks=1) for seed in range(3)):
        torch.testing.assert_close(step(*batch), loop_step(reference, optimizer, *batch), **CLOSE)
    torch.testing.assert_close(model.tables.weights.data, reference.tables.weights_host.data, **CLOSE)


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("kernels", ["auto", "fbgemm"])
def test_inference_changes_nothing(kernels):
    model = Model(split_tables())
    with torch.no_grad():
        torch.testing.assert_close(
            compilepath.compile(model, kernels=kernels)(*inputs(0, 1)), model(*inputs(0, 1)), **CLOSE
        )
    assert not model.tables.momentum1_host.any()


WITHOUT_TORCHREC = """
import sys
sys.modules["torchrec"] = None
import torch
from fbgemm_models import Model, inputs, split_tables

model, reference = Model(split_tables()), Model(split_tables())
reference.load_state_dict(model.state_dict())
compiled = torch.compile(model, backend="compilepath", fullgraph=True)
for seed in range(6):
    for each in (compiled, reference):
        each(*inputs(seed, ranks=1))[0].backward()
torch.testing.assert_close(model.state_dict(), reference.state_dict())
assert model.tables.momentum1_host.any() and torch._dynamo.utils.counters["aot_autograd"]["total"] <= 3
"""


def test_the_backend_without_torchrec():
    script = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})\n{WITHOUT_TORCHREC}"
    subprocess.run([sys.executable, "-c", script], check=True)
