"""A batch's key order, as a tensor that a graph can take as input, so that another order needs no new graph."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from compilepath.embedding.spec import Layout
from compilepath.errors import InvalidBatchError

# A loader that shuffles its keys must not grow memory without bound.
_REMEMBERED_ORDERS = 256


class KeyOrder:
    """The keys of a batch and of its inverse indices. `token` stands for them in a graph."""

    _by_number: ClassVar["WeakValueDictionary[int, KeyOrder]"] = WeakValueDictionary()
    _pinned: ClassVar[set["KeyOrder"]] = set()
    _numbers = itertools.count(1)

    def __init__(self, keys: tuple[str, ...], inverse_keys: tuple[str, ...]) -> None:
        self.keys, self.inverse_keys = keys, inverse_keys
        number = next(self._numbers)
        with torch.inference_mode(False):
            self.token = torch.tensor([number], device="cpu")
        self._by_number[number] = self

    @classmethod
    def of(cls, keys: Sequence[str], inverse_keys: Sequence[str] = ()) -> "KeyOrder":
        return _order_of(tuple(keys), tuple(inverse_keys))

    def pin(self) -> int:
        """The token's value, for a graph to hold as a constant. It then stays valid for good."""
        self._pinned.add(self)
        return int(self.token)

    @classmethod
    def behind(cls, token: Tensor) -> "KeyOrder":
        return cls._by_number[int(token)]

    def locate(self, layout: Layout, expanded: bool) -> list[tuple[int, int, int]]:
        """For each feature: its key's position, its row of the inverse indices, and its table's row count."""
        positions = _positions(self.keys, "the batch")
        inverse_rows = _positions(self.inverse_keys, "inverse_indices")
        located = []
        for feature in layout.features:
            if feature.key not in positions:
                raise InvalidBatchError(f"feature {feature.key!r} is missing from the batch's keys")
            inverse_row = inverse_rows.get(feature.key.split("@")[0]) if expanded else 0
            if inverse_row is None:
                raise InvalidBatchError(f"feature {feature.key!r} is missing from the keys of inverse_indices")
            located.append((positions[feature.key], inverse_row, layout.tables[feature.table].rows))
        return located


_order_of = functools.lru_cache(_REMEMBERED_ORDERS)(KeyOrder)


def _positions(keys: tuple[str, ...], owner: str) -> dict[str, int]:
    positions = {key: position for position, key in enumerate(keys)}
    if len(positions) != len(keys):
        key, count = Counter(keys).most_common(1)[0]
        raise InvalidBatchError(f"duplicate key: feature {key!r} appears {count} times in {owner}")
    return positions
