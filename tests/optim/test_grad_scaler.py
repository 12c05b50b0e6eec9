"""A loop with autocast and `GradScaler` around a compiled model takes and skips the steps that eager does."""

import pytest
import torch
from support import CLOSE, Pair, Ranker, bag_tables, batch, graphs_compiled

from compilepath.optim import rows

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")


def scaled_step(model, optimizers, scaler, each, dtype):
    model.zero_grad()
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss, _ = model(each)
    scaler.scale(loss).backward()
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    return scaler.get_scale()


def apart(model):
    """The tables share their lookup's gradient, which must be unscaled once for each."""
    first, *others = model.parameters()
    return [torch.optim.SGD([first], 0.1), torch.optim.Adagrad(others, 0.1, eps=1e-2)]


def fused(model):
    """It unscales inside its own step."""
    return [torch.optim.SGD(model.parameters(), 0.1, fused=True)]


def adam(model):
    return [torch.optim.Adam(model.parameters(), 0.05, eps=1e-2)]


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize(("optimize", "dtype"), [(apart, torch.float16), (fused, None), (adam, None)])
def test_weights_state_and_scale_are_eagers(optimize, dtype):
    close = CLOSE if dtype is None else {"rtol": 5e-3, "atol": 2e-3}
    pair = Pair(lambda: Ranker(bag_tables(weighted=True)), optimize, "wrapper", close)
    sides = [(pair.compiled, pair.optimizer), (pair.reference, pair.reference_optimizer)]
    scalers, scales = [torch.amp.GradScaler("cpu", 2.0**10, growth_interval=2) for _ in sides], []
    for seed in range(6):
        each = batch(seed, weighted=True)
        each.labels[0] = torch.inf if seed == 3 else 0
        ours, eager = (scaled_step(*side, scaler, each, dtype) for side, scaler in zip(sides, scalers))
        assert ours == eager
        scales.append(ours)
        pair.check()
    assert scales[3] < scales[2] and graphs_compiled() == 1


@pytest.mark.usefixtures("without_inductor")
def test_a_finite_step_makes_no_dense_gradient(monkeypatch):
    monkeypatch.delattr(rows, "dense_gradients")
    pair = Pair(optimize=apart, route="wrapper")
    for side in ((pair.compiled, pair.optimizer), (pair.reference, pair.reference_optimizer)):
        scaled_step(*side, torch.amp.GradScaler("cpu"), batch(0), None)
    pair.check()
