"""A guard reads dicts and tensors again only after a write, and must miss none."""

from collections import OrderedDict, UserDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from compilepath import stamps
from compilepath.guard import Guard


def guarded():
    table = nn.Embedding(4, 2)
    held = SimpleNamespace(table=table, weight=table.weight, state={"sum": 1}, ordered=OrderedDict(a=1), empty={})
    guard = Guard()
    for mapping, key in ((vars(table), "sparse"), (held.state, "step"), (held.ordered, "a"), (held.empty, "a")):
        guard.item(mapping, key)
    held.one, held.none, held.two, held.frozen = [table], [], [1, 2], torch.zeros(2)
    held.deep, held.mapping = torch.zeros((2,) * 6), UserDict(a=1)
    guard.memory(held.weight), guard.trainable(held.weight), guard.gradient_hooks(held.weight), guard.class_of(table)
    guard.members(held.one), guard.members(held.none), guard.members(held.two), guard.trainable(held.frozen)
    guard.memory(held.deep), guard.item(held.mapping, "a"), guard.values(held.ordered), guard.size(table._forward_hooks)
    held.weight.register_hook(print).remove()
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
    "resized storage": lambda held: held.weight.untyped_storage().resize_(1000),
    "six dims": lambda held: held.deep.resize_(4, 1, 2, 2, 2, 2),
    "swapped": lambda held: torch.utils.swap_tensors(held.frozen, torch.zeros(2, requires_grad=True)),
    "no longer a leaf": lambda held: held.frozen.add_(held.weight[0]),
    "hook": lambda held: held.weight.register_hook(print),
    "later hook": lambda held: held.weight.register_post_accumulate_grad_hook(print),
    "module hook": lambda held: held.table.register_forward_hook(print),
    "class": lambda held: setattr(held.table, "__class__", nn.EmbeddingBag),
    "member": lambda held: held.one.__setitem__(0, None),
    "no member": lambda held: held.one.clear(),
    "first member": lambda held: held.none.append(1),
    "order": lambda held: held.two.reverse(),
    "no dict": lambda held: held.mapping.update(a=2),
}


@pytest.fixture(autouse=True, params=["native", "where layouts are not known"])
def layouts(request, monkeypatch):
    if request.param != "native":
        monkeypatch.setattr(stamps, "_kernel_for", lambda kind: None)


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


def test_only_what_was_written_to_is_read_again(monkeypatch):
    monkeypatch.undo()
    tensors = [torch.zeros(2) for _ in range(40)]
    stamp = stamps.Stamp(torch.Tensor, tensors)
    assert list(stamp.changed()) == list(range(40))
    tensors[3].add_(1), tensors[17].requires_grad_(), tensors[39].resize_(1)
    assert list(stamp.changed()) == [17, 39] and not stamp.changed()
