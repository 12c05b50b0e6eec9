"""Reads FBGEMM's table modules. Their tables are stretches of one flat buffer."""

from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import ref

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    BoundsCheckMode,
    OptimType,
    PoolingMode,
    SparseType,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor

from compilepath._compat.modules import parameters_of
from compilepath.embedding.batch import Call
from compilepath.embedding.spec import Feature, Layout, TableSpec
from compilepath.embedding.tables import TableSet
from compilepath.errors import ExportError, InvalidBatchError, log
from compilepath.frontend.fbgemm.optimizer import beyond_our_kernels, buffer_of, read_update
from compilepath.frontend.module_lookup import Exportable, ModuleLookup, Unfusable, read_weight
from compilepath.guard import Guard

CLAMPING = (BoundsCheckMode.WARNING.value, BoundsCheckMode.IGNORE.value)


class Details(NamedTuple):
    dims: tuple[int, ...]  # of each feature
    pooled: bool
    dtype: torch.dtype
    clamps: bool  # the module's own bounds check comes first
    uses_fbgemm: bool = False
    trains_mean: bool = False  # with weights, FBGEMM's backward pass leaves out the mean's divisor
    serves: bool = False  # the module is for inference: it has no backward pass, and the id -1 is a row of zeros


def _layout(module: Any) -> Layout:
    offsets = module.weights_physical_offsets
    if isinstance(module, SplitTableBatchedEmbeddingBagsCodegen):
        feature_tables = module.feature_table_map
    else:
        feature_tables = [offsets.index(offset) for offset in module.weights_offsets.tolist()]
    specs = [spec[:2] for spec in module.embedding_specs]
    names = getattr(module, "table_names", None) or [f"table {index}" for index in range(len(specs))]
    rows_before = accumulate((rows for rows, _ in specs), initial=0)
    # Whatever the tables' type, FBGEMM sums rows and gradients in float32.
    tables = tuple(
        TableSpec(name, *spec, *place)._replace(output_type=torch.float32)
        for name, spec, *place in zip(names, specs, offsets, rows_before)
    )
    columns = accumulate((tables[table].dim for table in feature_tables), initial=0)
    mean = module.pooling_mode == PoolingMode.MEAN
    features = tuple(
        Feature(str(i), table, column, mean) for i, (table, column) in enumerate(zip(feature_tables, columns))
    )
    return Layout(tables, features, weighted=False, aligned=False)


def _details(module: Any, layout: Layout) -> Details:
    is_split = isinstance(module, SplitTableBatchedEmbeddingBagsCodegen)
    return Details(
        dims=tuple(layout.tables[feature.table].dim for feature in layout.features),
        # On a CPU, the dense module sums its bags even when it is told not to pool.
        pooled=module.pooling_mode != PoolingMode.NONE or (module.use_cpu and not is_split),
        dtype=SparseType.from_int(module.output_dtype).as_dtype(),
        clamps=is_split and module.bounds_check_mode_int in CLAMPING,
    )


class FlatLookup(ModuleLookup):
    fbgemm_reason = ""  # why FBGEMM's kernels serve the module, if they do

    def details(self, module: Any) -> tuple[Any, ...]:
        layout = self.tables.layout
        details = _details(module, layout)
        return tuple(details._replace(uses_fbgemm=bool(self.fbgemm_reason), trains_mean=layout.features[0].mean))

    def exportable(self, module: Any) -> Exportable:
        """Neither the optimizer nor the tables' place matters here."""
        if getattr(module, "lxu_cache_weights", torch.empty(0)).numel():
            module.flush()  # the newest rows are in the GPU's cache
        layout = _layout(module)
        details = _details(module, layout)._replace(clamps=True)
        if not details.dtype.is_floating_point:
            raise ExportError(f"{type(module).__name__} cannot be exported with the output type {details.dtype}")
        return Exportable(layout, module.split_embedding_weights(), details)

    def clamp_batch(self, ids: Tensor, offsets: Tensor, bags_per_key: Tensor | None) -> tuple[Tensor, Tensor]:
        module: Any = self.module()
        if ids.is_floating_point() or offsets.is_floating_point():
            raise InvalidBatchError(f"ids and offsets must be integers, not {ids.dtype} and {offsets.dtype}")
        ids, offsets = (
            each.to(torch.int64, copy=True, memory_format=torch.contiguous_format) for each in (ids, offsets)
        )
        bags, features, variable = offsets.numel() - 1, len(module.feature_table_map), {}
        if bags_per_key is not None:
            counts = bags_per_key.sum(1).tolist()
            if len(counts) != features or sum(counts) != bags or min(counts) < 0:
                return ids, offsets  # beyond clamping; the check that follows says why
            first_bags = torch.tensor([0, *accumulate(counts)], dtype=torch.int32).to(ids.device, non_blocking=True)
            variable = {"B_offsets": first_bags, "max_B": max(counts)}
        elif bags % features:
            return ids, offsets
        if bags:
            mode, counter = module.bounds_check_mode_int, module.bounds_check_warning
            torch.ops.fbgemm.bounds_check_indices(module.rows_per_table, ids, offsets, mode, counter, None, **variable)
        return ids, offsets


class DenseLookup(FlatLookup):
    """Its buffer is an ordinary parameter, which torch's optimizers train."""

    def read(self, module: Any, guard: Guard) -> TableSet:
        weights = read_weight("weights", guard.item(parameters_of(module), "weights"), guard)
        layout = _layout(module)
        return TableSet(layout, [weights] * len(layout.tables), self.kernels_on([weights]))


class SplitLookup(FlatLookup):
    """Its optimizer is built in."""

    def read(self, module: Any, guard: Guard) -> TableSet:
        guard.value(_settings, _Weak(module))
        if obstacle := _needs_own_forward(module):
            raise Unfusable(obstacle)
        weights = buffer_of(module, "weights", guard)
        self.fbgemm_reason = (
            "kernels='fbgemm' asks for them" if self.choice == "fbgemm" else beyond_our_kernels(module, guard)
        )
        layout = _layout(module)
        if self.fbgemm_reason:
            if module.optimizer == OptimType.NONE or module.weights_precision == SparseType.INT8:
                raise Unfusable(f"it has {module.optimizer} and {module.weights_precision} weights")
            log.info("compilepath: FBGEMM's kernels serve a table module, because %s", self.fbgemm_reason)
            guard.memory(weights)
            return TableSet(layout, [weights] * len(layout.tables), self.kernels_on([weights]), (), _updated_elsewhere)
        if module.optimizer_args.gradient_clipping:
            dtype = SparseType.from_int(module.output_dtype).as_dtype()
            limit = torch.tensor(module.optimizer_args.max_gradient, dtype=dtype, device="cpu")
            layout = replace(layout, max_gradient=limit.item())
        update = read_update(module, weights, guard)
        return TableSet(layout, [weights] * len(layout.tables), self.kernels_on([weights]), (), update)

    def run_fbgemm(
        self, ids: Tensor, offsets: Tensor, weights: Tensor | None, wanted: Tensor | None, bags_per_key: Tensor | None
    ) -> Tensor:
        sizes = None if bags_per_key is None else bags_per_key.tolist()
        # The backward node keeps the batch, and a graph reuses its buffers. Not `module(...)`: hooks have run.
        # With int32 ids and a variable batch, FBGEMM's CPU kernel corrupts the heap.
        batch = (ids.to(torch.int64, copy=True), offsets.clone(), weights, wanted, sizes)
        module: Any = self.module()
        # The module's own mode has had its say, and checking again in that mode would reset its count of warnings.
        mode, module.bounds_check_mode_int = module.bounds_check_mode_int, BoundsCheckMode.IGNORE.value
        try:
            return SplitTableBatchedEmbeddingBagsCodegen.forward(module, *batch)
        finally:
            module.bounds_check_mode_int = mode


class _Weak:
    """A guard must not keep its module alive."""

    def __init__(self, module: Any) -> None:
        self.module = ref(module)


def _settings(weak: _Weak) -> tuple[Any, ...]:
    module: Any = weak.module()
    return module.optimizer, module.optimizer_args, module.bounds_check_mode_int, id(module.learning_rate_tensor)


def _needs_own_forward(module: Any) -> str:
    if getattr(module, "use_writeback_bwd_prehook", False):
        return "its write-back hook needs the batch that its forward stores"
    if type(module).prepare_inputs is not SplitTableBatchedEmbeddingBagsCodegen.prepare_inputs:
        return "it overrides prepare_inputs"
    if not SparseType.from_int(module.output_dtype).is_float():
        return "its output is quantized"
    return ""


def _updated_elsewhere(tables: TableSet, call: Call, valid: Tensor | None) -> None:
    raise AssertionError("FBGEMM's backward updates these tables")
