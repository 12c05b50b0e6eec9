"""A batch's key order, as a tensor that a graph can take as input, so that another order needs no new graph."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

from compilepath.embedding.spec import Layout
from compilepath.errors import InvalidBatchError
from compilepath.kernels.library import HasToken

# A loader that shuffles its keys must not grow memory without bound.
_REMEMBERED_ORDERS = 256


class KeyOrder(HasToken):
    """The keys of a batch and of its inverse indices. `token` stands for them in a graph."""

    _pinned: ClassVar[set["KeyOrder"]] = set()

    def __init__(self, keys: tuple[str, ...], inverse_keys: tuple[str, ...]) -> None:
        super().__init__()
        self.keys, self.inverse_keys = keys, inverse_keys

    @classmethod
    def of(cls, keys: Sequence[str], inverse_keys: Sequence[str] = ()) -> "KeyOrder":
        return _order_of(tuple(keys), tuple(inverse_keys))

    def pin(self) -> int:
        """The token's value, for a graph to hold as a constant. It then stays valid for good."""
        self._pinned.add(self)
        return int(self.token)

    def locate(self, layout: Layout, expanded: bool) -> list[tuple[int, int, int]]:
        """For each feature: its key's position, its row of the inverse indices, and its table's row count."""
        keys = [feature.key for feature in layout.features]
        positions, inverse_rows = positions_in("the batch", self.keys, keys), [0] * len(keys)
        if expanded:
            inverse_rows = positions_in("inverse_indices", self.inverse_keys, [key.split("@")[0] for key in keys])
        return list(zip(positions, inverse_rows, (layout.tables[feature.table].rows for feature in layout.features)))


_order_of = functools.lru_cache(_REMEMBERED_ORDERS)(KeyOrder)


def positions_in(owner: str, keys: Sequence[str], wanted: Sequence[str]) -> list[int]:
    positions = {key: position for position, key in enumerate(keys)}
    if len(positions) != len(keys):
        key, count = Counter(keys).most_common(1)[0]
        raise InvalidBatchError(f"duplicate key: feature {key!r} appears {count} times in {owner}")
    for key in wanted:
        if key not in positions:
            raise InvalidBatchError(f"feature {key!r} is missing from the keys of {owner}")
    return [positions[key] for key in wanted]
