"""Operators on a jagged batch itself: where its keys begin, and sizes that depend on its contents."""

from typing import Any

import torch
from torch import Tensor

from compilepath._compat.shapes import check, new_size
from compilepath.embedding import key_bounds
from compilepath.embedding.batch import Checked, RawBags
from compilepath.embedding.ops.outlines import define_outline, define_view_outline
from compilepath.kernels.library import define, define_check, define_composite, owner_of

# `name` is what `explain` calls the symbol. If nothing uses the size, the call is dropped, and the symbol with it.
read_size = define("read_size(Tensor size, str name) -> SymInt", lambda size, name: int(size), lambda *_: new_size())


def exclusive_sums(sizes: Tensor) -> Tensor:
    """0, then each running total."""
    totals = sizes.cumsum(0)
    return torch.cat([totals.new_zeros(1), totals])  # Inductor's `pad` of an empty tensor reads a null pointer


def _segment_of_each(offsets: Tensor, total: int) -> Tensor:
    """For each of `total` elements, the segment that holds it. `offsets` ends with the total."""
    inner = offsets[1:-1].clamp(0, total)
    return offsets.new_zeros(total + 1).index_add(0, inner, torch.ones_like(inner)).cumsum(0)[:-1]


segment_of_each = define_composite("segment_of_each(Tensor offsets, SymInt total) -> Tensor", _segment_of_each)


def positions_of_runs(firsts: Tensor, counts: Tensor, total: int) -> Tensor:
    """Where the `total` elements of these runs are."""
    bounds = exclusive_sums(counts)
    shifts = torch.cat([firsts - bounds[:-1], bounds[:1]])  # never empty
    return torch.arange(total, device=bounds.device) + shifts[_segment_of_each(bounds, total)]


def positions_of(bounds: Tensor, chosen: Tensor, total: int | None, name: str) -> Tensor:
    """The same for the chosen segments. Without their `total`, it becomes a symbol of this name."""
    counts = bounds.diff()[chosen]
    return positions_of_runs(bounds[chosen], counts, read_size(counts.sum(), name) if total is None else total)


def _check_key_bounds(keys: Tensor, *arguments: Any) -> Checked:
    ids, lengths, weights, bags_per_key, _, longest = arguments
    order, raw = owner_of(keys), RawBags(ids, lengths, weights, bags_per_key, None)
    return (key_bounds.on_host if lengths.is_cpu else key_bounds.on_device)(order, raw, longest)


def _fake_key_bounds(keys: Tensor, *arguments: Any) -> Checked:
    _ids, lengths, _weights, _bags_per_key, key_count, _longest = arguments
    first_bags, offsets = (lengths.new_empty(count + 1, dtype=torch.int64) for count in (key_count, lengths.numel()))
    return first_bags, offsets, lengths.new_empty((), dtype=torch.bool)


# Each key's first bag and each bag's first id, with the totals last. `longest` may limit each key's bags; -1 doesn't.
check_key_bounds = define_check(
    "check_key_bounds(Tensor keys, Tensor ids, Tensor lengths, Tensor? weights, Tensor? bags_per_key, int key_count, "
    "int[] longest) -> (Tensor, Tensor, Tensor)",
    _check_key_bounds,
    _fake_key_bounds,
)


# A copy of `count` elements, from `offsets[index]` on. Unlike a view, it needs no symbol for its start.
copy_of_run = define_outline(
    "copy_of_run(Tensor values, Tensor offsets, int index, SymInt count) -> Tensor",
    lambda values, offsets, index, count: values[offsets[index] + torch.arange(count, device=values.device)],
    lambda values, offsets, index, count: values.new_empty((count, *values.shape[1:])),
)


def _view_of_run(values: Tensor, start: int, count: int) -> Tensor:
    check(start <= values.size(0))
    check(start + count <= values.size(0))
    return values.narrow(0, start, count)


def _unchecked_view(values: Tensor, start: int, count: int) -> Tensor:
    offset = values.storage_offset() + start * values.stride(0)
    return values.as_strided((count, *values.shape[1:]), values.stride(), offset)


view_of_run = define_view_outline(
    "view_of_run(Tensor(a) values, SymInt start, SymInt count) -> Tensor(a)", _view_of_run, _unchecked_view
)


def pad_runs(values: Tensor, firsts: Tensor, lengths: Tensor, length: int, padding: float) -> Tensor:
    """[runs, length, ...]: each run, cut or filled."""
    steps, total = torch.arange(length, device=values.device), values.size(0)
    padded = torch.cat([values, values.new_full((1, *values.shape[1:]), padding)])
    return padded[torch.where(steps < lengths[:, None], (firsts[:, None] + steps).clamp(0, total), total)]


pad_rows = define_composite(
    "pad_rows(Tensor values, Tensor lengths, SymInt length, float padding) -> Tensor",
    lambda values, lengths, length, padding: pad_runs(values, lengths.cumsum(0) - lengths, lengths, length, padding),
)

# `bmm`, as a call that the compiler does not look into.
batched_product = define(
    "batched_product(Tensor left, Tensor right) -> Tensor",
    torch.bmm,
    lambda left, right: left.new_empty((*left.shape[:2], right.size(2))),
)
