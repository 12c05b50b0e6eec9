"""torch's own lookups, with their indices checked: in a package, a bad one would end the process."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from compilepath.embedding.indices import with_checked_indices
from compilepath.frontend.export import Adapters
from compilepath.frontend.export.errors import ExportError
from compilepath.frontend.export.scope import forbid
from compilepath.frontend.export.segments import Size, count_to, differences
from compilepath.frontend.export.tables import BAD_ID

_BAD_INDEX = "an index is outside the tensor it selects from"
# The adapters spell a lookup in these ways once they have checked its indices.
_KNOWN_IN_RANGE = (
    torch.ops.aten.index_select.default,
    torch.ops.aten.index.Tensor,
    torch.ops.aten.embedding_bag.default,
)


def _within(index: Tensor, first: Size, end: Size, fault: str) -> Tensor:
    outside = (index < first) | (index >= end)
    forbid(outside, fault)
    return index.masked_fill(outside, 0)


def _renormed(weight: Tensor, max_norm: float | None, norm_type: float) -> Tensor:
    """Eager rescales the rows it reads, in place. A program's tables never change."""
    return weight if max_norm is None else weight.renorm(norm_type, 0, max_norm)


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    ids = _within(input, 0, weight.size(0), BAD_ID)
    if max_norm is None:
        return functional.embedding(ids, weight)
    rows = functional.embedding(ids, weight)
    norms = torch.linalg.vector_norm(rows, norm_type, dim=-1, keepdim=True)
    return torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    if input.is_nested:
        raise ExportError("nested tensors cannot be exported; pass ids and offsets")
    ids = _within(input, 0, weight.size(0), BAD_ID)
    if offsets is None and ids.dim() == 2:  # torch's own route divides by the width, and guards on the result
        offsets, include_last_offset = (count_to(ids.size(0), ids) * ids.size(1)).to(ids.dtype), False
        ids, per_sample_weights = ids.flatten(), None if per_sample_weights is None else per_sample_weights.flatten()
    elif offsets is not None:
        # Clamping cannot mend offsets that fall, so a faulty set is replaced whole.
        edges = torch.cat([offsets.new_zeros(1), offsets, offsets.new_full((1,), ids.size(0))])
        bounded = edges.clamp(0, ids.size(0))  # so that no difference wraps around
        late = (count_to(offsets.size(0), offsets) == 0) & (offsets != 0)
        faulty = (bounded != edges).any() | (differences(bounded) < 0).any() | late.any()
        forbid(faulty, "offsets fall, point past the ids, or do not begin at zero")
        offsets = offsets.masked_fill(faulty, 0)
    return functional.embedding_bag(
        ids,
        _renormed(weight, max_norm, norm_type),
        offsets,
        mode=mode,
        per_sample_weights=per_sample_weights,
        include_last_offset=include_last_offset,
        padding_idx=padding_idx,
    )


class _Checker:
    """For `with_checked_indices`."""

    def example(self, value: Any) -> Any:
        return value

    def size(self, tensor: Tensor, dim: int | None) -> Size:
        return tensor.numel() if dim is None else tensor.size(dim)

    def within(self, index: Tensor, size: Size, wraps: bool, ignored: int | None) -> Tensor:
        if ignored is None:
            return _within(index, -size if wraps else 0, size, _BAD_INDEX)
        return torch.where(
            index == ignored, index, self.within(index.masked_fill(index == ignored, 0), size, wraps, None)
        )


def checked_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Any of torch's functions. Those that take indices get them checked."""
    if function not in _KNOWN_IN_RANGE:
        args, kwargs = with_checked_indices(function, args, kwargs, _Checker())
    return function(*args, **kwargs)


def _getitem(tensor: Tensor, index: Any) -> Any:
    (_, index), _ = with_checked_indices("getitem", (tensor, index), {}, _Checker())
    if tensor.dim() == 3 and isinstance(index, tuple) and len(index) == 3 and _are_pairs(*index):
        # DLRM's triangle of interactions. With one index in place of two, a package gathers it much faster.
        rows, columns = (index[dim].long() % tensor.size(dim) for dim in (1, 2))
        flat = rows * tensor.size(2) + columns
        return tensor.flatten(1).gather(1, flat.flatten().expand(tensor.size(0), -1)).unflatten(1, flat.shape)
    return tensor[index]


def _are_pairs(whole: Any, *indices: Any) -> bool:
    return (
        isinstance(whole, slice)
        and whole == slice(None)
        and all(
            isinstance(each, Tensor) and each.dim() and each.dtype in (torch.int32, torch.int64) for each in indices
        )
        and all(type(size) is int for each in indices for size in each.shape)
    )


def register(adapters: Adapters) -> None:
    replacements: dict[Any, Any] = {
        functional.embedding: _embedding,
        functional.embedding_bag: _embedding_bag,
        Tensor.__getitem__: _getitem,
    }
    adapters.operators |= replacements
