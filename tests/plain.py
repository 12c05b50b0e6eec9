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
