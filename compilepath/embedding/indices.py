"""Which arguments of torch's functions must lie in a range. Compiled code that meets a bad one ends the process."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

Value = Any  # a tensor, or its node in a graph
SymSize = Any


class Checker(Protocol):
    def example(self, value: Value) -> Any:
        """What has the value's type and number of dimensions."""

    def size(self, tensor: Value, dim: int | None) -> SymSize:
        """With None, the number of elements."""

    def within(self, index: Value, size: SymSize, wraps: bool, ignored: int | None) -> Value:
        """The index, to be read in its place. If it `wraps`, it may count from the end."""


class _IndexedCall(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]
    checker: Checker

    def get(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def set(self, position: int, name: str, value: Any) -> None:
        if position < len(self.args):
            self.args[position] = value
        else:
            self.kwargs[name] = value

    def dims(self, value: Value) -> int:
        return self.checker.example(value).dim()

    def is_index(self, value: Value) -> bool:
        example = self.checker.example(value)
        return isinstance(example, Tensor) and example.dtype in (torch.int64, torch.int32)

    def check(self, position: int, name: str, size: SymSize, wraps: bool = False, ignored: int | None = None) -> None:
        example = self.checker.example(index := self.get(position, name))
        if isinstance(example, Tensor) and not example.is_floating_point():
            self.set(position, name, self.checker.within(index, size, wraps, ignored))

    def size_along(self, dim: int | None) -> SymSize:
        source = self.get(0, "input")
        return self.checker.size(source, dim if self.dims(source) else None)


def _along_dim(call: _IndexedCall, wraps: bool = False) -> None:
    if isinstance(dim := call.get(1, "dim"), int):
        call.check(2, "index", call.size_along(dim), wraps)


def _flat(call: _IndexedCall) -> None:
    call.check(1, "index", call.size_along(None), wraps=True)


def _take_along_dim(call: _IndexedCall) -> None:
    if call.get(2, "dim") is None:  # along a dimension it takes any index, modulo the size
        call.check(1, "indices", call.size_along(None))


def _embedding(call: _IndexedCall) -> None:
    """`torch.embedding` takes the weight first, and the functional form the ids."""
    ids, weight = (0, 1) if call.is_index(call.get(0, "input")) else (1, 0)
    call.check(ids, "indices" if ids else "input", call.checker.size(call.get(weight, "weight"), 0))


def _classes(call: _IndexedCall, ignored_at: int | None) -> None:
    ignored = None if ignored_at is None else call.get(ignored_at, "ignore_index", -100)
    call.check(1, "target", call.size_along(min(1, call.dims(call.get(0, "input")) - 1)), ignored=ignored)


def _one_hot(call: _IndexedCall) -> None:
    classes = call.get(1, "num_classes", -1)
    if not isinstance(classes, int) or classes >= 0:
        call.check(0, "input", classes)


def _subscript(call: _IndexedCall, skips_none: bool = True) -> None:
    """In `x[...]`, None adds a dimension. In the operators behind it, None leaves one whole."""
    source, given = call.get(0, "input"), call.get(1, "indices")
    items = list(given) if isinstance(given, tuple | list) else [given]
    if not isinstance(call.checker.example(source), Tensor) or not any(map(call.is_index, items)):
        return

    def dims_taken(item: Any) -> int:
        example = call.checker.example(item)
        if isinstance(example, Tensor) and not call.is_index(item):  # a mask
            return example.dim()
        return 0 if item is ... or isinstance(item, bool) or (item is None and skips_none) else 1

    dim, taken = 0, list(map(dims_taken, items))
    for place, item in enumerate(items):
        if item is ...:
            dim += call.dims(source) - sum(taken)
        elif call.is_index(item) and dim < call.dims(source):
            items[place] = call.checker.within(item, call.checker.size(source, dim), True, None)
        dim += taken[place]
    call.set(1, "indices", type(given)(items) if isinstance(given, tuple | list) else items[0])


_RULES: dict[str, Callable[[_IndexedCall], None]] = {
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), _along_dim),
    **dict.fromkeys(("index_select", "index_add", "index_copy", "index_reduce"), _along_dim),
    "index_fill": lambda call: _along_dim(call, wraps=True),
    **dict.fromkeys(("take", "put"), _flat),
    "take_along_dim": _take_along_dim,
    **dict.fromkeys(("embedding", "embedding_bag"), _embedding),
    **dict.fromkeys(("cross_entropy", "nll_loss"), lambda call: _classes(call, 4)),
    "multi_margin_loss": lambda call: _classes(call, None),
    "one_hot": _one_hot,
    **dict.fromkeys(("getitem", "setitem"), _subscript),
    **dict.fromkeys(("index", "index_put"), lambda call: _subscript(call, skips_none=False)),
}


def operation_name(function: Any) -> str:
    """The same for a function, a method, an ATen operator and their in-place forms."""
    name = function if isinstance(function, str) else getattr(function, "__name__", "")
    return name.partition(".")[0].strip("_")


def with_checked_indices(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], checker: Checker
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments for a call of one of torch's functions, or of the tensor method of this name."""
    call = _IndexedCall(list(args), dict(kwargs), checker)
    if getattr(function, "namespace", "aten") == "aten" and (rule := _RULES.get(operation_name(function))):
        rule(call)
    return tuple(call.args), call.kwargs
