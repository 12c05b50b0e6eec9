"""A module's tables, copied into one tensor per embedding dim and type, so that the graph does not grow with them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from compilepath.embedding.quantised import decode
from compilepath.errors import ExportError
from compilepath.export.conversion import TableReport, copy_rows
from compilepath.export.structure import Structure, converted, take
from compilepath.frontend.module_lookup import Exportable, ModuleSpec
from compilepath.kernels.storage import Storage


class PackedFeature(NamedTuple):
    group: int
    first_row: int
    rows: int
    dim: int
    mean: bool


class Group(NamedTuple):
    """The features of a group share a tensor: of bytes if its rows are quantised, otherwise of floats."""

    dim: int
    storage: Storage
    output_type: torch.dtype | None  # as in `TableSpec`. With one, rows are summed in float32.
    mean: bool


class PackedTables(nn.Module):
    """`stored_type` replaces each table's own. `path` is the module's, for `reports` and errors."""

    def __init__(self, source: Exportable, path: str, stored_type: torch.dtype | None) -> None:
        super().__init__()
        self.layout = source.layout
        self.spec = ModuleSpec.of(source.layout, trainable=False, details=source.details)
        self.features: list[PackedFeature] = []
        self.reports: dict[int, TableReport] = {}
        groups: dict[Group, dict[int, int]] = {}  # in each, the first row of each table
        filled: dict[Group, int] = {}
        for feature in source.layout.features:
            spec, weight = source.layout.tables[feature.table], source.weights[feature.table]
            if weight.is_meta or not (spec.storage or weight.is_floating_point()):
                raise ExportError(f"a table holds {weight.dtype} on {weight.device}; export needs floating-point rows")
            storage = Storage.unpadded(stored_type or (spec.storage or weight).dtype, spec.dim)
            output_type = spec.output_type or (spec.value_type(weight) if stored_type or spec.storage else None)
            group = Group(spec.dim, storage, output_type, feature.mean)
            first_rows = groups.setdefault(group, {})
            if feature.table not in first_rows:
                first_rows[feature.table] = filled.get(group, 0)
                filled[group] = first_rows[feature.table] + len(weight)
            place = (list(groups).index(group), first_rows[feature.table], len(weight))
            self.features.append(PackedFeature(*place, spec.dim, feature.mean))
        self.groups = list(groups)
        for index, ((dim, storage, _, _), first_rows) in enumerate(groups.items()):
            columns, dtype = (storage.row_bytes, torch.uint8) if storage.code_bits else (dim, storage.dtype)
            packed = source.weights[min(first_rows)].new_empty((filled[self.groups[index]], columns), dtype=dtype)
            for table, first in first_rows.items():
                spec, weight = source.layout.tables[table], source.weights[table].detach()
                spec = spec._replace(name=".".join(filter(None, (path, spec.name))))
                self.reports[table] = copy_rows(spec, weight, packed[first : first + len(weight)], storage)
            # Not a buffer: AOTInductor would copy that.
            self.register_parameter(f"rows_{index}", nn.Parameter(packed, requires_grad=False))

    def rows_of(self, group: int) -> Tensor:
        return getattr(self, f"rows_{group}")

    def floats_at(self, group: int, index: Tensor) -> Tensor:
        """float32 [*index.shape, dim]."""
        (dim, storage, _, _), rows = self.groups[group], self.rows_of(group)
        if not storage.code_bits:
            return converted(rows[index], torch.float32)
        return decode(take(rows, index) if index.dim() == 1 else rows[index], storage, dim)

    def new_handle(self) -> "Handle":
        return Handle(self)


class Handle:
    """Stands for the tables in one call of their module. `check_bags` notes here what it knows of the batch."""

    structure: Structure
    positions: list[int]  # of each feature's key

    def __init__(self, tables: PackedTables) -> None:
        self.tables = tables

    def detach(self) -> "Handle":
        return self
