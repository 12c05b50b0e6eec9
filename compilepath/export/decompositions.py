"""Our operators in ATen. Export traces the front end's stand-ins, and each operator that they call comes here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compilepath._compat.export import assume_size, size_from
from compilepath._compat.shapes import check
from compilepath.embedding.batch import RawBags
from compilepath.embedding.checks import problem_with_types
from compilepath.embedding.keys import KeyOrder
from compilepath.embedding.ops import fbgemm, jagged, lookup, ranges, sequences
from compilepath.errors import ExportError
from compilepath.export import kernels
from compilepath.export.pooling import pool
from compilepath.export.scope import forbid, watch
from compilepath.export.structure import converted, count_to, segment_of_each, structure_of, take
from compilepath.export.tables import Handle

BAD_ID = "an id is outside its table"


def _check_weights(ids: Tensor, weights: Tensor | None) -> None:
    check(weights is None or weights.size(0) == ids.size(0), lambda: "each id needs one weight")


def _check_bags(handle: Handle, order: KeyOrder, *arguments: Any) -> tuple[Tensor, Tensor, None]:
    *batch, samples, _features = arguments
    raw, layout = RawBags(*batch), handle.tables.layout
    if problem := problem_with_types(layout, raw, handle.tables.rows_of(0).device):
        raise ExportError(problem)
    _check_weights(raw.ids, raw.weights)
    inverse = raw.inverse if layout.aligned else None
    located = order.locate(layout, inverse is not None)
    structure = handle.structure = structure_of(raw.ids, raw.lengths, raw.bags_per_key, len(order.keys))
    handle.positions = [position for position, _, _ in located]

    limits = [-1] * structure.keys  # for a key that no table reads
    for position, _, rows in sorted(located, key=lambda each: -each[2]):
        limits[position] = rows
    ids, limit = converted(raw.ids, torch.int64), structure.per_id(limits)
    outside = (ids < 0) | (ids >= limit)
    outside = (outside & (limit >= 0) if -1 in limits else outside).any()
    forbid(kernels.for_id_check(outside, ids, structure.first_ids, limits), BAD_ID)

    positions, inverse_rows, _ = torch.tensor(located, device=ids.device).unbind(1)
    counts = take(structure.first_bags.diff(), positions)
    if inverse is not None:
        check(inverse.size(0) == len(order.inverse_keys), lambda: "inverse_indices need a row for each key")
        bags = take(inverse, inverse_rows)
        forbid((bags < 0) | (bags >= counts[:, None]), "inverse_indices point outside their feature")
    elif not layout.aligned:
        watch(raw.ids)  # a sequence's rows are looked up only when the model reads them
    elif not structure.is_rectangular:
        forbid(counts != samples, "features differ in batch size, and there are no inverse_indices")
    return structure.offsets, torch.stack([take(structure.first_bags, positions), counts, inverse_rows], 1), None


def _check_key_bounds(
    order: KeyOrder, ids: Tensor, lengths: Tensor, weights: Any, strides: Any, keys: int, longest: list[int]
) -> tuple[Tensor, Tensor, None]:
    structure = structure_of(ids, lengths, strides, keys)
    _check_weights(ids, weights)
    if longest:
        key_of_bag = segment_of_each(structure.first_bags, lengths.size(0))
        limits = take(torch.tensor(longest, device=lengths.device), key_of_bag)
        forbid((lengths > limits) & (limits >= 0), "a bag is longer than its feature's position weights")
    return structure.first_bags, structure.offsets, None


def _clamp_bags(handle: Handle, ids: Tensor, offsets: Tensor, strides: Tensor | None) -> tuple[Tensor, Tensor]:
    """A program raises where FBGEMM would clamp. `check_bags` finds the rest."""
    forbid(offsets[0] != 0, "offsets do not begin at zero")
    return ids, converted(offsets, torch.int64)


def _run(values: Tensor, start: Any, count: int) -> Tensor:
    run = take(values, (count_to(count, values) + start).clamp(max=values.size(0) - 1))
    watch(values, run)
    return run


def _rows(handle: Handle, feature: int, ids: Tensor) -> Tensor:
    group, first_row, rows, _, _ = handle.tables.features[feature]
    index = converted(ids, torch.int64).clamp(0, rows - 1) + first_row
    return handle.tables.floats_at(group, index)


def _sequence_rows(
    handle: Handle, ids: Tensor, offsets: Tensor, extents: Tensor, feature: int, dim: int, site: int, count: int
) -> Tensor:
    return _rows(handle, feature, _run(ids, take(offsets, extents[feature, :1]), count))


def _sequence_bags(offsets: Tensor, extents: Tensor, feature: int, bags: int) -> tuple[Tensor, Tensor]:
    """Each bag's first id, and its length."""
    own = (count_to(bags, offsets) + extents[feature, 0]).clamp(max=offsets.size(0) - 2)
    firsts = take(offsets, own)
    return firsts, take(offsets, own + 1) - firsts


def _padded_sequence(handle: Handle, ids: Tensor, offsets: Tensor, extents: Tensor, *arguments: Any) -> Tensor:
    feature, _dim, _site, bags, length, padding = arguments
    firsts, lengths = _sequence_bags(offsets, extents, feature, bags)
    rows = _rows(handle, feature, jagged.pad_runs(ids, firsts, lengths, assume_size(length), 0))
    return rows.masked_fill((count_to(length, rows) >= lengths[:, None])[..., None], padding)


def _pad_rows(values: Tensor, lengths: Tensor, length: int, padding: float) -> Tensor:
    ends = lengths.cumsum(0)
    forbid((lengths < 0) | (ends < 0) | (ends > values.size(0)), "offsets fall, or point past the values")
    return jagged.pad_runs(values, ends - lengths, lengths, assume_size(length), padding)


def within(index: Tensor, size: int, wraps: bool, ignored: int | None, message: str) -> Tensor:
    outside = (index < (-size if wraps else 0)) | (index >= size)
    outside = outside if ignored is None else outside & (index != ignored)
    forbid(outside, message)
    return index.masked_fill(outside, 0)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    lookup.check_bags: _check_bags,
    lookup.pool: pool,
    fbgemm.clamp_bags: _clamp_bags,
    jagged.check_key_bounds: _check_key_bounds,
    jagged.read_size: lambda size, name: size_from(size),
    jagged.segment_of_each: segment_of_each,
    jagged.view_of_run: _run,
    jagged.copy_of_run: lambda values, offsets, index, count: _run(values, offsets[index], count),
    jagged.pad_rows: _pad_rows,
    sequences.sequence_rows: _sequence_rows,
    sequences.sequence_lengths: lambda *arguments: _sequence_bags(*arguments)[1],
    sequences.padded_sequence: _padded_sequence,
    ranges.within: within,
    ranges.asserted: lambda condition, message: forbid(~condition, message),
}
