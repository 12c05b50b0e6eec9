"""A small model of torch.nn alone, whose loss each test writes."""

import torch
from support import ROWS, Pair
from torch import nn
from torch.nn import functional as F

WIDTH = 6


def squares(model, x, labels):
    return F.mse_loss(x[:, 0], labels.float(), reduction="sum") / 50


class Scorer(nn.Module):
    def __init__(self, loss=squares, **attributes):
        super().__init__()
        self.table, self.head, self.loss = nn.Embedding(ROWS, 4), nn.Linear(4, WIDTH), loss
        for name, value in attributes.items():
            setattr(self, name, value() if callable(value) else value)

    def forward(self, ids, labels):
        return self.loss(self, self.head(self.table(ids)), labels)


def scorers(loss=squares, route="step", **attributes):
    return Pair(lambda: Scorer(loss, **attributes), route=route)


def sample(size):
    generator = torch.Generator().manual_seed(size)
    return torch.randint(ROWS, (size,), generator=generator), torch.randint(WIDTH, (size,), generator=generator)


def samples(*sizes):
    return [lambda size=size: sample(size) for size in sizes]


def is_one_graph(step, *arguments):
    """Whether this call runs a single graph of Inductor's, and no optimizer's own code."""
    with torch.profiler.profile() as profile:
        step(*arguments)
    names = [event.name for event in profile.events()]
    return sum("CompiledFxGraph" in name for name in names) == 1 and not any("Optimizer.step" in name for name in names)


def asserting(x, index):
    """Here, because pytest rewrites the assertions in a test's own file."""
    assert ((index >= 0) & (index < WIDTH)).all(), "a label is out of range"
    return x


def assigned(x, index):
    x = x.clone()
    x[torch.arange(x.size(0)), index] = 0.5
    return x


# Ways to use an index, each with whether it takes -1.
USES = {
    "cross_entropy": (lambda x, index: F.cross_entropy(x, index), False),
    "nll_loss": (lambda x, index: F.nll_loss(x.log_softmax(1), target=index, ignore_index=-1), True),
    "multi_margin_loss": (lambda x, index: F.multi_margin_loss(x, index), False),
    "binary_cross_entropy": (lambda x, index: F.binary_cross_entropy(x[:, 0].sigmoid(), index / (WIDTH - 1)), False),
    "one_hot": (lambda x, index: x * F.one_hot(index, WIDTH), False),
    "gather": (lambda x, index: x.gather(-1, index[:, None]), False),
    "index_select": (lambda x, index: torch.index_select(x[:8], dim=1, index=index), False),
    "scatter": (lambda x, index: x.scatter(1, index[:, None], 0.5), False),
    "index_add": (lambda x, index: x.new_zeros(WIDTH, WIDTH).index_add_(0, index, x / x.size(0)), False),
    "index_fill": (lambda x, index: x.index_fill(1, index[-1:], 0.5), True),
    "take": (lambda x, index: x[0].take(index), True),
    "embedding": (lambda x, index: F.embedding(index, x[:4].T), False),
    "indexing": (lambda x, index: x[None, :3][..., index], True),
    "assignment": (assigned, True),
    "assertion": (asserting, False),
}
