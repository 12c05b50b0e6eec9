"""FBGEMM's `IntNBitTableBatchedEmbeddingBagsCodegen`, which serves frozen tables from a buffer of bytes."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
    rounded_row_size_in_bytes,
)
from torch import Tensor

from compilepath._compat.modules import tensor_holder
from compilepath.embedding.spec import Feature, Layout, TableSpec
from compilepath.embedding.tables import TableSet
from compilepath.errors import ExportError
from compilepath.frontend.fbgemm import tables
from compilepath.frontend.fbgemm.lookup import CLAMPING, Details, FlatLookup
from compilepath.frontend.module_lookup import WIDEST, Exportable, ModuleLookup, Unfusable, adapt
from compilepath.frontend.traced import spec_of
from compilepath.guard import Guard
from compilepath.kernels.storage import INT2, INT4, INT8, SCALE_AND_BIAS_BYTES, Storage

_STORED_TYPES = {
    SparseType.INT8: INT8,
    SparseType.INT4: INT4,
    SparseType.INT2: INT2,
    SparseType.FP16: torch.float16,
    SparseType.FP32: torch.float32,
}
_BUFFERS = {EmbeddingLocation.HOST.value: "weights_host", EmbeddingLocation.DEVICE.value: "weights_dev"}
_OUTPUT_TYPES = (SparseType.FP32, SparseType.FP16, SparseType.BF16)
_SETTINGS = ("weight_initialized", "pooling_mode", "output_dtype", "bounds_check_mode_int", "embedding_specs")
_REMAPPINGS = ("index_remappings_array", "index_remapping_hash_table")


def read_modules(modules: Sequence[Any], keys: Sequence[str], guard: Guard) -> tuple[Layout, list[Tensor]]:
    """The modules' features side by side, with each table's buffer. `keys` has one for each feature."""
    specs: list[TableSpec] = []
    buffers: list[Tensor] = []
    readers: list[tuple[int, bool]] = []
    for module in modules:
        if obstacle := _obstacle(module, guard):
            raise Unfusable(obstacle)
        readers += [(len(specs) + table, module.pooling_mode == PoolingMode.MEAN) for table in module.feature_table_map]
        output_type = SparseType.from_int(module.output_dtype).as_dtype()
        for index, (name, rows, dim, kind, _) in enumerate(module.embedding_specs):
            storage = Storage(_STORED_TYPES[kind], rounded_row_size_in_bytes(dim, kind, module.row_alignment))
            offset, name = module.weights_physical_offsets[index], name or f"table {index}"
            buffer = guard.item(vars(module), _BUFFERS[module.weights_physical_placements[index]])
            guard.memory(buffer)
            if buffer.dtype != torch.uint8 or buffer.numel() < offset + rows * storage.row_bytes:
                raise Unfusable(f"its buffer does not hold table {name!r}")
            specs.append(TableSpec(name, rows, dim, offset, storage=storage, output_type=output_type))
            buffers.append(buffer)
    columns = accumulate((specs[table].dim for table, _ in readers), initial=0)
    features = (Feature(key, table, column, mean) for key, (table, mean), column in zip(keys, readers, columns))
    return Layout(tuple(specs), tuple(features), weighted=False, aligned=False), buffers


def _obstacle(module: Any, guard: Guard) -> str:
    for name in _SETTINGS:
        guard.item(vars(module), name)
    remappings = [guard.item(tensor_holder(module, name), name) for name in _REMAPPINGS]
    if guard.item(vars(module), "index_remapping_hash_table_cpu") is not None or any(map(Tensor.numel, remappings)):
        return "its tables are pruned"
    if not module.weight_initialized:
        return "its weights are not initialised"
    if not set(module.weights_physical_placements) <= set(_BUFFERS):
        return "it has UVM or cached tables"
    if module.reverse_qparam or module.scale_bias_size_in_bytes != SCALE_AND_BIAS_BYTES:
        return "its rows do not begin with a float16 scale and bias"
    if SparseType.from_int(module.output_dtype) not in _OUTPUT_TYPES:
        return "its output is quantized"
    for name, _, dim, kind, _ in module.embedding_specs:
        if kind not in _STORED_TYPES or not 0 < dim <= WIDEST:
            return f"table {name!r} has {dim} columns of {kind}"
    return ""


def exportable_bytes(lookup: ModuleLookup, module: Any) -> Exportable:
    try:
        layout, buffers, details, _ = ModuleLookup.exportable(lookup, module)
    except Unfusable as obstacle:
        raise ExportError(f"FBGEMM's own operators cannot be exported, and {obstacle}") from None
    return Exportable(layout, list(map(TableSpec.rows_in, layout.tables, buffers)), details)


class QuantisedLookup(FlatLookup):
    def read(self, module: Any, guard: Guard) -> TableSet:
        keys = [str(index) for index in range(len(module.feature_table_map))]
        layout, buffers = read_modules([module], keys, guard)
        return TableSet(layout, buffers, self.kernels_on(buffers))

    def details(self, module: Any) -> tuple[Any, ...]:
        layout = self.tables.layout
        dims = tuple(layout.tables[feature.table].dim for feature in layout.features)
        pooled, dtype = module.pooling_mode != PoolingMode.NONE, SparseType.from_int(module.output_dtype).as_dtype()
        return tuple(Details(dims, pooled, dtype, module.bounds_check_mode_int in CLAMPING, serves=True))

    def exportable(self, module: Any) -> Exportable:
        source = exportable_bytes(self, module)
        return source._replace(details=Details(*source.details)._replace(clamps=True))


def _forward(
    original: Callable[..., Any],
    module: Any,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None = None,
) -> Tensor:
    if obstacle := spec_of(module).obstacle:
        return tables.run_own_forward(obstacle, original, module, indices, offsets, per_sample_weights)
    return tables.forward(original, module, indices, offsets, per_sample_weights)


def install() -> None:
    adapt(IntNBitTableBatchedEmbeddingBagsCodegen, QuantisedLookup, _forward)
