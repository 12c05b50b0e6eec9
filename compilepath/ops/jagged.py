"""Operators on a jagged batch itself: where its keys begin, and sizes that depend on its contents."""

from typing import Any

import torch
from torch import Tensor

from compilepath._compat.shapes import new_size
from compilepath.ops.library import define, define_check, define_composite
from compilepath.sparse import key_bounds
from compilepath.sparse.batch import RawBags
from compilepath.sparse.keys import KeyOrder

# `name` is what `explain` calls the symbol. If nothing uses the size, the call is dropped, and the symbol with it.
read_size = define("read_size(Tensor size, str name) -> SymInt", lambda size, name: int(size), lambda *_: new_size())


def exclusive_sums(sizes: Tensor) -> Tensor:
    """0, then each running total."""
    totals = sizes.cumsum(0)
    return torch.cat([totals.new_zeros(1), totals])  # Inductor's `pad` of an empty tensor reads a null pointer


def segment_of_each(starts: Tensor, total: int) -> Tensor:
    """For each of `total` elements, the segment that holds it. `starts` ends with the total."""
    inner = starts[1:-1].clamp(0, total)
    return starts.new_zeros(total + 1).index_add(0, inner, torch.ones_like(inner)).cumsum(0)[:-1]


def _check_key_bounds(keys: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    ids, lengths, weights, bags_per_key, _, longest = arguments
    order, raw = KeyOrder.behind(keys), RawBags(ids, lengths, weights, bags_per_key, None)
    return (key_bounds.on_host if lengths.is_cpu else key_bounds.on_device)(order, raw, longest)


def _fake_key_bounds(keys: Tensor, ids: Tensor, lengths: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    sizes = (rest[2] + 1, lengths.numel() + 1)
    return *(lengths.new_empty(size, dtype=torch.int64) for size in sizes), lengths.new_empty((), dtype=torch.bool)


# Each key's first bag and each bag's first id, with the totals last. `longest` may limit each key's bags; -1 doesn't.
check_key_bounds = define_check(
    "check_key_bounds(Tensor keys, Tensor ids, Tensor lengths, Tensor? weights, Tensor? bags_per_key, int key_count, "
    "int[] longest) -> (Tensor, Tensor, Tensor)",
    _check_key_bounds,
    _fake_key_bounds,
)


def _pad_rows(values: Tensor, lengths: Tensor, width: int, padding: float) -> Tensor:
    lengths, steps = lengths.long(), torch.arange(width, device=values.device)
    positions = (lengths.cumsum(0) - lengths)[:, None] + steps
    padded = torch.cat([values, values.new_full((1, *values.shape[1:]), padding)])
    return padded[torch.where(steps < lengths[:, None], positions.clamp(0, values.size(0)), values.size(0))]


pad_rows = define_composite("pad_rows(Tensor values, Tensor lengths, SymInt width, float padding) -> Tensor", _pad_rows)
