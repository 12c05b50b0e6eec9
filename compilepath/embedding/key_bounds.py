"""Checks a batch that is taken apart by key, and finds each key's first bag and each bag's first id.

`longest` may limit each key's bags; -1 does not. Both functions also return whether the batch is valid.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from compilepath.embedding import checks, error_flags
from compilepath.embedding.batch import Checked, RawBags
from compilepath.embedding.keys import KeyOrder
from compilepath.errors import InvalidBatchError


def on_host(order: KeyOrder, raw: RawBags, longest: Sequence[int]) -> Checked:
    first_bags, offsets = _bounds(order, raw)
    # A sum that overflows shows as a negative start.
    if int(offsets[-1]) != raw.ids.size(0) or int(torch.cat([offsets, raw.lengths]).min()) < 0:
        checks.id_boundaries(order, raw, first_bags.tolist())
    if longest:
        for key, found, limit in zip(order.keys, _per_key(raw, first_bags, "amax").tolist(), longest):
            if found > limit >= 0:
                raise InvalidBatchError(_too_long(key, found, limit))
    return first_bags, offsets, offsets.new_ones((), dtype=torch.bool)


def on_device(order: KeyOrder, raw: RawBags, longest: Sequence[int]) -> Checked:
    """Reads nothing back. After a failed check every bag is empty, so that what follows stays in bounds."""
    first_bags, offsets = _bounds(order, raw)
    cells = offsets.new_zeros((len(order.keys) + 1, len(error_flags.Column)))
    cells[:-1, _NEGATIVE] = _per_key(raw, first_bags, "amin").clamp(max=0)
    cells[-1, _WRONG_TOTAL] = (offsets[-1] != raw.ids.size(0)) | (offsets.min() < 0)
    if longest:
        limits, found = _uploaded(longest, offsets), _per_key(raw, first_bags, "amax")
        too_long = (limits >= 0) & (found > limits)
        cells[:-1, _TOO_LONG], cells[:-1, _LIMIT] = found * too_long, limits * too_long
    error_flags.submit(error_flags.Report(cells, partial(_describe, order.keys)))
    valid = ~cells.any()
    return first_bags, offsets * valid, valid


_NEGATIVE, _WRONG_TOTAL, _TOO_LONG, _LIMIT = range(4)


def _describe(keys: tuple[str, ...], cells: list[list[int]]) -> str | None:
    """The rows are the keys, then the whole batch."""
    for key, row in zip(keys, cells):
        if row[_NEGATIVE]:
            return checks.negative_length(key, row[_NEGATIVE])
    if cells[-1][_WRONG_TOTAL]:
        return f"the lengths do not sum to the number of ids ({checks.listed(keys)})"
    return next((_too_long(key, row[_TOO_LONG], row[_LIMIT]) for key, row in zip(keys, cells) if row[_TOO_LONG]), None)


def _bounds(order: KeyOrder, raw: RawBags) -> tuple[Tensor, Tensor]:
    checks.check_keys(order, raw)
    offsets = raw.lengths.new_zeros(raw.lengths.numel() + 1, dtype=torch.int64)
    torch.cumsum(raw.lengths, 0, dtype=torch.int64, out=offsets[1:])
    return _uploaded([0, *accumulate(checks.bag_counts(order, raw))], offsets), offsets


def _uploaded(numbers: Sequence[int], like: Tensor) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu").to(like.device, non_blocking=True)


def _per_key(raw: RawBags, first_bags: Tensor, extreme: str) -> Tensor:
    """Each key's shortest or longest bag."""
    keys, bags = first_bags.size(0) - 1, raw.lengths.numel()
    if raw.bags_per_key is None and bags:
        return getattr(raw.lengths.reshape(keys, -1), extreme)(1).long()
    key_of_bag = torch.repeat_interleave(first_bags.diff(), output_size=bags)
    return first_bags.new_zeros(keys).scatter_reduce_(0, key_of_bag, raw.lengths.long(), extreme)


def _too_long(key: str, length: int, limit: int) -> str:
    return f"feature {key!r} has a bag of {length} ids, but only {limit} position weights"
