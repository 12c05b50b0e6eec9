"""L2 penalties on whole tables, when the user runs the backward pass, and on TorchRec's tables."""

import pytest
import torch
from support import Pair, Ranker, batches, graphs_compiled
from torch import nn, optim
from torch.distributed.optim import _apply_optimizer_in_backward

import compilepath

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")

ROWS = 2003  # more than one task of the kernel that sums squares, and no whole number of lines
CLOSE = {"rtol": 2e-4, "atol": 2e-6}


class Penalised(nn.Module):
    """With `apart`, the penalty is a graph of its own, as in DeepCTR-Torch."""

    def __init__(self, apart=False, **options):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ROWS, dim, **options) for dim in (1, 10))
        self.unread, self.head, self.apart = nn.Embedding(7, 2), nn.Linear(11, 1), apart

    def forward(self, ids):
        loss = self.head(torch.cat([table(ids) for table in self.tables], 1)).sin().mean()
        return loss if self.apart else loss + self.penalty()

    def penalty(self):
        first, second = (table.weight for table in self.tables)
        others = self.unread.weight.square().mean() + (self.head.weight**2).sum()
        return first.norm(2) * 0.1 + torch.sum(1e-3 * second.square()) + others


def backward(model, seed, scale=lambda loss: loss):
    loss = model(torch.randint(ROWS, (5 + seed,), generator=torch.Generator().manual_seed(seed)))
    scale(loss + model.penalty() if model.apart else loss).backward()
    return loss


def adam(model):
    return optim.Adam(model.parameters(), 0.01, eps=1e-3)


def plain_step(model, optimizer, seed):
    optimizer.zero_grad()
    loss = backward(model, seed)
    optimizer.step()
    return loss


def assert_trains_as_eager(step=plain_step, optimize=adam, build=Penalised, **options):
    pair = Pair(build, optimize, "wrapper", CLOSE, **options)
    for seed in range(4):
        ours, eager = (step(*side, seed) for side in zip((pair.compiled, pair.reference), pair.optimizers))
        torch.testing.assert_close(ours, eager, **CLOSE)
    pair.check()


@pytest.fixture
def computed(monkeypatch):
    """The rows of each table whose gradient got memory."""
    from compilepath.optim.lazy_gradient import Contents

    rows, compute = [], Contents.compute
    monkeypatch.setattr(Contents, "compute", lambda self: rows.append(len(self.like)) or compute(self))
    return rows


@pytest.mark.parametrize("apart", [False, True])
def test_tables_are_swept(apart, computed):
    assert_trains_as_eager(build=lambda: Penalised(apart))
    assert set(computed) <= {1, 7} and graphs_compiled() == 1 + apart


def clipped(model, optimizer, seed):
    optimizer.zero_grad()
    backward(model, seed)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    return norm


def accumulated_while_the_weights_change(model, optimizer, seed):
    optimizer.zero_grad(set_to_none=bool(seed % 2))
    for part in range(3):
        backward(model, seed + part)
        model.tables[1].weight.data.mul_(0.5)
    optimizer.step()
    return 0


def scaled(model, optimizer, seed):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127 if seed == 2 else 64.0)
    optimizer.zero_grad()
    backward(model, seed, lambda loss: scaler.scale(loss * 4))
    scaler.step(optimizer)
    scaler.update()
    return scaler.get_scale()


def looking_for_anomalies(model, optimizer, seed):
    with torch.autograd.set_detect_anomaly(True):
        return plain_step(model, optimizer, seed)


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("step", [clipped, accumulated_while_the_weights_change, scaled, looking_for_anomalies])
def test_habits_of_a_loop(step, fused, computed, without_inductor):
    assert_trains_as_eager(step, lambda model: optim.Adam(model.parameters(), 0.01, eps=1e-3, fused=fused))
    assert computed.count(ROWS) <= (4 if step is scaled else 0)  # only the step that overflows


def test_the_gradient_is_eagers_after_the_step(without_inductor):
    def step(model, optimizer, seed):
        if seed % 2:  # otherwise the last step's gradient is added to
            optimizer.zero_grad()
        backward(model, seed)
        optimizer.step()
        return [each.grad.data for each in model.parameters()] if seed > 1 else 0

    assert_trains_as_eager(step)


def test_beside_a_penalty_outside_the_graph(without_inductor):
    def step(model, optimizer, seed):
        optimizer.zero_grad()
        backward(model, seed, lambda loss: loss + model.tables[1].weight.abs().mean())
        optimizer.step()
        return 0

    assert_trains_as_eager(step)


@pytest.mark.parametrize(
    "kind", [optim.SGD, optim.Adagrad, optim.NAdam, optim.Rprop, lambda p: optim.SGD(p, momentum=0.9)]
)
def test_other_optimizers(kind, without_inductor):
    assert_trains_as_eager(optimize=lambda model: kind(model.parameters()))


@pytest.mark.parametrize("options", [{"sparse": True}, {"max_norm": 1.0}, {"padding_idx": 3}])
def test_other_tables(options, without_inductor):
    assert_trains_as_eager(build=lambda: Penalised(**options))


@pytest.mark.parametrize("kernels", ["triton", "fbgemm"])
def test_other_kernels(kernels, without_inductor):
    pytest.importorskip("triton")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "ROWS", 40)
        assert_trains_as_eager(accumulated_while_the_weights_change, kernels=kernels)


def test_an_in_backward_optimizer(without_inductor):
    def optimize(model):
        _apply_optimizer_in_backward(optim.SGD, model.tables.parameters(), {"lr": 0.1})
        return optim.SGD(model.head.parameters(), 0.1)

    assert_trains_as_eager(optimize=optimize)


class PenalisedRanker(Ranker):
    def forward(self, batch):
        loss, *others = super().forward(batch)
        return loss + sum(0.01 * table.square().sum() for table in self.tables.parameters()), *others


@pytest.mark.parametrize("route", ["wrapper", "backend", "step"])
def test_torchrecs_tables(route, computed, request, monkeypatch):
    if route != "step":
        request.getfixturevalue("without_inductor")
    monkeypatch.delattr(compilepath.optim.rows, "dense_gradients")
    Pair(PenalisedRanker, adam, route).train(batches(3))
    assert not computed


@pytest.mark.parametrize("name", ["SGD", "RowWiseAdagrad"])
def test_torchrecs_tables_under_an_in_backward_optimizer(name, without_inductor):
    from torchrec.optim import RowWiseAdagrad

    def optimize(model):
        _apply_optimizer_in_backward(getattr(optim, name, RowWiseAdagrad), model.tables.parameters(), {"lr": 0.1})
        return optim.SGD(model.head.parameters(), 0.1)

    Pair(PenalisedRanker, optimize).train(batches(3))


class Aiming(Ranker):
    def forward(self, batch):
        loss, *others = super().forward(batch)
        return loss + 0.01 * self.penalised[0].square().sum(), *others


def test_a_penalty_that_moves_to_another_tensor(without_inductor):
    pair = Pair(Aiming, adam)
    for model in pair.models:
        model.penalised = [next(model.tables.parameters())]
    pair.train(batches(2))
    for model, optimizer in zip(pair.models, pair.optimizers):
        model.penalised = [nn.Parameter(torch.ones_like(model.penalised[0]))]
        optimizer.add_param_group({"params": model.penalised})
    pair.train(batches(2))
    torch.testing.assert_close(pair.model.penalised, pair.reference.penalised)


def test_without_a_gradient(without_inductor):
    model, ids = Penalised(), torch.arange(5)
    with torch.inference_mode():
        torch.testing.assert_close(compilepath.compile(model)(ids), model(ids))
