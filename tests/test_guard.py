"""A guard reads dicts and tensors again only after a write, and must miss none."""

from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from compilepath.guard import Guard


def guarded():
    table = nn.Embedding(4, 2)
    held = SimpleNamespace(table=table, weight=table.weight, state={"sum": 1}, ordered=OrderedDict(a=1), empty={})
    guard = Guard()
    for mapping, key in ((vars(table), "sparse"), (held.state, "step"), (held.ordered, "a"), (held.empty, "a")):
        guard.item(mapping, key)
    guard.memory(held.weight), guard.trainable(held.weight)
    assert guard.holds() and guard.holds()
    return guard, held


def refill(held):
    held.state.clear()
    held.state.update({"step": 1})


CHANGES = {
    "attribute": lambda held: setattr(held.table, "sparse", True),
    "new key": lambda held: held.state.update(step=1),
    "refilled": refill,
    "ordered dict": lambda held: held.ordered.update(a=2),
    "empty dict": lambda held: held.empty.update({"a": 1}),
    "address": lambda held: setattr(held.weight, "data", torch.zeros(4, 2)),
    "shape": lambda held: setattr(held.weight, "data", held.weight.data[:2]),
    "type": lambda held: held.table.double(),
    "storage": lambda held: held.weight.share_memory_(),
    "frozen": lambda held: held.weight.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed_from_then_on(change):
    guard, held = guarded()
    CHANGES[change](held)
    assert not guard.holds() and not guard.holds()


def test_other_writes_and_modes_change_nothing():
    guard, held = guarded()
    held.table.eval(), held.state.update(sum=2), held.weight.data.add_(1)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert guard.holds()
    assert guard.holds()


def test_a_fact_that_is_added_later_is_checked():
    guard, held = guarded()
    other = torch.zeros(2)
    guard.memory(other), guard.item(held.state, "sum")
    assert guard.holds()
    other.resize_(3)
    assert not guard.holds()
