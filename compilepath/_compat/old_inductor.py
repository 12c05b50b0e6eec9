"""Keeps torch 2.11's Inductor from fitting code to the first batch's sizes. Later releases need none of this."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy

from compilepath._compat.probe import require


def for_every_size(lower: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(lower)
    def lower_for_every_size(*arguments: Any, **keywords: Any) -> Any:
        with _unguarded_sums(), _unguarded_reshapes():
            return lower(*arguments, **keywords)

    return lower_for_every_size


@contextlib.contextmanager
def _replaced(owner: type, name: str, if_it_calls: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """`replacement` takes the original function first."""
    original = getattr(owner, name, None)
    if original is None or if_it_calls not in original.__code__.co_names:
        yield
        return
    stored = vars(owner)[name]

    def replaced(*arguments: Any, **keywords: Any) -> Any:
        return replacement(original, *arguments, **keywords)

    setattr(owner, name, staticmethod(replaced) if isinstance(stored, staticmethod) else replaced)
    try:
        yield
    finally:
        setattr(owner, name, stored)


def _is_symbolic(size: Any) -> bool:
    return bool(sympy.sympify(size).free_symbols)


def _unguarded_sums() -> contextlib.AbstractContextManager[None]:
    """The code for a sum guards on whether it has over 4096 terms, so a large batch would recompile."""

    def needs_helper(original: Callable[..., bool], kernel: Any, reduction: str, *rest: Any) -> bool:
        if reduction == "sum" and any(map(_is_symbolic, kernel.call_ranges[kernel.reduction_depth :])):
            return False
        return original(kernel, reduction, *rest)

    return _replaced(require("torch._inductor.codegen.cpp:CppKernel"), "need_use_acc_helper", "check_leq", needs_helper)


def _unguarded_reshapes() -> contextlib.AbstractContextManager[None]:
    """A reshape pairs dimensions by their first values. A 0 or 1 there fixes the size midway, and lowering can fail."""

    def indexer(original: Callable[..., Any], old: Sequence[Any], new: Sequence[Any], dense_dim: Any = None) -> Any:
        sizes = require("torch._inductor.virtualized:V").graph.sizevars
        if dense_dim is None and any(_is_symbolic(n) and sizes.size_hint(n, fallback=2) < 2 for n in (*old, *new)):
            return functools.partial(_index_before_reshape, old, new)
        return original(old, new, dense_dim)

    return _replaced(require("torch._inductor.ir:View"), "_dynamic_reshape_indexer", "size_hint", indexer)


def _index_before_reshape(old: Sequence[Any], new: Sequence[Any], index: Sequence[Any]) -> tuple[Any, ...]:
    modular = require("torch.utils._sympy.functions:ModularIndexing")
    flat = sympy.Add(*(each * math.prod(new[dim + 1 :]) for dim, each in enumerate(index)))
    return tuple(modular(flat, sympy.sympify(math.prod(old[dim + 1 :])), size) for dim, size in enumerate(old))
