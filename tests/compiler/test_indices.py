"""An index, a label or an assertion of the model's own never ends the process, and a bad one trains nothing."""

import pytest
import torch
from plain import USES, WIDTH, sample, samples, scorers
from torch import nn
from torch.nn import functional as F
from without_inductor import slow

import compilepath

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")


@pytest.fixture(autouse=True)
def two_threads():
    """Only in a parallel loop does Inductor's own check end the process."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@slow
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
