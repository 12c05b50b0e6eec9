"""The `pool` operator in ATen: one `embedding_bag` for each group of tables, then a copy that orders the results."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilepath._compat.export import size_from
from compilepath.embedding.batch import Bags
from compilepath.embedding.ops.jagged import exclusive_sums, positions_of_runs
from compilepath.export import kernels
from compilepath.export.structure import converted, count_to, differences, take
from compilepath.export.tables import Handle
from compilepath.frontend.columns import regroup


class _Pooled(NamedTuple):
    """One group's bags, followed by a row of zeros."""

    values: Tensor
    extents: list[int]  # the rows of `Bags.extents` that it serves
    first_bags: Tensor  # in `values`, for each of those
    in_order: bool  # `values` has their bags one after the other, and no others


def pool(handle: Handle, *arguments: Any) -> Tensor:
    *batch, selection, size, _site = arguments
    bags, features = Bags(*batch), selection or list(range(len(handle.positions)))
    bags = bags._replace(ids=converted(bags.ids, torch.int64))
    members: dict[int, list[int]] = {}
    for extent, feature in enumerate(features):
        members.setdefault(handle.tables.features[feature].group, []).append(extent)
    groups = [_pool_group(handle, bags, features, extents) for extents in members.values()]
    if len(size) == 1:
        pooled = _flat(groups, bags, size[0])
    else:
        parts = [_by_sample(group, bags, size[0], handle.structure.is_rectangular) for group in groups]
        dims = [[group.values.size(1)] * len(group.extents) for group in groups]
        keys = [group.extents for group in groups]
        pooled = parts[0] if len(parts) == 1 else regroup(parts, keys, dims, [range(len(features))])[0]
    return kernels.for_pool(pooled, handle.tables, [handle.tables.features[each] for each in features], bags)


def _pool_group(handle: Handle, bags: Bags, features: list[int], extents: list[int]) -> _Pooled:
    structure, tables = handle.structure, handle.tables
    # Each is a key and a table's first row. In the batch's own order, a group that reads every key copies no ids.
    reads = [(handle.positions[features[each]], tables.features[features[each]].first_row) for each in extents]
    keys, first_rows = (list(each) for each in zip(*sorted(set(reads))))
    slots = {read: slot for slot, read in enumerate(zip(keys, first_rows))}
    offsets, weights, first_bags = bags.offsets, bags.weights, take(bags.extents[:, 0], extents)
    in_order = reads == list(slots)
    if keys == list(range(structure.keys)):
        rows = bags.ids + structure.per_id(first_rows)
    elif offsets is not structure.offsets and len(set(keys)) == len(keys):  # a bag for each id, of which it uses some
        of_key, in_order = dict(zip(keys, first_rows)), False
        rows = bags.ids + structure.per_id([of_key.get(key, 0) for key in range(structure.keys)])
    else:
        firsts, counts = take(structure.first_bags, keys), take(structure.first_bags.diff(), keys)
        count = len(keys) * structure.stride if structure.is_rectangular else size_from(counts.sum())
        offsets = exclusive_sums(take(differences(offsets), positions_of_runs(firsts, counts, count)))
        shifts = exclusive_sums(counts)[:-1] - firsts
        first_bags = first_bags + take(shifts, [slots[read] for read in reads])
        id_counts = take(structure.first_ids.diff(), keys)
        slot_of_id = torch.repeat_interleave(id_counts, output_size=size_from(id_counts.sum()))
        id_shifts = take(structure.first_ids, keys) - exclusive_sums(id_counts)[:-1]
        at = count_to(slot_of_id.size(0), offsets) + take(id_shifts, slot_of_id)
        rows = take(bags.ids, at) + take(torch.tensor(first_rows, device=at.device), slot_of_id)
        weights = None if weights is None else take(weights, at)
    feature = tables.features[features[extents[0]]]
    table = tables.rows_of(feature.group)
    rows = rows.clamp(0, table.size(0) - 1)  # if the check failed
    _, storage, output_type, _ = tables.groups[feature.group]
    if output_type and storage.dtype != torch.float32:
        table, rows = tables.floats_at(feature.group, rows), count_to(rows.size(0), rows)
    pooled = converted(_bags(table, rows, offsets, weights, feature.mean), output_type or table.dtype)
    return _Pooled(converted(pooled, torch.float32), extents, first_bags, in_order)


def _bags(table: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor | None, mean: bool) -> Tensor:
    divides = mean and table.dtype == torch.float32  # ATen's fast kernel only sums
    weights = None if weights is None else converted(weights, table.dtype)
    pooled = torch.embedding_bag(table, rows, offsets, False, int(mean and not divides), False, weights)[0]
    if not divides:
        return pooled
    return pooled / torch.cat([differences(offsets), offsets.new_ones(1)]).clamp(min=1)[:, None]


def _by_sample(group: _Pooled, bags: Bags, samples: int, is_rectangular: bool) -> Tensor:
    values, features, dim = group.values, len(group.extents), group.values.size(1)
    if group.in_order and is_rectangular and bags.inverse is None:
        return values[:-1].view(features, samples, dim).transpose(0, 1).reshape(samples, features * dim)
    if bags.inverse is None:
        own = count_to(samples, values)[None]
    else:
        own = take(bags.inverse, take(bags.extents[:, 2], group.extents))
    index = (group.first_bags + own.t()).clamp(0, values.size(0) - 1).flatten()
    # Bags of one row each: ATen copies whole rows, where Inductor's gather would go element by element.
    return torch.embedding_bag(values, index, count_to(index.size(0), index))[0].view(samples, features * dim)


def _flat(groups: list[_Pooled], bags: Bags, size: int) -> Tensor:
    """Each extent's rows go where it says. Together they fill the result."""
    if len(groups) == 1 and groups[0].in_order:
        return groups[0].values[:-1].view(size)
    firsts, counts, places, filled = [], [], [], 0
    for values, extents, first_bags, _ in groups:
        _, bag_counts, own_places = take(bags.extents, extents).unbind(1)
        firsts.append(filled + first_bags * values.size(1))
        counts.append(bag_counts * values.size(1))
        places.append(own_places)
        filled += values.numel()
    order = torch.cat(places).argsort()
    index = positions_of_runs(take(torch.cat(firsts), order), take(torch.cat(counts), order), size)
    return take(torch.cat([group.values.flatten() for group in groups]), index.clamp(0, filled - 1))
