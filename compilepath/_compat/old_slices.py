"""Gives torch 2.11 slices such as `x[1:]` of a size that may be 0 or 1. Later releases need none of this.

Its tracer invents a size for each such slice, and its Inductor then disagrees about which slices have one.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from compilepath._compat.probe import require

NEEDED = torch.__version__ < "2.12"
_SLICE = torch.ops.aten.slice.Tensor


def trace_by_formula() -> Callable[[], None]:
    """Returns the function that undoes it."""
    return _wrap(require("torch._subclasses.fake_impls:op_implementations_dict"), _trace)


@contextlib.contextmanager
def lowering_by_formula() -> Iterator[None]:
    undo = _wrap(require("torch._inductor.lowering:lowerings"), _lower) if NEEDED else lambda: None
    try:
        yield
    finally:
        undo()


def _wrap(table: dict[Any, Any], replacement: Callable[..., Any]) -> Callable[[], None]:
    original = table[_SLICE]
    if getattr(original, "func", None) is replacement:
        return lambda: None
    table[_SLICE] = functools.partial(replacement, original)
    return functools.partial(table.__setitem__, _SLICE, original)


def _span(size: Any, start: Any, end: Any, holds: Any, smaller: Any, larger: Any) -> tuple[Any, Any] | None:
    """The first position and the length, as Python would clamp them. None if a bound's sign is unknown."""

    def at_most(a: Any, b: Any) -> Any:
        return a if holds(a <= b) else b if holds(b <= a) else smaller(a, b)

    def not_negative(a: Any) -> Any:
        return a if holds(a >= 0) else 0 if holds(a <= 0) else larger(a, 0)

    def position(bound: Any) -> Any:
        if isinstance(bound, int | sympy.Integer) and bound >= sys.maxsize:
            return size
        return at_most(bound, size) if holds(bound >= 0) else not_negative(bound + size) if holds(bound < 0) else None

    first, last = position(0 if start is None else start), position(sys.maxsize if end is None else end)
    return None if first is None or last is None else (first, not_negative(last - first))


def _trace(
    original: Any, mode: Any, op: Any, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Tensor:
    if x.dim() and not x.is_quantized and statically_known_true(step > 0):
        size = x.size(dim)
        symbolic = [each for each in (size, start, end) if isinstance(each, torch.SymInt)]
        if symbolic and not free_unbacked_symbols(size):
            span = _span(size, start, end, statically_known_true, torch.sym_min, torch.sym_max)
            if span is not None:
                sizes, strides = list(x.shape), list(x.stride())
                sizes[dim], strides[dim] = (span[1] + step - 1) // step, strides[dim] * step
                return x.as_strided(sizes, strides, x.storage_offset() + span[0] * x.stride(dim))
    return original(mode, op, x, dim, start, end, step)


def _lower(original: Any, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    graph, size = require("torch._inductor.virtualized:V").graph, x.get_size()[dim]
    is_symbolic = sympy.sympify(size).free_symbols or free_unbacked_symbols([start, end])
    if is_symbolic and not graph.current_node.meta.get("unbacked_bindings"):
        smaller, larger = (require(f"torch.utils._sympy.functions:{name}") for name in ("Min", "Max"))
        span = _span(size, start, end, graph.sizevars.statically_known_true, smaller, larger)
        if span is not None:
            return original(x, dim, span[0], span[0] + span[1], step, clamp=False)
    start, end = 0 if start is None else start, size if end is None or end == sys.maxsize else end
    before = len(graph.operations)
    result = original(x, dim, start, end, step)
    _define_invented_size(graph, before, start, end, step, size)
    return result


def _define_invented_size(graph: Any, operations_before: int, *slice_of: Any) -> None:
    invented = require("torch.fx.experimental.symbolic_shapes:resolve_unbacked_bindings")(
        graph.sizevars.shape_env, graph.current_node.meta.get("unbacked_bindings")
    )
    defined = {symbol for each in graph.operations[operations_before:] for symbol in each.get_unbacked_symbol_defs()}
    for symbol, path in (invented or {}).items():
        if symbol not in defined and path[0].name == "size":
            definition = require("torch._inductor.ir:DynamicSliceSize")(symbol, *slice_of)
            definition.name = graph.register_buffer(definition)
            graph.register_operation(definition)
