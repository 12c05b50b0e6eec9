"""Position weights of a sharded collection. Each id travels with its weight's number, and its shard's rank reads that.

So, as in stock, the weights' gradients arise beside the shards, and are then averaged with the dense part's.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from compilepath.distributed.spans import positions, repeat
from compilepath.embedding.batch import RawBags
from compilepath.embedding.spec import Layout
from compilepath.errors import InvalidBatchError
from compilepath.frontend.module_lookup import Unfusable

_EXACT_IN_FLOAT32 = 2**24


class PositionIndex:
    """Number 0 is the 1 of every key without weights. The keys' weights follow, end to end."""

    def __init__(self, layout: Layout, lengths: dict[str, int]) -> None:
        firsts = dict(zip(lengths, np.cumsum([1, *lengths.values()]).tolist()))
        if sum(lengths.values()) >= _EXACT_IN_FLOAT32:
            raise Unfusable(f"it has {sum(lengths.values())} position weights")
        self._keys = [feature.key for feature in layout.features]
        self._firsts = np.array([firsts.get(key, 0) for key in self._keys], dtype=np.int64)
        self._limits = np.array([lengths.get(key, np.iinfo(np.int64).max) for key in self._keys], dtype=np.int64)

    def of(self, raw: RawBags, offsets: Tensor, first_bags: np.ndarray, bags: np.ndarray) -> Tensor:
        """For a checked batch. The arrays have an entry for each feature."""
        device, count = raw.ids.device, len(raw.ids)
        own = positions(first_bags, bags, device)
        is_long = raw.lengths[own] > repeat(self._limits, bags, device)
        if is_long.any():
            at = int(is_long.nonzero()[0])
            feature = int(np.searchsorted(bags.cumsum(), at, "right"))
            raise InvalidBatchError(
                f"feature {self._keys[feature]!r} has a bag of {int(raw.lengths[own[at]])} ids, "
                f"but only {self._limits[feature]} position weights"
            )
        firsts = offsets.new_zeros(len(raw.lengths)).index_put_((own,), repeat(self._firsts, bags, device))
        bag = torch.repeat_interleave(raw.lengths, output_size=count)
        first = firsts[bag]
        return torch.where(first > 0, first + torch.arange(count, device=device) - offsets[bag], 0).float()


def weights_at(numbers: Any, by_key: list[Tensor], gain: int) -> Tensor:
    """Inside a trace. `gain` undoes the output dist's division of their gradient, which the all-reduce repeats."""
    weights = torch.cat([numbers.new_ones(1), *by_key]).float()
    if gain > 1:
        weights = weights.detach() + (weights - weights.detach()) * gain
    return weights[numbers.long()]
