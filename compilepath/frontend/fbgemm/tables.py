"""The traceable `forward` of FBGEMM's `SplitTableBatchedEmbeddingBagsCodegen` and its dense sibling."""

import math
from collections.abc import Callable
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor

from compilepath.embedding.batch import RawBags
from compilepath.embedding.ops.fbgemm import ORDERED_SITES, clamp_bags, fbgemm_tables
from compilepath.embedding.ops.jagged import exclusive_sums, read_size, segment_of_each
from compilepath.embedding.ops.lookup import pool
from compilepath.errors import ExportError
from compilepath.frontend import traced
from compilepath.frontend.fbgemm.lookup import DenseLookup, Details, SplitLookup
from compilepath.frontend.module_lookup import ModuleSpec, adapt
from compilepath.frontend.shim import is_exporting


def forward(
    original: Callable[..., Any],
    module: Any,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None = None,
    feature_requires_grad: Tensor | None = None,
    batch_size_per_feature_per_rank: list[list[int]] | None = None,
    total_unique_indices: int | None = None,  # only for `OptimType.NONE`
    *others: Any,
    **named: Any,
) -> Tensor:
    spec, weights, sizes = traced.spec_of(module), per_sample_weights, batch_size_per_feature_per_rank
    if reason := spec.obstacle or _obstacle_in_call(module, spec, weights, (*others, *named.values())):
        further = () if total_unique_indices is None and not others else (total_unique_indices, *others)
        arguments = (indices, offsets, weights, feature_requires_grad, sizes, *further)
        return run_own_forward(reason, original, module, *arguments, **named)
    dims, pooled, dtype, clamps, uses_fbgemm, trains_mean, serves = spec.details
    assert pooled or sizes is None, "FBGEMM has no variable batch without pooling"
    handle, strides = traced.handle_of(module, spec), None if sizes is None else traced.strides_tensor(sizes)
    ids, weights = indices, weights if pooled else None
    if clamps:
        ids, offsets = clamp_bags(handle.detach(), ids, offsets, strides)
    if serves:
        present = ids != -1
        ids, weights = ids * present, present.float() if weights is None else torch.where(present, weights.detach(), 0)
    bags, token = offsets.size(0) - 1, traced.constant_token(traced.numbered_keys(spec.features))
    raw = RawBags(ids, offsets.diff(), weights, strides)
    _, offsets, extents, _, _ = traced.checked_bags(handle, token, raw, 0, spec.features)

    if not pooled:
        size = [ids.size(0), dims[0]]
    elif strides is None:
        size = [bags // spec.features, spec.dim]
    else:
        size = [_flat_size(strides, dims, bags)]
    site = traced.new_site()
    if uses_fbgemm or (trains_mean and weights is not None):
        return fbgemm_tables(handle, ids, offsets, weights, feature_requires_grad, strides, size, dtype, site)

    if weights is not None and feature_requires_grad is not None:
        first_ids = torch.cat([offsets[extents[:, 0]], offsets[-1:]])
        weights = torch.where(
            feature_requires_grad[segment_of_each(first_ids, ids.size(0))] != 0, weights, weights.detach()
        )
    features: list[int] = []
    if not pooled:
        first_ids = offsets[extents[:, 0]]
        extents = torch.stack(
            [first_ids, offsets[extents[:, 0] + extents[:, 1]] - first_ids, first_ids * dims[0]], dim=1
        )
        offsets = torch.arange(ids.size(0) + 1, device=ids.device)
    elif strides is not None:
        extents, features = _extents_by_rank(extents, strides, dims), _repeated(spec.features, strides.size(1))
    flat = [size[0] * size[1]] if not pooled else size
    return pool(handle, ids, offsets, extents, weights, None, features, flat, ORDERED_SITES + site).view(size).to(dtype)


def run_own_forward(reason: str, original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    if is_exporting():
        raise ExportError(f"FBGEMM's own operators cannot be exported, and {reason}")
    return traced.run_eagerly(reason, original, module, *args, **kwargs)


def _obstacle_in_call(module: Any, spec: ModuleSpec, weights: Tensor | None, further: tuple[Any, ...]) -> str:
    if any(value is not None for value in further):
        return "an FBGEMM module runs its own forward, because it was given further arguments"
    is_dense = isinstance(module, DenseTableBatchedEmbeddingBagsCodegen)
    if is_dense and weights is not None and Details(*spec.details).trains_mean:
        return "a dense FBGEMM module runs its own forward, because it has its own gradient for a weighted mean"
    return ""


def _repeated(features: int, ranks: int) -> list[int]:
    return [] if ranks == 1 else [feature for feature in range(features) for _ in range(ranks)]


def _flat_size(strides: Tensor, dims: tuple[int, ...], bags: int) -> int:
    if min(dims) == max(dims):
        return bags * dims[0]
    unit = math.gcd(*dims)  # a known factor lets the model reshape the result
    elements = strides.clamp(0, bags).sum(1) * torch.tensor(dims, device="cpu")
    return unit * read_size(elements.sum() // unit, "pooled")


def _extents_by_rank(extents: Tensor, strides: Tensor, dims: tuple[int, ...]) -> Tensor:
    """An extent for each feature and rank. Bags come feature by feature, but results go rank by rank."""
    # The minimum keeps the extents empty after a failed check on a GPU.
    counts = torch.minimum(strides.to(extents.device, non_blocking=True).long(), extents[:, 1:2]).clamp(min=0)
    first_bags = extents[:, :1] + counts.cumsum(1) - counts
    sizes = counts * torch.tensor(dims, device=extents.device)[:, None]
    places = exclusive_sums(sizes.T.flatten())[:-1].view(counts.size(1), -1).T
    return torch.stack([first_bags, counts, places], dim=2).flatten(0, 1)


def install() -> None:
    adapt(SplitTableBatchedEmbeddingBagsCodegen, SplitLookup, forward)
    adapt(DenseTableBatchedEmbeddingBagsCodegen, DenseLookup, forward)
