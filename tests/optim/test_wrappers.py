"""TorchRec's `WarmupOptimizer` and `GradientClippingOptimizer`."""

import pytest
import torch
from support import CLOSE, Pair, Ranker, batch, batches, graphs_compiled, in_backward, slow_warnings
from torchrec.optim import (
    CombinedOptimizer,
    GradientClipping,
    GradientClippingOptimizer,
    KeyedOptimizerWrapper,
    WarmupOptimizer,
    WarmupPolicy,
    WarmupStage,
)

import compilepath

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")
interpreted = pytest.mark.usefixtures("without_inductor")
NORM, VALUE = GradientClipping.NORM, GradientClipping.VALUE


def keyed(module):
    return KeyedOptimizerWrapper(dict(module.named_parameters()), lambda each: torch.optim.SGD(each, lr=0.1))


def warmed(optimizer):
    stages = [WarmupStage(WarmupPolicy.LINEAR, 2, 0.1), WarmupStage(WarmupPolicy.INVSQRT, 100)]
    return WarmupOptimizer(optimizer, stages, lr=0.2)


def warmup_state(optimizer):
    return optimizer._get_warmup_state(), [group["lr"] for group in optimizer.param_groups]


def assert_same_wrappers(pair):
    ours, stock = pair.optimizers
    assert warmup_state(ours) == warmup_state(stock)
    norms = [getattr(each._optimizer, "last_total_grad_norm", None) for each in (ours, stock)]
    torch.testing.assert_close(*norms, **CLOSE)


def test_a_schedule_and_clipping_share_one_graph_and_skip_a_bad_batch():
    pair = Pair(optimize=lambda model: warmed(GradientClippingOptimizer(keyed(model), NORM, 0.5)))
    for seed in range(5):
        assert_same_wrappers(pair.train(batches(1, seed)))
        with pytest.raises(compilepath.InvalidBatchError):
            pair.step(batch(seed, rows=10**6))
    assert graphs_compiled() == 1


@interpreted
@pytest.mark.parametrize(("route", "kind"), [("pipeline", NORM), ("step", VALUE), ("step", GradientClipping.NONE)])
def test_each_kind_of_clipping_beside_tables_that_step_in_backward(route, kind):
    def optimize(model):
        return warmed(GradientClippingOptimizer(keyed(model.head), kind, 0.05))

    assert_same_wrappers(Pair(lambda: in_backward(Ranker()), optimize, route).train(batches()))


@interpreted
def test_the_wrappers_act_once_in_an_accumulation_window():
    pair = Pair(optimize=lambda model: warmed(GradientClippingOptimizer(keyed(model), NORM, 0.5)), accumulation_steps=2)
    for number in range(6):
        pair.step(batch(number))
        (pair.reference(batch(number))[0] / 2).backward()
        if number % 2:
            pair.reference_optimizer.step()
            pair.reference_optimizer.zero_grad()
        assert_same_wrappers(pair)
    pair.check()


@interpreted
@pytest.mark.parametrize(
    ("clip", "reason"),
    [
        (lambda model: GradientClippingOptimizer(keyed(model), VALUE, 0.05), "values of a table's gradient"),
        (lambda model: GradientClippingOptimizer(keyed(model), NORM, 0.5, "inf"), "another norm"),
        (
            lambda model: CombinedOptimizer([GradientClippingOptimizer(keyed(model.head), NORM), keyed(model.tables)]),
            "only some of the parameters",
        ),
    ],
)
def test_other_clipping_runs_its_own_code_and_says_why(clip, reason):
    pair = Pair(optimize=lambda model: warmed(clip(model)))
    assert any(reason in each for each in slow_warnings(lambda: pair.train(batches(3))))
    assert_same_wrappers(pair)
