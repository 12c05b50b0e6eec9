"""The structure of a jagged batch, in ATen operators, with per-key sizes kept inside tensors.

Every index made here is in range even for a malformed batch: a bounds check that fails inside one of a package's
parallel loops ends the process.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compilepath._compat.export import size_from, take_unchecked
from compilepath.frontend.export.scope import forbid

Size = Any  # int or SymInt


def take(values: Tensor, index: Tensor | None, dim: int = 0) -> Tensor:
    """`values` at an index known to be in range. None selects everything."""
    return values if index is None else torch.ops.aten.index_select.default(values, dim, index)


def take_rows(values: Tensor, index: Tensor) -> Tensor:
    """As `take`, for an index of any shape."""
    return torch.ops.aten.index.Tensor(values, [index])


def constant(numbers: Sequence[Any], like: Tensor) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device=like.device)


def count_to(end: Size, like: Tensor) -> Tensor:
    return torch.arange(end, device=like.device)


def running_total(counts: Tensor) -> Tensor:
    """Zero, then the sum up to each count."""
    return torch.cat([counts.new_zeros(1, dtype=torch.int64), counts.cumsum(0)])


def differences(boundaries: Tensor) -> Tensor:
    index = count_to(boundaries.size(0) - 1, boundaries)  # slicing would guard on the size
    return take(boundaries, index + 1) - take(boundaries, index)


def owners(counts: Tensor, total: Size) -> Tensor:
    """For each element of consecutive runs, the number of its run."""
    return torch.repeat_interleave(counts, output_size=total)


def runs(firsts: Tensor, counts: Tensor, total: Size) -> Tensor:
    """The positions in runs of `counts` elements that begin at `firsts`."""
    shift = firsts - (counts.cumsum(0) - counts)
    return count_to(total, counts) + (shift if len(counts) == 1 else take(shift, owners(counts, total)))


def padded(values: Tensor, firsts: Tensor, ends: Tensor, width: Size, padding: float) -> Tensor:
    """[runs, width, ...]: each run cut or filled to `width`."""
    total = values.size(0)
    index = firsts.unsqueeze(1) + count_to(width, values)
    index = torch.where(index < ends.unsqueeze(1), index, total).clamp(0, total)
    return take_rows(torch.cat([values, values.new_full((1, *values.shape[1:]), padding)]), index)


def _boundaries(counts: Tensor, total: Size, fault: str | None) -> Tensor:
    """Never falls, and runs from 0 to `total`."""
    bounded = counts.long().clamp(0, total)  # so that no sum wraps around to the right total
    if fault:
        forbid((bounded != counts).any() | (bounded.sum() != total), fault)
    sums = running_total(bounded).clamp(max=total)
    return torch.where(count_to(sums.size(0), sums) == counts.size(0), total, sums)


def bounded_strides(strides: Tensor, bags: Size) -> Tensor:
    """Bag counts by key and rank, safe to sum and to take as sizes."""
    bounded = strides.long().clamp(0, bags)
    forbid(bounded != strides, "a batch size is negative, or the keys' bag counts exceed the number of lengths")
    return bounded


class Segments:
    """`total` ids in bags, key after key. Without `bags_per_key`, every key has as many bags."""

    def __init__(
        self, lengths: Tensor, total: Size, keys: int, bags_per_key: Tensor | None = None, checked: bool = False
    ) -> None:
        self.lengths, self.total, self.keys, self.bags_per_key, self._checked = (
            lengths,
            total,
            keys,
            bags_per_key,
            checked,
        )
        self.bags = lengths.size(0)
        self.stride = self.bags // max(keys, 1)

    @cached_property
    def starts(self) -> Tensor:
        """[bags + 1]: where each bag begins among the ids."""
        fault = None if self._checked else "lengths are negative or do not sum to the number of ids"
        return _boundaries(self.lengths, self.total, fault)

    def bounded_lengths(self) -> Tensor:
        """The lengths of a valid batch, and for another, ones that the model can safely take as sizes or indices."""
        return differences(self.starts).to(self.lengths.dtype)

    @cached_property
    def first_bags(self) -> Tensor:
        """[keys + 1]"""
        fault = None if self._checked else "the keys' bag counts do not add up to the number of lengths"
        if self.bags_per_key is not None:
            return _boundaries(self.bags_per_key, self.bags, fault)
        if fault and not self.is_rectangular():
            return _boundaries(self.lengths.new_full((self.keys,), self.stride, dtype=torch.int64), self.bags, fault)
        return count_to(self.keys + 1, self.lengths) * self.stride

    @cached_property
    def first_ids(self) -> Tensor:
        """[keys + 1]"""
        return take(self.starts, self.first_bags)

    @cached_property
    def bag_counts(self) -> Tensor:
        return self.first_bags.diff()

    @cached_property
    def id_counts(self) -> Tensor:
        return self.first_ids.diff()

    @cached_property
    def key_of_id(self) -> Tensor:
        return owners(self.id_counts, self.total)

    def per_id(self, per_key: Sequence[int]) -> Tensor | int:
        if len(set(per_key)) == 1:
            return per_key[0]
        return take_unchecked(constant(per_key, self.lengths), self.key_of_id)

    def places(self) -> Tensor:
        """Each id's position in its bag."""
        return count_to(self.total, self.lengths) - take(self.starts, owners(differences(self.starts), self.total))

    def bags_of(self, positions: Sequence[int]) -> Tensor:
        """The numbers of these keys' bags."""
        chosen = constant(positions, self.lengths)
        firsts = take(self.first_bags, chosen)
        if self.bags_per_key is None:
            return (firsts.unsqueeze(1) + count_to(self.stride, firsts)).flatten()
        counts = take(self.bag_counts, chosen)
        return runs(firsts, counts, self.bags if self.is_permuted_by(positions) else size_from(counts.sum()))

    def ids_of(self, positions: Sequence[int]) -> Tensor:
        """The places of these keys' ids."""
        chosen = constant(positions, self.lengths)
        counts = take(self.id_counts, chosen)
        total = self.total if self.is_permuted_by(positions) else size_from(counts.sum())
        return runs(take(self.first_ids, chosen), counts, total)

    def is_rectangular(self) -> bool:
        """Whether the sizes alone show that every key has `stride` bags."""
        return self.bags_per_key is None and statically_known_true(self.stride * self.keys == self.bags)

    def is_permuted_by(self, positions: Sequence[int]) -> bool:
        return sorted(positions) == list(range(self.keys))

    def select(self, positions: Sequence[int]) -> "Selection":
        if list(positions) == list(range(self.keys)):
            return Selection(self, None)
        if not positions:
            nothing = self.lengths.new_zeros(0)
            return Selection(Segments(nothing, 0, 0, checked=True), nothing.long())
        ids, lengths = self.ids_of(positions), take(self.lengths, self.bags_of(positions))
        counts = None if self.bags_per_key is None else take(self.bag_counts, constant(positions, lengths))
        return Selection(Segments(lengths, ids.size(0), len(positions), counts, checked=True), ids)


class Selection(NamedTuple):
    segments: Segments
    ids: Tensor | None  # for `take`
