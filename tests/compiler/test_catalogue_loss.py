"""The rewrite that tiles a cross entropy over a catalogue: what it takes, what it leaves, and that both are eager's."""

import pytest
import torch
from support import Pair, graphs_compiled
from torch import nn
from torch.nn import functional as F
from without_inductor import slow

import compilepath
from compilepath.compiler.rewrites import catalogue_loss as rewrite

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")

ITEMS, DIM, LENGTH = rewrite.MIN_CPU_ITEMS + 7, 8, 3
ce = F.cross_entropy


@pytest.fixture(autouse=True)
def small_batches_pay(monkeypatch):
    monkeypatch.setattr(rewrite, "MIN_LOGITS", 2 * ITEMS)


class NextItem(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss, self.items, self.head = loss, nn.Embedding(ITEMS, DIM, padding_idx=0), nn.Linear(DIM, ITEMS)
        self.scale, self.criterion = nn.Parameter(torch.tensor(0.3)), nn.CrossEntropyLoss(ignore_index=0)
        self.register_buffer("shares", torch.rand(ITEMS) + 0.1)

    def forward(self, ids, target):
        return self.loss(self, self.items(ids).tanh(), self.items.weight, target)


def by_its_own_shape(m, h, w, t):
    logits = h @ w.T
    batch, length, items = logits.shape
    return ce(logits.view(batch * length, items), t.view(-1))


def in_batch(m, h, w, t):
    logits = h.flatten(0, 1) @ m.items(t.flatten()).T
    return ce(logits.view(-1, logits.size(-1)) / logits.shape[1], torch.arange(logits.size(0)))


def changed_in_place(m, h, w, t):
    hidden, table, labels, mask = h[:, 0] * 1, w * 1, t[:, 0].clone(), (t[:, 0] > 0).float()
    logits = hidden.detach() @ table.detach().T
    logits /= 0.5
    hidden += 1
    table *= 2
    weighted = ce(logits, labels.clone(), reduction="none") * mask
    mask += 1
    return weighted.sum() + hidden.sum()


def product_without_gradients(m, h, w, t):
    with torch.no_grad():
        logits = h[:, 0] @ w.T
    return ce(logits * m.scale, t[:, 0])


def all_without_gradients(m, h, w, t):
    with torch.no_grad():
        logits = h[:, 0] @ w.T
    return ce(logits, t[:, 0]) * m.scale


def read_twice(m, h, w, t):
    logits = h[:, 0] @ w.T
    return ce(logits, t[:, 0]) + logits.pow(2).mean()


def one_item_ruled_out(m, h, w, t):
    logits = h[:, 0] @ w.T
    logits[:, 0] = -torch.inf
    return ce(logits, t[:, 0], ignore_index=0)


def under_autocast(m, h, w, t):
    with torch.autocast("cpu"):
        return ce(h[:, 0] @ w.T, t[:, 0])


TILED = {
    "@": lambda m, h, w, t: ce(h[:, -1] @ w.T, t[:, -1]),
    "mm": lambda m, h, w, t: ce(torch.mm(h[:, 0], w.t()), t[:, 0], m.shares, label_smoothing=0.1),
    "matmul": lambda m, h, w, t: m.criterion(torch.matmul(h, w.transpose(0, 1)).view(-1, ITEMS), t.view(-1)),
    "addmm": lambda m, h, w, t: ce(input=torch.addmm(m.head.bias, h[:, 0], w.mT), target=t[:, 0], reduction="sum"),
    "table first": lambda m, h, w, t: ce((w @ h[:, 0].T).T, t[:, 0]),
    "Linear": lambda m, h, w, t: m.criterion(m.head(h).transpose(1, 2), t),
    "linear": lambda m, h, w, t: ce(F.linear(h, w, bias=m.head.bias).flatten(0, 1).float() / 0.5, t.flatten()),
    "einsum": lambda m, h, w, t: ce(torch.einsum("bld,vd->bvl", h, w), t),
    "einsum with dots": lambda m, h, w, t: ce(torch.einsum("dv, ...d -> ...v", w.T, h).permute(0, 2, 1), t),
    "slice": lambda m, h, w, t: ce((h @ w[1:].T).reshape((-1, ITEMS - 1)), t.flatten() - 1, ignore_index=-1),
    "learned scale": lambda m, h, w, t: ce(m.scale.exp() * m.head(h[:, 0]) - m.shares.log()[None], t[:, 0]),
    "nll": lambda m, h, w, t: F.nll_loss(F.log_softmax(h @ w.T + m.head.bias, dim=-1).view(-1, ITEMS), t.view(-1)),
    "shifted": lambda m, h, w, t: ce(m.head(h)[..., :-1, :].contiguous().view(-1, ITEMS), t[:, 1:].reshape(-1)),
    "last": lambda m, h, w, t: ce((h @ w.T)[:, -1], t[:, -1]),
    "masked sum": lambda m, h, w, t: (ce(m.head(h).mT, t, reduction="none") * (t > 0)).sum() / (t > 0).sum(),
    "mean of rows": lambda m, h, w, t: ce(m.head(h).mT, t, ignore_index=0, reduction="none").view(-1).mean(),
    "by its own shape": by_its_own_shape,
    "changed in place": changed_in_place,
    "all without gradients": all_without_gradients,
}
AS_WRITTEN = {
    "read twice": read_twice,
    "one item ruled out": one_item_ruled_out,
    "product without gradients": product_without_gradients,
    "few items": lambda m, h, w, t: ce(h[:, 0] @ w[:50].T, t[:, 0] % 50),
    "few rows": lambda m, h, w, t: ce(h[:1, 0] @ w.T, t[:1, 0]),
    "probabilities": lambda m, h, w, t: ce(h[:, 0] @ w.T, F.one_hot(t[:, 0], ITEMS).float()),
    "no softmax": lambda m, h, w, t: F.nll_loss(h[:, 0] @ w.T, t[:, 0]),
    "softmax of rows": lambda m, h, w, t: F.nll_loss((h[:, 0] @ w.T).log_softmax(0), t[:, 0]),
    "scaled after softmax": lambda m, h, w, t: F.nll_loss((h[:, 0] @ w.T).log_softmax(1) * 2, t[:, 0]),
    "bias by row": lambda m, h, w, t: ce(h[:, 0] @ w.T + h[:, 1, :1], t[:, 0]),
    "items scrambled": lambda m, h, w, t: ce((h @ w.T).view(-1, ITEMS, LENGTH), t),
    "items reordered": lambda m, h, w, t: ce((h[:, 0] @ w.T)[:, m.shares.argsort()], t[:, 0]),
    "rounded": lambda m, h, w, t: ce((h[:, 0] @ w.T).div(2, rounding_mode="floor"), t[:, 0]),
}


def batch(size):
    target = torch.randint(1, ITEMS, (size, LENGTH))
    target[1::2, 0] = 0
    return torch.randint(ITEMS, (size, LENGTH)), target


def pair_for(loss, route="step", **options):
    def optimize(model):
        return torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)

    close = {"rtol": 1e-4, "atol": 1e-4, "equal_nan": True}
    return Pair(lambda: NextItem(loss), optimize, route, close, **options)


def sweeps_in_a_step(pair, sizes=(4, 7)):
    pair.train([batch(size) for size in sizes])
    with torch.profiler.profile() as profile:
        pair.train([batch(sizes[-1])])
    return [event.name for event in profile.events()].count("compilepath::sweep_catalogue")


def all_of(losses):
    """One model, so one compilation."""
    return lambda *arguments: sum(loss(*arguments) for loss in losses.values()) / len(losses)


def test_every_spelling_is_tiled_with_one_pass_over_its_logits(without_inductor):
    assert sweeps_in_a_step(pair_for(all_of(TILED))) == len(TILED)


def test_near_misses_run_as_written(without_inductor):
    assert sweeps_in_a_step(pair_for(all_of(AS_WRITTEN))) == 0


@slow
def test_every_spelling_under_inductor():
    assert sweeps_in_a_step(pair_for(all_of(TILED))) == len(TILED)


@pytest.mark.parametrize(
    ("loss", "sweeps", "options"),
    [
        (lambda m, h, w, t: ce(m.head(h).mT, t, ignore_index=0, reduction="none").sqrt()[:, 1].sum(), 2, {}),
        (lambda m, h, w, t: ce(m.head(h)[real := t > 0], t[real]), 1, {}),
        (lambda m, h, w, t: m.criterion(m.head(h[real := t > 0]), t[real]), 1, {}),
        (under_autocast, 0, {}),
        (TILED["@"], 0, {"options": {"dense_kernels": False}}),
    ],
    ids=["losses by row", "masked logits", "masked hidden states", "autocast", "switched off"],
)
def test_passes_over_the_logits(loss, sweeps, options, without_inductor):
    pair = pair_for(loss, **options)
    if loss is under_autocast:
        pair.close = {"rtol": 2e-2, "atol": 2e-2}
    assert sweeps_in_a_step(pair) == sweeps


def test_the_number_of_items_may_vary(without_inductor):
    assert sweeps_in_a_step(pair_for(in_batch), (ITEMS // LENGTH + 1, 5)) == 1
    assert graphs_compiled() == 1


@pytest.mark.parametrize(
    "route", ["step", *(pytest.param(each, marks=slow) for each in ("wrapper", "backend", "pipeline"))]
)
def test_awkward_batches(route):
    pair = pair_for(TILED["matmul"], route)
    assert sweeps_in_a_step(pair, (4, 300)) == 1
    graphs = graphs_compiled()
    ids, target = batch(5)
    pair.train([(ids, target * 0)])
    target[2, 1] = ITEMS
    with pytest.raises(compilepath.InvalidBatchError, match=rf"cross_entropy got index {ITEMS}, .*test_catalogue"):
        pair.step(ids, target)
    assert graphs_compiled() == graphs
    pair.train([batch(1), batch(0), batch(6)])


@slow
def test_a_nan_in_a_row_that_is_left_out_spreads_as_in_eager():
    def loss(m, h, w, t):
        return ce(m.head(h + torch.where(t == 0, torch.nan, 0)[..., None])[:, -1], t[:, -1])

    pair = pair_for(loss).train([batch(4)])
    assert pair.model.head.weight.isnan().all() and not pair.model.head.bias.isnan().any()
