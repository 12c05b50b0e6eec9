"""The receiving side of an input dist: turns the messages into a graph's inputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from compilepath._compat.torchrec_sharded import fbgemm_module
from compilepath.distributed.input_dist import Message
from compilepath.distributed.placement import FeatureShard, Placement, TableGroup
from compilepath.distributed.spans import carrier, join, offsets_of, positions, repeat, upload
from compilepath.embedding.ops.jagged import exclusive_sums
from compilepath.embedding.spec import Feature, Layout, TableSpec
from compilepath.embedding.tables import TableSet
from compilepath.frontend.fbgemm.lookup import DenseLookup, SplitLookup
from compilepath.frontend.module_lookup import ModuleLookup, ModuleSpec, Unfusable
from compilepath.guard import Guard


class GroupSpec(NamedTuple):
    """What a graph knows of a `TableGroup`. It is guarded as a plain tuple."""

    lookup: int
    place: int
    pieces: int
    by_fbgemm: bool  # whether FBGEMM's kernels serve it
    trainable: bool


class _SliceLookup(DenseLookup):
    """Data-parallel tables as optimizers know them: each is a parameter that views FBGEMM's flat one."""

    def __init__(self, module: Any, choice: str, slices: list[Tensor]) -> None:
        super().__init__(module, choice)
        self._slices = slices

    def read(self, module: Any, guard: Guard) -> TableSet:
        flat = super().read(module, guard)
        weights = flat.weights[0]
        for table, view in zip(flat.layout.tables, self._slices):
            if guard.memory(view) != weights.data_ptr() + table.offset * weights.element_size():
                raise Unfusable("a data-parallel table no longer views its module's weights")
        tables = tuple(table._replace(offset=0, rows_before=0) for table in flat.layout.tables)
        return TableSet(replace(flat.layout, tables=tables), self._slices, flat.kernels)


class _NoShard(ModuleLookup):
    """Gives a rank without shards a lookup of no bags. Without one, autograd would skip that rank's collective."""

    def __init__(self, module: Any, choice: str, unit: int, device: torch.device) -> None:
        super().__init__(module, choice)
        self._weight = torch.zeros(1, unit, device=device)

    def read(self, module: Any, guard: Guard) -> TableSet:
        table, feature = TableSpec("", *self._weight.shape), Feature("", 0, 0, False)
        layout = Layout((table,), (feature,), weighted=False, aligned=False)
        return TableSet(layout, [self._weight], self.kernels_on([self._weight]), (), lambda *_: None)


class LocalShards:
    """This rank's shards of one collection, or its data-parallel tables.

    Bags stay in the order they came in, rank after rank, so that one module's result is ready to be sent back.
    """

    def __init__(self, module: Any, placement: Placement, replicated: bool, choice: str) -> None:
        device = placement.ranks.device
        self._groups: Sequence[TableGroup] = placement.replicated_groups if replicated else placement.groups
        pieces: Sequence[FeatureShard] = placement.replicated if replicated else placement.pieces[placement.ranks.own]
        self._pooled, self._unit, self._device = placement.pooled, placement.unit, device
        self._remaps = bool(placement.collisions)
        self._units = np.array([piece.dim // self._unit for piece in pieces], dtype=np.int64)
        self._bounds = np.cumsum([0, *(group.pieces for group in self._groups)]).tolist()

        modules = [fbgemm_module(module, group.lookup, group.place, replicated) for group in self._groups]
        self.lookups: list[ModuleLookup]
        if replicated:
            tables = module.embedding_bags if placement.pooled else module.embeddings
            slices = [[tables[name].weight for name in group.tables] for group in self._groups]
            self.lookups = [_SliceLookup(each, choice, own) for each, own in zip(modules, slices)]
            self._flat_lookups: list[ModuleLookup] = [DenseLookup(each, choice) for each in modules]
        else:
            self.lookups = [each._compilepath[choice] for each in modules]
            self.lookups = self._flat_lookups = self.lookups or [_NoShard(module, choice, self._unit, device)]
        for lookup in self.lookups:
            if obstacle := ModuleSpec(*lookup.spec).obstacle:
                raise Unfusable(f"a shard's {obstacle}")

    def lookups_for(self, under_ddp: bool) -> list[ModuleLookup]:
        """`DistributedDataParallel` averages the gradient of FBGEMM's flat parameter."""
        return self._flat_lookups if under_ddp else self.lookups

    def spec(self, under_ddp: bool) -> tuple[Any, ...]:
        return tuple(
            (group.lookup, group.place, group.pieces, _uses_fbgemm(lookup), ModuleSpec(*lookup.spec).trainable)
            for group, lookup in zip(self._groups or [TableGroup(0, 0, 0, ())], self.lookups_for(under_ddp))
        )

    def unpack(self, messages: Sequence[Message]) -> tuple[dict[str, Tensor | None], list[int]]:
        """The inputs, and how many rows answer each message."""
        device = self._device
        lengths, ids, weights = (
            torch.cat(parts) if (parts := [part for message in messages for part in getattr(message, field)]) else None
            for field in ("lengths", "ids", "weights")
        )
        assert ids is not None
        bags, id_counts = np.stack([message.counts for message in messages], axis=1)  # each [sources, pieces]
        rows = bags if self._pooled else id_counts
        by_fbgemm = [_uses_fbgemm(lookup) for lookup in self.lookups]
        inputs: dict[str, Tensor | None] = {}
        if not all(by_fbgemm):
            offsets = torch.arange(len(ids) + 1, device=device) if lengths is None else exclusive_sums(lengths)
            inputs = {"ids": ids, "offsets": offsets, "weights": weights}
        if not self._groups:
            inputs["extents_0"] = torch.zeros((len(messages), 3), dtype=torch.int64, device=device)

        # Where each piece's first row lands among all the groups' results, and how far apart its rows are.
        begins, strides, total = np.zeros_like(rows), self._units.copy(), 0
        sizes, first_rows = rows * self._units, offsets_of(rows)
        for index, own in enumerate(map(slice, self._bounds, self._bounds[1:])):
            if by_fbgemm[index]:
                runs = [each[:, own].T.ravel() for each in (offsets_of(id_counts), id_counts)]
                inputs[f"ids_{index}"] = join(ids, *runs)
                inputs[f"weights_{index}"] = None if weights is None else join(weights, *runs)
                if self._remaps:
                    inputs[f"runs_{index}"] = self._runs(offsets_of(id_counts[:, own].T), id_counts[:, own].T)
                lay_out = self._padded if self._pooled else self._one_bag_each
                inputs[f"offsets_{index}"], places, strides[own], size = lay_out(lengths, first_rows, rows, own)
            else:
                places, size = offsets_of(sizes[:, own]), int(sizes[:, own].sum())
                extents = np.stack([first_rows[:, own], rows[:, own], places * self._unit], axis=2)
                inputs[f"extents_{index}"] = upload(extents.reshape(-1, 3), device)
                inputs[f"rows_{index}"] = carrier(size)
                if self._remaps:
                    inputs[f"runs_{index}"] = self._runs(offsets_of(id_counts)[:, own].T, id_counts[:, own].T)
            begins[:, own], total = total + places, total + size
        if len(self._groups) > 1 or any(by_fbgemm):
            inputs["order"] = self._order(begins.ravel(), np.tile(strides, len(messages)), sizes).unsqueeze_(1)
        inputs["leaving"] = carrier(int(sizes.sum()))
        return inputs, sizes.sum(1).tolist()

    def _runs(self, firsts: np.ndarray, counts: np.ndarray) -> Tensor:
        return upload(np.stack([firsts, firsts + counts], axis=2), self._device)

    def _padded(self, lengths: Any, first_bags: np.ndarray, bags: np.ndarray, own: slice) -> tuple[Any, ...]:
        """FBGEMM's kernels get a fixed batch, feature after feature, filled up with empty bags."""
        first_bags, bags, units = first_bags[:, own], bags[:, own], self._units[own]
        batch, before, dim = max(int(bags.sum(0).max()), 1), bags.cumsum(0) - bags, int(units.sum())
        padded = lengths.new_zeros(len(units) * batch)
        targets = positions((before + batch * np.arange(len(units))).ravel(), bags.ravel(), self._device)
        padded[targets] = join(lengths, first_bags.ravel(), bags.ravel())
        return exclusive_sums(padded), before * dim + offsets_of(units), dim, batch * dim

    def _one_bag_each(self, lengths: Any, first_ids: np.ndarray, counts: np.ndarray, own: slice) -> tuple[Any, ...]:
        counts, units = counts[:, own], self._units[own]
        offsets = upload(np.concatenate([[0], counts.sum(0).cumsum()]), self._device)
        return offsets, offsets_of(counts.T).T * units, units, int((counts * units).sum())

    def _order(self, begins: np.ndarray, strides: np.ndarray, sizes: np.ndarray) -> Tensor:
        """The rows of the groups' results, as they are sent."""
        units, sizes = np.tile(self._units, len(sizes)), sizes.ravel()
        if (units == strides).all():
            return positions(begins, sizes, self._device)
        steps = positions(np.zeros_like(begins), sizes, self._device)
        first, stride, dim = (repeat(each, sizes, self._device) for each in (begins, strides, units))
        return first + steps // dim * stride + steps % dim


def _uses_fbgemm(lookup: ModuleLookup) -> bool:
    lookup.refresh()
    return isinstance(lookup, SplitLookup) and bool(lookup.fbgemm_reason)
