"""The sending side of an input dist: what each rank is sent, and where its answers belong."""

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from compilepath.distributed.bag_capacities import BagCapacities
from compilepath.distributed.placement import FeatureShard, Placement
from compilepath.distributed.position_weights import PositionIndex
from compilepath.distributed.row_splits import Dealt, RowDealer
from compilepath.distributed.spans import carrier, join, offsets_of, positions, upload
from compilepath.embedding import error_flags
from compilepath.embedding.batch import RawBags
from compilepath.embedding.checks import bag_counts, check_structure
from compilepath.embedding.keys import KeyOrder
from compilepath.embedding.launch import Kernels
from compilepath.embedding.ops.lookup import usable_ids
from compilepath.embedding.tables import TableSet
from compilepath.frontend.torchrec.batch import key_order, raw_bags
from compilepath.frontend.torchrec.remapper import hashed, replace_runs

_FAR = 2**62


class Message(NamedTuple):
    """One rank's bags for some pieces. Each list is a flat tensor in parts."""

    counts: np.ndarray  # [2, pieces]: lengths and ids. Sequences send no lengths.
    lengths: list[Tensor]
    ids: list[Tensor]
    weights: list[Tensor]

    def parts(self) -> list[Tensor]:
        return [*self.lengths, *self.ids, *self.weights]


class Outgoing(NamedTuple):
    messages: list[Message]  # for each rank
    data_parallel: Message
    inputs: dict[str, Tensor]  # of the graph
    arriving: list[int]  # the rows that each rank will answer with


class _Checked(NamedTuple):
    """The arrays have an entry for each feature."""

    raw: RawBags
    samples: int
    offsets: Tensor
    first_bags: np.ndarray
    bags: np.ndarray
    inverse_rows: np.ndarray
    first_ids: np.ndarray
    id_counts: np.ndarray


def check_batch(tables: TableSet, order: KeyOrder, raw: RawBags) -> tuple[RawBags, int, Tensor, Tensor]:
    """The batch as kernels take it, its number of samples, and `Bags.offsets` and `extents`. It waits for them."""
    check_structure(tables.layout, order, raw, tables.device)
    bags_per_key, inverse = (
        part if part is None else part.long().contiguous() for part in (raw.bags_per_key, raw.inverse)
    )
    raw = RawBags(usable_ids(raw.ids), usable_ids(raw.lengths), raw.weights, bags_per_key, inverse)
    tables.locate(order, inverse is not None)  # it names a missing key
    first_key = order.keys.index(tables.layout.features[0].key)
    samples = bag_counts(order, raw)[first_key] if inverse is None else inverse.size(1)
    with error_flags.collecting(None):
        return raw, samples, *tables.kernels.check(tables, order, raw, samples, None)[:2]


def _column(pieces: Any, field: str) -> np.ndarray:
    return np.array([getattr(piece, field) for piece in pieces], dtype=np.int64)


class InputDist:
    """Ranks answer piece after piece, in rows of `unit` numbers. Data-parallel tables' rows follow the last rank's."""

    def __init__(self, placement: Placement, kernels: Kernels) -> None:
        layout, device = placement.layout, placement.ranks.device
        self.placement, self._device, self._ranks = placement, device, len(placement.pieces)
        # Only their sizes are read.
        self._tables = TableSet(layout, [torch.empty(1, device=device)] * len(layout.tables), kernels)
        is_small = max(table.rows for table in layout.tables) < 2**31 and not placement.collisions
        self.id_type = torch.int32 if is_small else torch.int64
        self._positions = None if placement.positions is None else PositionIndex(layout, placement.positions)

        targets = [*placement.pieces, placement.replicated]
        pieces = [piece for own in targets for piece in own]
        self._features, self._units = _column(pieces, "feature"), _column(pieces, "dim") // placement.unit
        self._bounds = np.cumsum([0, *map(len, targets)])
        self._is_split = _column(pieces, "row_wise").astype(bool)
        self._whole = self._features[~self._is_split]
        self._whole_bounds = np.cumsum([0, *(sum(not piece.row_wise for piece in own) for own in targets)])
        self._dealers = [RowDealer(each, placement.pooled, self.id_type, device) for each in placement.splits]
        self._split_pieces, taken = [], self._bounds[:-1] + np.diff(self._whole_bounds)
        for split in placement.splits:  # each [ranks, features]
            self._split_pieces.append(taken[split.ranks][:, None] + np.arange(len(split.features)))
            taken[split.ranks] += len(split.features)
        self._map_columns(pieces, placement.unit)
        self._capacities = BagCapacities(len(layout.features))

    def _map_columns(self, pieces: list[FeatureShard], unit: int) -> None:
        """For each `unit` columns of the output: the piece that they come from, and their place in its rows.

        The row-wise bags of each sharding type appear once for each of their ranks, and the graph sums them.
        """
        placement, features = self.placement, self.placement.layout.features
        firsts: dict[int, int] = {}  # each sharding type's first column
        for split in placement.splits:
            firsts[split.lookup] = min(firsts.get(split.lookup, _FAR), *(features[at].column for at in split.features))
        blocks = {
            index: (firsts[split.lookup], share)
            for split, own in zip(placement.splits, self._split_pieces)
            for share, of_rank in enumerate(own.tolist())
            for index in of_rank
        }
        entries = []
        for index, piece in enumerate(pieces):
            for within in range(piece.dim // unit):
                column = features[piece.feature].column + piece.column + within * unit
                if piece.row_wise and placement.pooled:
                    entries.append((*blocks[index], column, index, within))
                elif not piece.row_wise or blocks[index][1] == 0:
                    entries.append((column, 0, 0, index, within))
        starts, shares, _, self._sources, self._within = np.array(sorted(entries), dtype=np.int64).T
        self._owners = self._features[self._sources]
        self._steps = upload(self._units[self._sources], self._device)
        is_summed = self._is_split[self._sources] & placement.pooled
        self._summed = self._owners[is_summed & (shares == 0)]
        means = np.array([features[feature].mean for feature in self._summed], dtype=bool)
        self._means = upload(means, self._device) if means.any() else None
        # For the graph: where each sharding type's columns begin and how many a rank has, in units, and its ranks.
        own_columns = (np.flatnonzero(is_summed & (starts == first)) for first in sorted(firsts.values()))
        self.summed = tuple(
            (int(at[0]), int((shares[at] == 0).sum()), int(shares[at[-1]]) + 1) for at in own_columns if len(at)
        )
        self.divides = self._means is not None
        self.gather_width = len(self._sources) // (1 if placement.pooled else len(features))

    def pack_features(self, features: Any, pads: bool = False) -> Outgoing:
        return self.pack(key_order(features), raw_bags(features, self.placement.layout.weighted), pads)

    def pack(self, order: KeyOrder, raw: RawBags, pads: bool = False) -> Outgoing:
        """Raises `InvalidBatchError`. The result shares no memory with the batch.

        `pads` fills a variable batch up with empty bags, so that the graph's sizes repeat and it can be replayed.
        """
        batch, pooled = self._check(order, raw), self.placement.pooled
        weights = None if raw.weights is None or not self.placement.layout.weighted else raw.weights.detach().float()
        if self._positions is not None:
            weights = self._positions.of(batch.raw, batch.offsets, batch.first_bags, batch.bags)
        if pads and pooled and raw.inverse is not None:
            batch = self._padded(batch)
        raw = batch.raw
        lengths, ids = raw.lengths.to(self.id_type), raw.ids.to(self.id_type)

        counts = np.stack([batch.bags[self._features] * pooled, batch.id_counts[self._features]])
        whole = self._whole
        columns = [
            self._deal(lengths if pooled else None, batch.first_bags[whole], batch.bags[whole]),
            *(self._deal(each, batch.first_ids[whole], batch.id_counts[whole]) for each in (ids, weights)),
        ]
        moves = None
        for dealer, own in zip(self._dealers, self._split_pieces):
            *dealt, moves, counts[1, own] = self._deal_by_row(dealer, batch, lengths, ids, weights)
            for column, more in zip(columns, dealt):
                for rank, part in zip(dealer.ranks, more):
                    column[rank].append(part)
        bounds = self._bounds.tolist()
        *messages, data_parallel = (
            Message(counts[:, a:b], *parts) for a, b, *parts in zip(bounds, bounds[1:], *columns)
        )

        ends = np.concatenate([[0], (counts[0 if pooled else 1] * self._units).cumsum()])
        inputs = self._place_bags(batch, ends) if pooled else self._place_ids(batch, ends, counts[1], moves)
        arriving = np.diff(ends[self._bounds[:-1]]).tolist()
        inputs["arriving"] = carrier(sum(arriving))
        return Outgoing(messages, data_parallel, inputs, arriving)

    def _check(self, order: KeyOrder, raw: RawBags) -> _Checked:
        if self.placement.collisions:  # any id will do
            zeros = raw._replace(ids=torch.zeros_like(raw.ids))
            checked, samples, offsets, extents = check_batch(self._tables, order, zeros)
            raw = checked._replace(ids=usable_ids(raw.ids))
        else:
            raw, samples, offsets, extents = check_batch(self._tables, order, raw)
        first_bags, bags, rows, begins, ends = (
            torch.cat([extents, offsets[extents[:, :2].cumsum(1)]], 1).cpu().numpy().T
        )
        return _Checked(raw, samples, offsets, first_bags, bags, rows, begins, ends - begins)

    def _padded(self, batch: _Checked) -> _Checked:
        bags, given = self._capacities.holding(batch.bags, batch.samples), batch.raw.lengths
        lengths = given.new_zeros(int(bags.sum()))
        lengths[positions(offsets_of(bags), batch.bags, self._device)] = join(given, batch.first_bags, batch.bags)
        return batch._replace(raw=batch.raw._replace(lengths=lengths), first_bags=offsets_of(bags), bags=bags)

    def _deal(self, tensor: Tensor | None, begins: np.ndarray, sizes: np.ndarray) -> list[list[Tensor]]:
        if tensor is None:
            return [[] for _ in range(self._ranks + 1)]
        totals = np.diff(np.concatenate([[0], sizes.cumsum()])[self._whole_bounds])
        return [[part] for part in join(tensor, begins, sizes).split_with_sizes(totals.tolist())]

    def _deal_by_row(
        self, dealer: RowDealer, batch: _Checked, lengths: Tensor, ids: Tensor, weights: Tensor | None
    ) -> Dealt:
        features = dealer.features
        bags, runs = batch.bags[features], (batch.first_ids[features], batch.id_counts[features])
        lengths, ids = join(lengths, batch.first_bags[features], bags), join(ids, *runs)
        if self.placement.collisions:
            self._hash(ids, features, runs[1])
        return dealer.deal(bags, lengths, ids, None if weights is None else join(weights, *runs))

    def _hash(self, ids: Tensor, features: np.ndarray, counts: np.ndarray) -> None:
        """By each table's `input_hash_func`, in place."""
        layout, runs = self.placement.layout, defaultdict(list)
        for feature, first, count in zip(features.tolist(), offsets_of(counts).tolist(), counts.tolist()):
            runs[layout.tables[layout.features[feature].table].name].append((first, first + count))
        for table, own in runs.items():
            replace_runs(ids, own, functools.partial(hashed, self.placement.collisions[table]))

    def _bags_of_samples(self, batch: _Checked, features: np.ndarray) -> Tensor:
        """[samples, features], or a column that serves them all."""
        if batch.raw.inverse is None:
            return torch.arange(batch.samples, device=self._device)[:, None]
        return batch.raw.inverse.T.contiguous().index_select(1, upload(batch.inverse_rows[features], self._device))

    def _place_bags(self, batch: _Checked, begins: np.ndarray) -> dict[str, Tensor]:
        first_rows = upload(begins[self._sources] + self._within, self._device)
        inputs = {"gather_index": torch.addcmul(first_rows, self._bags_of_samples(batch, self._owners), self._steps)}
        if self._means is not None:
            bags = self._bags_of_samples(batch, self._summed) + upload(batch.first_bags[self._summed], self._device)
            inputs["divisors"] = torch.where(self._means, batch.raw.lengths[bags].clamp(min=1), 1).float()
        return inputs

    def _place_ids(
        self, batch: _Checked, begins: np.ndarray, id_counts: np.ndarray, moves: Tensor | None
    ) -> dict[str, Tensor]:
        device, raw, units = self._device, batch.raw, self.gather_width
        everything = np.arange(len(batch.bags))
        bags = self._bags_of_samples(batch, everything) + upload(batch.first_bags, device)
        lengths = raw.lengths[bags].long()
        inputs = {"lengths": lengths}
        totals = batch.id_counts.tolist() if raw.inverse is None else lengths.sum(0).tolist()
        first_rows, steps = upload(begins[self._sources] + self._within, device), self._steps
        moved = {} if moves is None else self._rows_of_moved_ids(batch, begins, id_counts, moves.long())
        for feature, (first, total) in enumerate(zip(batch.first_ids.tolist(), totals)):
            at, columns = torch.arange(total, device=device), slice(feature * units, (feature + 1) * units)
            if raw.inverse is not None:
                own = lengths[:, feature]
                shifts = batch.offsets[bags[:, feature]] - first - (own.cumsum(0) - own)
                at = at + shifts.repeat_interleave(own, output_size=total)
            if feature in moved:
                inputs[f"gather_index_{feature}"] = moved[feature][at, None] + torch.arange(units, device=device)
            else:
                inputs[f"gather_index_{feature}"] = torch.addcmul(first_rows[columns], at[:, None], steps[columns])
            inputs[f"ids_{feature}"] = raw.ids[first + at].long()
        return inputs

    def _rows_of_moved_ids(
        self, batch: _Checked, begins: np.ndarray, id_counts: np.ndarray, moves: Tensor
    ) -> dict[int, Tensor]:
        """For each row-wise feature, the row at which each id's answer begins."""
        (own,), features = self._split_pieces, self._dealers[0].features  # sequences have no other split than all ranks
        totals = id_counts[own].sum(1)
        shifts = begins[own[:, 0]] - offsets_of(totals) * self.gather_width
        ranks = torch.bucketize(moves, upload(totals.cumsum(), self._device), right=True)
        rows = moves * self.gather_width + upload(shifts, self._device)[ranks]
        return dict(zip(features.tolist(), rows.split_with_sizes(batch.id_counts[features].tolist())))
