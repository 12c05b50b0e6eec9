"""Which feature reads which table, and where its result goes."""

from dataclasses import dataclass
from typing import NamedTuple


class Feature(NamedTuple):
    key: str
    table: int
    column: int
    mean: bool


class Table(NamedTuple):
    name: str
    rows: int
    width: int


@dataclass(frozen=True)
class Layout:
    """Features stand in output order."""

    tables: tuple[Table, ...]
    features: tuple[Feature, ...]
    weighted: bool

    @property
    def width(self) -> int:
        last = self.features[-1]
        return last.column + self.tables[last.table].width
