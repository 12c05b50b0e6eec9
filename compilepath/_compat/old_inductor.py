"""Makes torch 2.11's Inductor serve every size of batch. Later releases need none of this."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from compilepath._compat.inductor_fixes import index_before_reshape
from compilepath._compat.old_slices import lowering_by_formula
from compilepath._compat.patches import swapped
from compilepath._compat.probe import require


def for_every_size(lower: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(lower)
    def lower_for_every_size(*arguments: Any, **keywords: Any) -> Any:
        with (
            _unguarded_sums(),
            _unguarded_reshapes(),
            lowering_by_formula(),
            _real_extreme("Min"),
            _real_extreme("Max"),
        ):
            return lower(*arguments, **keywords)

    return lower_for_every_size


def with_empty_softmax(settings: dict[str, Any]) -> dict[str, Any]:
    """Keywords for `compile_fx`. Its softmax asserts that a length which depends on data is not zero."""
    if hasattr(require("torch._decomp:decompositions"), "_softmax_unbacked_safe_amax"):
        return {}
    with require("torch._inductor:config").patch(settings):
        table = dict(require("torch._inductor.decomposition:select_decomp_table")())
    for op in (torch.ops.aten._softmax.default, torch.ops.aten._log_softmax.default):
        table[op] = functools.partial(_padded_softmax, table[op])
    return {"decompositions": table}


def _padded_softmax(softmax: Callable[..., Tensor], x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    if not x.dim() or not free_unbacked_symbols(x.size(dim)):
        return softmax(x, dim, half_to_float)
    nothing = torch.full_like(x.sum(dim, keepdim=True), -math.inf)
    return softmax(torch.cat([x, nothing], dim), dim, half_to_float).narrow(dim, 0, x.size(dim)).contiguous()


def _replaced(
    owner: type, name: str, if_it_calls: str, replacement: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """`replacement` takes the original function first."""
    original = getattr(owner, name, None)
    if original is None or if_it_calls not in original.__code__.co_names:
        return contextlib.nullcontext()

    def replaced(*arguments: Any, **keywords: Any) -> Any:
        return replacement(original, *arguments, **keywords)

    return swapped(owner, name, staticmethod(replaced) if isinstance(vars(owner)[name], staticmethod) else replaced)


def _is_symbolic(size: Any) -> bool:
    return bool(sympy.sympify(size).free_symbols)


def _unguarded_sums() -> contextlib.AbstractContextManager[None]:
    """The code for a sum guards on whether it has over 4096 terms, so a large batch would recompile."""

    def needs_helper(original: Callable[..., bool], kernel: Any, reduction: str, *rest: Any) -> bool:
        if reduction == "sum" and any(map(_is_symbolic, kernel.call_ranges[kernel.reduction_depth :])):
            return False
        return original(kernel, reduction, *rest)

    return _replaced(require("torch._inductor.codegen.cpp:CppKernel"), "need_use_acc_helper", "check_leq", needs_helper)


def _real_extreme(kind: str) -> contextlib.AbstractContextManager[None]:
    """The C++ for `min(1, steps / 100)` rounds both sides to integers."""

    def printed(original: Callable[..., str], printer: Any, extreme: Any) -> str:
        if extreme.is_integer:
            return original(printer, extreme)
        operands = ", ".join(f"static_cast<double>({printer._print(each)})" for each in extreme.args)
        return f"std::{kind.lower()}<double>({{{operands}}})"

    if torch.__version__ >= "2.13":
        return contextlib.nullcontext()
    return _replaced(require("torch.utils._sympy.printers:CppPrinter"), f"_print_{kind}", "INDEX_TYPE", printed)


def _unguarded_reshapes() -> contextlib.AbstractContextManager[None]:
    """A reshape pairs dimensions by their first values. A 0 or 1 there fixes the size midway, and lowering can fail."""

    def indexer(original: Callable[..., Any], old: Sequence[Any], new: Sequence[Any], dense_dim: Any = None) -> Any:
        sizes = require("torch._inductor.virtualized:V").graph.sizevars
        if dense_dim is None and any(_is_symbolic(n) and sizes.size_hint(n, fallback=2) < 2 for n in (*old, *new)):
            return functools.partial(index_before_reshape, old, new)
        return original(old, new, dense_dim)

    return _replaced(require("torch._inductor.ir:View"), "_dynamic_reshape_indexer", "size_hint", indexer)
