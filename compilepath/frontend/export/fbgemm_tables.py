"""FBGEMM's table-batched embeddings, fused and dense."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
    PoolingMode,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor, nn

from compilepath.frontend.export import PACKED, Adapters
from compilepath.frontend.export.counts import Counts, as_tensor
from compilepath.frontend.export.errors import ExportError
from compilepath.frontend.export.forms import Field, Form
from compilepath.frontend.export.scope import Patch, forbid
from compilepath.frontend.export.segments import Segments, bounded_strides, differences
from compilepath.frontend.export.tables import PackedTables, Read

_CLASSES = (SplitTableBatchedEmbeddingBagsCodegen, DenseTableBatchedEmbeddingBagsCodegen)


class _Tables(PackedTables):
    def __init__(self, module: Any) -> None:
        weights = current_weights(module)
        super().__init__(weights, [pooling(module)] * len(weights), widen=True)
        if isinstance(module, SplitTableBatchedEmbeddingBagsCodegen):
            self.feature_tables = list(module.feature_table_map)
        else:
            self.feature_tables = [module.weights_physical_offsets.index(o) for o in module.weights_offsets.tolist()]


def current_weights(module: Any) -> list[Tensor]:
    if getattr(module, "lxu_cache_weights", torch.empty(0)).numel():
        module.flush()  # the newest rows are in the GPU's cache
    return module.split_embedding_weights()


def pooling(module: Any) -> str:
    return "mean" if module.pooling_mode == PoolingMode.MEAN else "sum"


def _forward(
    original: Callable[..., Any],
    module: Any,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None = None,
    feature_requires_grad: Tensor | None = None,
    batch_size_per_feature_per_rank: Any = None,
    total_unique_indices: int | None = None,
    **others: Any,
) -> Tensor:
    tables = getattr(module, PACKED, None)
    if tables is None:
        raise ExportError(f"{type(module).__name__} must be a submodule of the exported model")
    for name, value in others.items():
        if value is not None:
            raise ExportError(f"{type(module).__name__} cannot be exported with the argument {name}")
    counts = None if batch_size_per_feature_per_rank is None else as_tensor(batch_size_per_feature_per_rank)
    counts = None if counts is None else bounded_strides(counts.to(indices.device), offsets.size(0) - 1)
    forbid(offsets[0] != 0, "offsets do not begin at zero")
    reads = [Read(key, table) for key, table in enumerate(tables.feature_tables)]
    segments = Segments(
        differences(offsets.long()), indices.size(0), len(reads), None if counts is None else counts.sum(1)
    )
    if module.pooling_mode == PoolingMode.NONE:
        output = tables.look_up(tables.feature_tables, segments, indices)
    elif counts is None:
        output = tables.pool(reads, segments, indices, per_sample_weights, None)
    else:
        output = tables.pool_flat(reads, segments, indices, per_sample_weights, counts)
    dtype = SparseType.from_int(module.output_dtype).as_dtype()
    if not dtype.is_floating_point:
        raise ExportError(f"{type(module).__name__} cannot be exported with the output type {dtype}")
    return output.to(dtype)


class _CountsForm:
    """`batch_size_per_feature_per_rank` as an argument: it differs from batch to batch, so it becomes an input."""

    def __init__(self, name: str) -> None:
        self.fields = [Field(name, torch.int64, torch.device("cpu"), ("fixed", "fixed"))]

    def flatten(self, value: Any) -> list[Any]:
        return [as_tensor(value) if _is_counts(value) else value]

    def rebuild(self, tensors: Iterator[Tensor]) -> Counts:
        return Counts(next(tensors))


def _is_counts(value: Any) -> bool:
    return (
        isinstance(value, list)
        and all(isinstance(row, list) and row and all(type(count) is int for count in row) for row in value)
        and len({len(row) for row in value}) == 1
    )


def _argument(name: str, value: Any, modules: Iterable[nn.Module]) -> Form | None:
    return _CountsForm(name) if _is_counts(value) and any(isinstance(m, _CLASSES) for m in modules) else None


def register(adapters: Adapters) -> None:
    adapters.packers.append(lambda module: _Tables(module) if isinstance(module, _CLASSES) else None)
    adapters.patches += [Patch(cls, "forward", _forward) for cls in _CLASSES]
    adapters.arguments.append(_argument)
