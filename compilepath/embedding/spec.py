"""Which feature reads which table, and where its result goes."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from compilepath.kernels.storage import Storage


class Feature(NamedTuple):
    key: str
    table: int
    column: int
    mean: bool


class TableSpec(NamedTuple):
    name: str
    rows: int
    dim: int
    offset: int = 0  # in elements, where several tables share one flat parameter
    rows_before: int = 0  # likewise, for state with one number per row
    storage: Storage | None = None  # where the parameter is a buffer of bytes; otherwise rows are of its type
    output_type: torch.dtype | None = None  # that pooled rows and gradients are rounded to; otherwise the table's

    def value_type(self, weight: torch.Tensor) -> torch.dtype:
        """Of the elements that its rows stand for, given its parameter."""
        return self.storage.value_type if self.storage else weight.dtype

    def rows_in(self, weight: torch.Tensor) -> torch.Tensor:
        """A view of its part of its parameter, as a matrix of elements or of bytes."""
        columns = self.storage.row_bytes if self.storage else self.dim
        return weight.detach().view(-1)[self.offset : self.offset + self.rows * columns].view(self.rows, columns)


@dataclass(frozen=True)
class Layout:
    """Features stand in output order."""

    tables: tuple[TableSpec, ...]
    features: tuple[Feature, ...]
    weighted: bool  # a batch must have weights
    aligned: bool = True  # each feature gives one row per sample; otherwise bag counts may differ
    max_gradient: float | None = None  # each element of the pooled rows' gradient is clamped to it

    @property
    def dim(self) -> int:
        last = self.features[-1]
        return last.column + self.tables[last.table].dim

    def select(self, indices: tuple[int, ...]) -> "Layout":
        """These features alone, side by side."""
        features, column = [], 0
        for index in indices:
            features.append(self.features[index]._replace(column=column))
            column += self.tables[features[-1].table].dim
        return replace(self, features=tuple(features))
