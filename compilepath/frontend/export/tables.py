"""A module's tables, copied into one tensor per width and type, so that the graph does not grow with their number."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from compilepath._compat.export import size_from
from compilepath.frontend.export.errors import ExportError
from compilepath.frontend.export.scope import forbid
from compilepath.frontend.export.segments import Segments, constant, count_to, differences, runs, take, take_rows

BAD_ID = "an id is outside its table"


class Read(NamedTuple):
    """One feature: the position of its key in the batch, and its table."""

    key: int
    table: int


class _Place(NamedTuple):
    group: int
    first_row: int
    rows: int
    width: int


class _Pooled(NamedTuple):
    """One group's bags, followed by a row of zeros."""

    values: Tensor
    features: list[int]
    first_bags: Tensor  # per feature
    in_order: bool  # the bags lie feature after feature


class PackedTables(nn.Module):
    """With `widen`, half-precision rows are pooled in float32, as FBGEMM does."""

    def __init__(self, weights: Sequence[Tensor], modes: Sequence[str] | None = None, widen: bool = False) -> None:
        super().__init__()
        members: dict[tuple[object, ...], list[Tensor]] = {}
        filled: dict[tuple[object, ...], tuple[int, int]] = {}
        self.places, self.modes, self.widen = [], [], widen
        for weight, mode in zip(weights, modes or ["sum"] * len(weights)):
            if weight.is_meta or not weight.is_floating_point():
                raise ExportError(f"a table holds {weight.dtype} on {weight.device}; export needs floating-point rows")
            rows, width = weight.shape
            kind = (width, weight.dtype, weight.device, mode)
            if kind not in members:
                members[kind], filled[kind] = [], (len(members), 0)
                self.modes.append(mode)
            group, first_row = filled[kind]
            self.places.append(_Place(group, first_row, rows, width))
            members[kind].append(weight.detach())
            filled[kind] = (group, first_row + rows)
        for group, tensors in enumerate(members.values()):
            # Not a buffer: AOTInductor would copy that.
            self.register_parameter(f"rows_{group}", nn.Parameter(torch.cat(tensors), requires_grad=False))

    def rows(self, table: int, ids: Tensor) -> Tensor:
        """One table's rows, for ids that passed `check`."""
        place = self.places[table]
        return take_rows(self._rows_of(place.group), ids.long().clamp(0, place.rows - 1) + place.first_row)

    def check(self, reads: Sequence[Read], segments: Segments, ids: Tensor) -> None:
        limits = [0] * segments.keys  # zero for a key that no table reads
        for key, table in reads:
            limits[key] = min(limits[key] or self.places[table].rows, self.places[table].rows)
        limit, ids = segments.per_id(limits), _integers(ids)
        forbid(((ids < 0) | (ids >= limit)) & (limit != 0), BAD_ID)

    def look_up(self, tables: Sequence[int], segments: Segments, ids: Tensor) -> Tensor:
        """A row for each id. The tables, one per key, must have one width and type."""
        (group,) = {self.places[table].group for table in tables}
        return take(self._rows_of(group), self._locate(tables, segments, ids))

    def pool(
        self, reads: Sequence[Read], segments: Segments, ids: Tensor, weights: Tensor | None, inverse: Tensor | None
    ) -> Tensor:
        """float32 [samples, sum of widths]. `inverse` has a row per feature, that gives each sample's bag."""
        if inverse is None and segments.bags_per_key is None:
            samples = segments.stride
        else:
            counts = take(segments.bag_counts, constant([read.key for read in reads], ids))
            if inverse is None:
                forbid(counts != counts[0], "features differ in batch size, and there are no inverse_indices")
                samples = size_from(counts[0])
            else:
                forbid((inverse < 0) | (inverse >= counts.unsqueeze(1)), "inverse_indices point outside their feature")
                samples = inverse.size(1)
        parts, order = [], []
        for values, features, first_bags, in_order in self._pool_groups(reads, segments, ids, weights):
            width = values.size(1)
            if in_order and inverse is None and segments.is_rectangular():
                part = values[:-1].view(len(features), samples, width).transpose(0, 1)
            else:
                bags = count_to(samples, ids)[None] if inverse is None else take(inverse, constant(features, ids))
                index = (first_bags + bags.t()).clamp(0, values.size(0) - 1).flatten()
                # Bags of one row each: ATen copies whole rows, where Inductor's gather would go element by element.
                part = torch.ops.aten.embedding_bag.default(values, index, count_to(index.size(0), index))[0]
            parts.append(part.reshape(samples, len(features) * width))
            order += features
        widths = [self.places[read.table].width for read in reads]
        return gather_columns(parts, [widths[feature] for feature in order], _inverted(order))

    def pool_flat(
        self, reads: Sequence[Read], segments: Segments, ids: Tensor, weights: Tensor | None, counts: Tensor
    ) -> Tensor:
        """FBGEMM's variable-batch output: rank after rank, feature after feature. `counts` is [features, ranks]."""
        widths = constant([self.places[read.table].width for read in reads], ids)
        groups = self._pool_groups(reads, segments, ids, weights)
        firsts, order, filled = [], [], 0
        for values, features, first_bags, _ in groups:
            firsts.append(filled + first_bags * values.size(1))
            order += features
            filled += values.numel()
        first = take(torch.cat(firsts), constant(_inverted(order), ids))
        sizes = counts.clamp(0, segments.bags) * widths.unsqueeze(1)
        begins = first.unsqueeze(1) + sizes.cumsum(1) - sizes
        total = segments.bags * groups[0].values.size(1) if len(groups) == 1 else size_from(sizes.sum())
        index = runs(begins.t().flatten(), sizes.t().flatten(), total).clamp(max=filled - 1)
        return take(torch.cat([group.values.flatten() for group in groups]), index)

    def _rows_of(self, group: int) -> Tensor:
        return getattr(self, f"rows_{group}")

    def _locate(self, tables: Sequence[int], segments: Segments, ids: Tensor) -> Tensor:
        places, ids = [self.places[table] for table in tables], _integers(ids)
        outside = (ids < 0) | (ids >= segments.per_id([place.rows for place in places]))
        forbid(outside, BAD_ID)
        return ids.masked_fill(outside, 0) + segments.per_id([place.first_row for place in places])

    def _pool_groups(
        self, reads: Sequence[Read], segments: Segments, ids: Tensor, weights: Tensor | None
    ) -> list[_Pooled]:
        members: dict[int, list[int]] = {}
        for feature, read in enumerate(reads):
            members.setdefault(self.places[read.table].group, []).append(feature)
        groups = []
        for group, features in members.items():
            # In the batch's own order, a group that reads every key needs no copy of the ids.
            needed = sorted({reads[feature] for feature in features})
            part, index = segments.select([read.key for read in needed])
            rows = self._locate([read.table for read in needed], part, take(ids, index))
            values = self._bags(group, rows, part.starts, None if weights is None else take(weights, index))
            slots = {read: slot for slot, read in enumerate(needed)}
            first_bags = take(part.first_bags, constant([slots[reads[feature]] for feature in features], ids))
            groups.append(_Pooled(values, features, first_bags, needed == [reads[feature] for feature in features]))
        return groups

    def _bags(self, group: int, rows: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
        table, mode = self._rows_of(group), self.modes[group]
        if self.widen and table.dtype != torch.float32:
            table, rows = take(table, rows).float(), count_to(rows.size(0), rows)
        # ATen's fast kernel only sums.
        divide = mode == "mean" and table.dtype == torch.float32
        weights = None if weights is None else weights.to(table.dtype)
        code = 0 if divide else ("sum", "mean", "max").index(mode)
        pooled = torch.ops.aten.embedding_bag.default(table, rows, starts, False, code, False, weights)[0].float()
        if not divide:
            return pooled
        return pooled / torch.cat([differences(starts), starts.new_ones(1)]).clamp(min=1).unsqueeze(1)


def gather_columns(parts: Sequence[Tensor], widths: Sequence[int], chosen: Sequence[int], dim: int = 1) -> Tensor:
    """The `chosen` blocks of `parts` laid side by side, whose blocks have these widths."""
    joined = parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)
    if list(chosen) == list(range(len(widths))):
        return joined
    blocks = constant(widths, joined)
    index = constant(chosen, joined)
    columns = runs(take(blocks.cumsum(0) - blocks, index), take(blocks, index), sum(widths[i] for i in chosen))
    return take(joined, columns, dim)


def _inverted(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _integers(ids: Tensor) -> Tensor:
    if ids.is_floating_point():
        raise ExportError(f"ids must be integers, not {ids.dtype}")
    return ids.long()
