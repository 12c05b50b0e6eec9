"""Fake kernels for the operators on TorchRec's training path that FBGEMM ships without one.

Its table lookups get none, on purpose. Their backward passes write through arguments that not every schema declares,
so any compiler that could trace them might drop an update. `ops.fbgemm` wraps them instead.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compilepath._compat import patches
from compilepath._compat.operators import add_fake_kernel, fake_kernel_of, has_fake_kernel
from compilepath._compat.shapes import new_size
from compilepath._compat.tracing import is_our_trace

_UNPADDING = "fbgemm::dense_to_jagged_forward"
_library = torch.library.Library("fbgemm", "FRAGMENT")


def _same_shape(pooled: Tensor, *offsets_and_orders: Tensor) -> Tensor:
    return pooled.new_empty(pooled.shape)


def _jagged_unique_indices(sizes: Tensor, size_offsets: Tensor, offsets: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
    bounds = offsets.size(0)
    inverse = ids.new_empty(ids.shape, dtype=torch.int64)
    return offsets.new_empty(bounds - 1), offsets.new_empty(bounds), ids.new_empty(new_size()), inverse


def _unique_with_inverse(ids: Tensor, _: int, counts: bool, inverse: bool = False) -> tuple[Tensor | None, ...]:
    """The results keep the input's size, and the second says how much of them is used."""
    optional = (ids.new_empty(ids.shape, dtype=torch.int32) if wanted else None for wanted in (counts, inverse))
    return ids.new_empty(ids.shape), ids.new_empty(1, dtype=torch.int32), *optional


def _bucketized(
    lengths: Tensor, ids: Tensor, positions: bool, sequence: bool, _: Tensor, buckets: int, *optional: Any
) -> tuple[Tensor | None, ...]:
    given = dict(enumerate(optional))
    weights, mapping = given.get(0), given.get(4)
    per_id = (ids.new_empty(ids.shape) if wanted else None for wanted in (positions, sequence, sequence and mapping))
    new_weights = None if weights is None else weights.new_empty(weights.shape)
    return lengths.new_empty(buckets * lengths.size(0)), ids.new_empty(ids.shape), new_weights, *per_id


FAKES: dict[str, Callable[..., Any]] = {
    "block_bucketize_sparse_features_inference": _bucketized,  # FBGEMM 1.6 has none
    "permute_pooled_embs_split": _same_shape,
    "permute_pooled_embs_auto_grad_split": _same_shape,
    "jagged_unique_indices": _jagged_unique_indices,
    "get_unique_indices": lambda *arguments: _unique_with_inverse(*arguments)[:3],
    "get_unique_indices_with_inverse": _unique_with_inverse,
}


def _trace_unpadding() -> None:
    """Without a total, `dense_to_jagged` ends any graph but a whole one, and so parts attention from its unpadding."""
    original = fake_kernel_of(_UNPADDING)

    def fake(dense: Tensor, offsets: list[Tensor], total_L: int | None = None) -> Tensor:
        return original(dense, offsets, new_size() if total_L is None and is_our_trace() else total_L)

    if original is not None:
        add_fake_kernel(_UNPADDING, fake, _library)


def install() -> None:
    patches.once(_UNPADDING, _trace_unpadding, "its result's size may depend on the batch, in our traces alone")
    for name, fake in FAKES.items():
        if hasattr(torch.ops.fbgemm, name) and not has_fake_kernel(f"fbgemm::{name}"):
            add_fake_kernel(f"fbgemm::{name}", fake, _library)
