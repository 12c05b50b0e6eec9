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

from compilepath._compat.tracing import fresh_number
from compilepath.adapters import shim
from compilepath.adapters.fbgemm_lookup import DenseLookup, SplitLookup
from compilepath.adapters.module_lookup import Form, Lookups
from compilepath.adapters.traced import constant_token, form_of, handle_of, run_eagerly, strides_tensor
from compilepath.ops.fbgemm import ORDERED_SITES, fbgemm_tables, mend_bags
from compilepath.ops.jagged import exclusive_sums, read_size, segment_of_each
from compilepath.ops.lookup import check_bags, pool


def _forward(
    original: Callable[..., Any],
    module: Any,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None = None,
    feature_requires_grad: Tensor | None = None,
    batch_size_per_feature_per_rank: list[list[int]] | None = None,
    *others: Any,
    **named: Any,
) -> Tensor:
    form, weights, sizes = form_of(module), per_sample_weights, batch_size_per_feature_per_rank
    if reason := form.obstacle or _obstacle_in_call(module, form, weights, (*others, *named.values())):
        return run_eagerly(
            reason, original, module, indices, offsets, weights, feature_requires_grad, sizes, *others, **named
        )
    widths, pooled, dtype, mends, uses_fbgemm, mean = form.details
    assert pooled or sizes is None, "FBGEMM has no variable batch without pooling"
    handle, strides = handle_of(module, form), None if sizes is None else strides_tensor(sizes)
    ids, weights = indices, weights if pooled else None
    if mends:
        ids, offsets = mend_bags(handle.detach(), ids, offsets, strides)
    bags, token = offsets.size(0) - 1, constant_token(_keys(form.features))
    checked_weights = None if weights is None else weights.detach()
    starts, slots, _ = check_bags(
        handle.detach(), token, ids, offsets.diff(), checked_weights, strides, None, 0, form.features
    )

    if not pooled:
        size = [ids.size(0), widths[0]]
    elif strides is None:
        size = [bags // form.features, form.width]
    else:
        size = [_flat_size(strides, widths, bags)]
    if uses_fbgemm or (mean and weights is not None):  # its backward pass leaves out that mean's divisor
        return fbgemm_tables(handle, ids, starts, weights, feature_requires_grad, strides, size, dtype, fresh_number())

    if weights is not None and feature_requires_grad is not None:
        first_ids = torch.cat([starts[slots[:, 0]], starts[-1:]])
        weights = torch.where(
            feature_requires_grad[segment_of_each(first_ids, ids.size(0))] != 0, weights, weights.detach()
        )
    features: list[int] = []
    if not pooled:
        first_ids = starts[slots[:, 0]]
        slots = torch.stack([first_ids, starts[slots[:, 0] + slots[:, 1]] - first_ids, first_ids * widths[0]], dim=1)
        starts = torch.arange(ids.size(0) + 1, device=ids.device)
    elif strides is not None:
        slots, features = _slots_by_rank(slots, strides, widths), _repeated(form.features, strides.size(1))
    flat = [size[0] * size[1]] if not pooled else size
    return (
        pool(handle, ids, starts, slots, weights, None, features, flat, ORDERED_SITES + fresh_number())
        .view(size)
        .to(dtype)
    )


def _obstacle_in_call(module: Any, form: Form, weights: Tensor | None, further: tuple[Any, ...]) -> str:
    if any(value is not None for value in further):
        return "an FBGEMM module runs its own forward, because it was given further arguments"
    if weights is not None and form.details[-1] and isinstance(module, DenseTableBatchedEmbeddingBagsCodegen):
        return "a dense FBGEMM module runs its own forward, because it has its own gradient for a weighted mean"
    return ""


@torch.compiler.assume_constant_result
def _keys(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _repeated(features: int, ranks: int) -> list[int]:
    return [] if ranks == 1 else [feature for feature in range(features) for _ in range(ranks)]


def _flat_size(strides: Tensor, widths: tuple[int, ...], bags: int) -> int:
    if min(widths) == max(widths):
        return bags * widths[0]
    unit = math.gcd(*widths)  # a known factor lets the model reshape the result
    return unit * read_size((strides.sum(1) * torch.tensor(widths, device="cpu")).sum().clamp(min=0) // unit, "pooled")


def _slots_by_rank(slots: Tensor, strides: Tensor, widths: tuple[int, ...]) -> Tensor:
    """A slot for each feature and rank. Bags come feature by feature, but results go rank by rank."""
    # The minimum keeps the slots empty after a failed check on a GPU.
    counts = torch.minimum(strides.to(slots.device, non_blocking=True).long(), slots[:, 1:2]).clamp(min=0)
    first_bags = slots[:, :1] + counts.cumsum(1) - counts
    sizes = counts * torch.tensor(widths, device=slots.device)[:, None]
    places = exclusive_sums(sizes.T.flatten())[:-1].view(counts.size(1), -1).T
    return torch.stack([first_bags, counts, places], dim=2).flatten(0, 1)


def install() -> None:
    shim.expose(SplitTableBatchedEmbeddingBagsCodegen, lambda module: Lookups.of(module, SplitLookup))
    shim.expose(DenseTableBatchedEmbeddingBagsCodegen, lambda module: Lookups.of(module, DenseLookup))
    for cls in (SplitTableBatchedEmbeddingBagsCodegen, DenseTableBatchedEmbeddingBagsCodegen):
        shim.redirect(cls, "forward", _forward)
