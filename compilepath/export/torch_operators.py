"""Intercepts each call in a trace: operators get their ATen forms, and the model's own indices a check."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from compilepath.embedding.indices import with_checked_indices
from compilepath.errors import ExportError
from compilepath.export import plain_tables
from compilepath.export.decompositions import BAD_ID, DECOMPOSITIONS, within
from compilepath.export.scope import current, forbid
from compilepath.export.structure import converted, count_to, differences, take
from compilepath.frontend.fbgemm import aten as fbgemm

# Their indices are in range already.
_OURS = ("compilepath.frontend.", "compilepath.embedding.", "compilepath.export.structure")


class Operators(TorchFunctionMode):
    """What it calls in place of a function is not intercepted again, unless it says so."""

    def __init__(self) -> None:
        super().__init__()
        self._of_fbgemm = fbgemm.replacements()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in self._of_fbgemm:
            with self:
                return self._of_fbgemm[func](*args, **kwargs)
        caller: Any = inspect.currentframe()
        is_ours = caller.f_back.f_globals.get("__name__", "").startswith(_OURS)
        if replacement := DECOMPOSITIONS.get(func) or (_IN_OUR_CODE if is_ours else _IN_THE_MODEL).get(func):
            return replacement(*args, **kwargs)
        if not is_ours:
            args, kwargs = with_checked_indices(func, args, kwargs, _Checker())
        return func(*args, **kwargs)


class _Checker:
    """For `with_checked_indices`. In a package, a bad index would end the process."""

    def example(self, value: Any) -> Any:
        return value

    def size(self, tensor: Tensor, dim: int | None) -> int:
        return tensor.numel() if dim is None else tensor.size(dim)

    def within(self, index: Tensor, size: int, wraps: bool, ignored: int | None) -> Tensor:
        return within(index, size, wraps, ignored, "an index is outside the tensor it selects from")


def _checked_ids(ids: Tensor, rows: int) -> Tensor:
    """In the form that `trim` looks for."""
    if type(rows) is not int or not 0 < rows <= torch.iinfo(torch.int32).max or ids.is_floating_point():
        return within(ids, rows, False, None, BAD_ID)
    clamped = ids.clamp(0, rows - 1)
    forbid(ids != clamped, BAD_ID)
    return clamped


def _embedding(
    input: Tensor, weight: Tensor, *, max_norm: float | None, norm_type: float, **for_training: Any
) -> Tensor:
    ids, tables = _checked_ids(input, weight.size(0)), current.get().quantised.get(id(weight))
    rows = functional.embedding(ids, weight) if tables is None else converted(tables.floats_at(0, ids), weight.dtype)
    return plain_tables.limited(rows, max_norm, norm_type)


def _embedding_bag(
    input: Tensor, weight: Tensor, *, offsets: Tensor | None, max_norm: float | None, **options: Any
) -> Tensor:
    if input.is_nested:
        raise ExportError("nested tensors cannot be exported; pass ids and offsets")
    ids = _checked_ids(input, weight.size(0))
    if offsets is None and ids.dim() == 2:  # torch's own route divides by the length, and guards on the result
        offsets, weights = (count_to(ids.size(0), ids) * ids.size(1)).to(ids.dtype), options["per_sample_weights"]
        options |= {"include_last_offset": False, "per_sample_weights": None if weights is None else weights.flatten()}
        ids = ids.flatten()
    elif offsets is not None:
        # Clamping cannot repair offsets that fall, so a wrong set is replaced whole.
        edges = torch.cat([offsets.new_zeros(1), offsets, offsets.new_full((1,), ids.size(0))])
        bounded = edges.clamp(0, ids.size(0))  # so that no difference wraps around
        late = (count_to(offsets.size(0), offsets) == 0) & (offsets != 0)
        wrong = (bounded != edges).any() | (differences(bounded) < 0).any() | late.any()
        forbid(wrong, "offsets fall, point past the ids, or do not begin at zero")
        offsets = offsets.masked_fill(wrong, 0)
    options.update(sparse=False, scale_grad_by_freq=False)
    tables = current.get().quantised.get(id(weight))
    if tables is not None and offsets is not None:
        return converted(plain_tables.embedding_bag(tables, ids, offsets, max_norm, options), weight.dtype)
    weight = weight if max_norm is None else weight.renorm(options["norm_type"], 0, max_norm)
    return functional.embedding_bag(ids, weight, offsets, **options)


def _getitem(tensor: Tensor, index: Any) -> Any:
    (_, index), _ = with_checked_indices("getitem", (tensor, index), {}, _Checker())
    if tensor.dim() == 3 and isinstance(index, tuple) and len(index) == 3 and _are_pairs(*index):
        # DLRM's triangle of interactions. With one index in place of two, a package gathers it much faster.
        rows, columns = (index[dim].long() % tensor.size(dim) for dim in (1, 2))
        flat = rows * tensor.size(2) + columns
        return tensor.flatten(1).gather(1, flat.flatten().expand(tensor.size(0), -1)).unflatten(1, flat.shape)
    return tensor[index]


def _are_pairs(whole: Any, *indices: Any) -> bool:
    if not isinstance(whole, slice) or whole != slice(None) or not all(isinstance(each, Tensor) for each in indices):
        return False
    are_fixed = all(type(size) is int for each in indices for size in each.shape)
    return are_fixed and all(each.dim() and each.dtype in (torch.int32, torch.int64) for each in indices)


def _our_getitem(tensor: Tensor, index: Any) -> Any:
    """`index_select` is the quicker."""
    return take(tensor, index) if isinstance(index, Tensor) and index.dim() == 1 else tensor[index]


def _our_to(tensor: Tensor, target: Any, **options: Any) -> Tensor:
    return converted(tensor, target) if isinstance(target, torch.dtype) else tensor.to(target, **options)


_IN_THE_MODEL: dict[Any, Any] = {
    functional.embedding: _embedding,
    functional.embedding_bag: _embedding_bag,
    Tensor.__getitem__: _getitem,
}
_IN_OUR_CODE: dict[Any, Any] = {Tensor.diff: differences, Tensor.__getitem__: _our_getitem, Tensor.to: _our_to}
