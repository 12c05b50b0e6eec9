"""An index, a label or an assertion of the model's own never ends the process, and a bad one trains nothing."""

import pytest
import torch
from plain import WIDTH, asserting, sample, samples, scorers
from torch import nn
from torch.nn import functional as F

import compilepath

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")


@pytest.fixture(autouse=True)
def two_threads():
    """Only in a parallel loop does Inductor's own check end the process."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def assigned(x, index):
    x = x.clone()
    x[torch.arange(len(x)), index] = 0.5
    return x


# Each with whether it takes -1.
USES = {
    "cross_entropy": (lambda x, index: F.cross_entropy(x, index), False),
    "nll_loss": (lambda x, index: F.nll_loss(x.log_softmax(1), target=index, ignore_index=-1), True),
    "multi_margin_loss": (lambda x, index: F.multi_margin_loss(x, index), False),
    "binary_cross_entropy": (lambda x, index: F.binary_cross_entropy(x[:, 0].sigmoid(), index / (WIDTH - 1)), False),
    "one_hot": (lambda x, index: x * F.one_hot(index, WIDTH), False),
    "gather": (lambda x, index: x.gather(-1, index[:, None]), False),
    "index_select": (lambda x, index: torch.index_select(x[:8], dim=1, index=index), False),
    "scatter": (lambda x, index: x.scatter(1, index[:, None], 0.5), False),
    "index_add": (lambda x, index: x.new_zeros(WIDTH, WIDTH).index_add_(0, index, x / len(x)), False),
    "index_fill": (lambda x, index: x.index_fill(1, index[-1:], 0.5), True),
    "take": (lambda x, index: x[0].take(index), True),
    "embedding": (lambda x, index: F.embedding(index, x[:4].T), False),
    "indexing": (lambda x, index: x[None, :3][..., index], True),
    "assignment": (assigned, True),
    "assertion": (asserting, False),
}


def test_every_kind_of_index():
    """One model, so one compilation: each use has a column of the labels."""

    def loss(model, x, labels):
        x = model.norm(x)
        return sum(use(x, labels[:, column]).sin().mean() for column, (use, _) in enumerate(USES.values()))

    def wide(size, column=None, value=None):
        ids, labels = sample(size)
        labels = labels[:, None].repeat(1, len(USES))
        if column is not None:
            labels[-1, column] = value
        return ids, labels

    pair = scorers(loss, norm=lambda: nn.BatchNorm1d(WIDTH))
    pair.close = {"rtol": 1e-3, "atol": 1e-4}
    pair.train([lambda: wide(4096)])
    for column, (name, (_, wraps)) in enumerate(USES.items()):
        for value in (WIDTH, -WIDTH - 1, 2**32, 2**63 - 1, -(2**63), *[-1] * (not wraps)):
            with pytest.raises(compilepath.InvalidBatchError, match=name.replace("assignment", "indexing")):
                pair.step(*wide(4096, column, value))
        pair.check()
        if wraps:
            pair.train([lambda column=column: wide(4096, column, -1)])


@pytest.mark.parametrize("route", ["step", "wrapper", "backend", "pipeline"])
def test_a_bad_label_is_named_with_its_line(route):
    pair = scorers(lambda model, x, labels: F.cross_entropy(x, labels), route).train(samples(4096))
    ids, labels = sample(4096)
    labels[7] = 9
    with pytest.raises(IndexError, match=r"cross_entropy got index 9, but takes 0 to 5 \(.*test_indices.py:\d+\)"):
        pair.step(ids, labels)
    pair.train(samples(4096))
