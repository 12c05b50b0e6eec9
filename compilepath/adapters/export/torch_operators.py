"""torch's own lookups, with their indices checked: in a package, a bad one would end the process."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from compilepath.adapters.export import Adapters
from compilepath.adapters.export.errors import ExportError
from compilepath.adapters.export.scope import forbid
from compilepath.adapters.export.segments import Size, count_to, differences
from compilepath.adapters.export.tables import BAD_ID

_BAD_INDEX = "an index is outside the tensor it selects from"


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


def _along_dim(original: Any) -> Any:
    def checked(input: Tensor, dim: int, index: Tensor, **options: Any) -> Tensor:
        index = _within(index, 0, input.size(dim), _BAD_INDEX) if input.dim() else index
        return original(input, dim, index, **options)

    return checked


def _is_index(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dim() > 0 and item.dtype in (torch.int32, torch.int64)


def _getitem(tensor: Tensor, index: Any) -> Any:
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(map(_is_index, items)) or not all(
        item is None or item is ... or type(item) in (int, slice) or _is_index(item) for item in items
    ):
        return tensor[index]
    dim, dims = 0, []
    for place, item in enumerate(items):
        if item is ...:
            dim = tensor.dim() - sum(later is not None for later in items[place + 1 :])
        elif item is not None:
            if _is_index(item):
                items[place] = _within(item, -tensor.size(dim), tensor.size(dim), _BAD_INDEX)
                dims.append(dim)
            dim += 1
    constant_shape = all(type(size) is int for item in items if _is_index(item) for size in item.shape)
    if constant_shape and dims == [1, 2] and len(items) == tensor.dim() == 3 and items[0] == slice(None):
        # DLRM's triangle of interactions. With one index in place of two, a package gathers it much faster.
        rows, columns = (items[dim].long() % tensor.size(dim) for dim in dims)
        flat = rows * tensor.size(2) + columns
        return tensor.flatten(1).gather(1, flat.flatten().expand(tensor.size(0), -1)).unflatten(1, flat.shape)
    return tensor[tuple(items)]


def register(adapters: Adapters) -> None:
    replacements: dict[Any, Any] = {
        functional.embedding: _embedding,
        functional.embedding_bag: _embedding_bag,
        Tensor.__getitem__: _getitem,
        **{op: _along_dim(op) for op in (torch.gather, Tensor.gather, torch.index_select, Tensor.index_select)},
    }
    adapters.operators |= replacements
