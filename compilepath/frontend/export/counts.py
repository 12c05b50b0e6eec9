"""Bag counts per feature and rank, which FBGEMM and TorchRec pass around as lists."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compilepath._compat.export import size_from


class Counts(Sequence[list[Any]]):
    """Reads as a list of lists, but a row becomes symbols only if the model looks at it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._rows: dict[int, list[Any]] = {}

    def __len__(self) -> int:
        return self.tensor.size(0)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Counts(self.tensor[index])
        index = range(len(self))[index]
        if index not in self._rows:
            self._rows[index] = [size_from(count) for count in self.tensor[index].unbind()]
        return self._rows[index]


def as_tensor(counts: Any) -> Tensor:
    if isinstance(counts, Counts):
        return counts.tensor
    return counts if isinstance(counts, Tensor) else torch.tensor([list(row) for row in counts], dtype=torch.int64)
