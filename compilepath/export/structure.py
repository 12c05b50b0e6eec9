"""Checks where a jagged batch's bags and keys begin, in ATen, with per-key sizes kept inside tensors.

Every index made here is in range even for a malformed batch: a bounds check that fails inside one of a package's
parallel loops ends the process.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compilepath._compat.export import take_unchecked
from compilepath._compat.shapes import check
from compilepath.embedding.ops.jagged import exclusive_sums
from compilepath.export.scope import current, forbid, watch


def take(values: Tensor, index: Tensor | Sequence[int]) -> Tensor:
    return values.index_select(0, index if isinstance(index, Tensor) else torch.tensor(index, device=values.device))


def count_to(end: int, like: Tensor) -> Tensor:
    return torch.arange(end, device=like.device)


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` would add two nodes even where it changes nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def differences(bounds: Tensor) -> Tensor:
    if isinstance(bounds.size(0), int):
        return bounds.diff()
    index = count_to(bounds.size(0) - 1, bounds)  # slicing would guard on the size
    return take(bounds, index + 1) - take(bounds, index)


def segment_of_each(bounds: Tensor, total: int) -> Tensor:
    return torch.repeat_interleave(differences(bounds), output_size=total)


def _bounds(counts: Tensor, total: int, message: str) -> Tensor:
    """Never falls, and runs from 0 to `total`."""
    bounded = converted(counts, torch.int64).clamp(0, total)  # so that no sum wraps around to the right total
    forbid((bounded != counts).any() | (bounded.sum() != total), message)
    sums = exclusive_sums(bounded).clamp(max=total)
    return torch.where(count_to(sums.size(0), sums) == counts.size(0), total, sums)


class Structure:
    """`ids` ids in bags, key after key. Without `strides`, every key has as many bags."""

    def __init__(self, ids: int, lengths: Tensor, strides: Tensor | None, keys: int) -> None:
        self.ids, self.keys, bags = ids, keys, lengths.size(0)
        self.offsets = _bounds(lengths, ids, "lengths are negative or do not sum to the number of ids")
        self.strides, self.stride = None, bags // max(keys, 1)
        self.is_rectangular = strides is None and statically_known_true(self.stride * keys == bags)
        if self.is_rectangular:
            self.first_bags = count_to(keys + 1, lengths) * self.stride
            return
        if strides is None:
            counts = self.offsets.new_full((keys,), self.stride)
        else:
            check(strides.size(0) == keys, lambda: f"the batch sizes need a row for each of {keys} keys")
            self.strides = converted(strides, torch.int64).clamp(0, bags)
            message = "a batch size is negative, or the keys' bag counts exceed the number of lengths"
            forbid((self.strides != strides).any().to(lengths.device), message)
            counts = self.strides.sum(1).to(lengths.device)
        self.first_bags = _bounds(counts, bags, "the keys' bag counts do not add up to the number of lengths")

    @cached_property
    def first_ids(self) -> Tensor:
        return take(self.offsets, self.first_bags)

    @cached_property
    def key_of_id(self) -> Tensor:
        return segment_of_each(self.first_ids, self.ids)

    def per_id(self, per_key: Sequence[int]) -> Tensor | int:
        if len(set(per_key)) == 1:
            return per_key[0]
        return take_unchecked(torch.tensor(per_key, device=self.offsets.device), self.key_of_id)


def structure_of(
    ids: Tensor, lengths: Tensor, strides: Tensor | None, keys: int, known: Structure | None = None
) -> Structure:
    """Checked once for all batches that share it, such as one that a feature processor gave new weights."""
    structures, key = current.get().structures, (id(lengths), id(strides), str(ids.size(0)), keys)
    if key not in structures:
        watch(lengths)
        # The tensors are kept so that their ids stay theirs.
        structures[key] = known or Structure(ids.size(0), lengths, strides, keys), lengths, strides
    return structures[key][0]


def bounded_sizes(ids: Tensor, lengths: Tensor, strides: Tensor | None, keys: int) -> tuple[Tensor, Tensor | None]:
    """For an input. A program rejects a bad batch at its end. Until then, the model must not meet a length of 2**40."""
    structure = Structure(ids.size(0), lengths, strides, keys)
    lengths = converted(differences(structure.offsets), lengths.dtype)
    if strides is not None and structure.strides is not None:
        strides = converted(structure.strides, strides.dtype)
    structure_of(ids, lengths, strides, keys, structure)
    return lengths, strides
