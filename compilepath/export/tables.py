"""A module's tables, copied into one tensor per embedding dim and type, so that the graph does not grow with them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from compilepath.errors import ExportError
from compilepath.export.structure import Structure
from compilepath.frontend.module_lookup import Exportable, ModuleSpec


class PackedFeature(NamedTuple):
    group: int  # the features of a group share a tensor and a kind of pooling
    first_row: int
    rows: int
    dim: int
    mean: bool


class PackedTables(nn.Module):
    def __init__(self, source: Exportable) -> None:
        super().__init__()
        self.layout, self.pools_in_float32 = source.layout, source.pools_in_float32
        self.spec = ModuleSpec.of(source.layout, trainable=False, details=source.details)
        self.features: list[PackedFeature] = []
        groups: dict[tuple[object, ...], dict[int, int]] = {}  # in each, the first row of each table
        filled: dict[tuple[object, ...], int] = {}
        for feature in source.layout.features:
            weight = source.weights[feature.table]
            if weight.is_meta or not weight.is_floating_point():
                raise ExportError(f"a table holds {weight.dtype} on {weight.device}; export needs floating-point rows")
            rows, dim = weight.shape
            kind = (dim, weight.dtype, feature.mean)
            first_rows = groups.setdefault(kind, {})
            if feature.table not in first_rows:
                first_rows[feature.table] = filled.get(kind, 0)
                filled[kind] = first_rows[feature.table] + rows
            group = list(groups).index(kind)
            self.features.append(PackedFeature(group, first_rows[feature.table], rows, dim, feature.mean))
        for group, tables in enumerate(groups.values()):
            packed = torch.cat([source.weights[table].detach() for table in tables])
            # Not a buffer: AOTInductor would copy that.
            self.register_parameter(f"rows_{group}", nn.Parameter(packed, requires_grad=False))

    def rows_of(self, group: int) -> Tensor:
        return getattr(self, f"rows_{group}")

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
