"""torch 2.11's CPU code for a sum guards on whether it has over 4096 terms, so a large batch would recompile."""

import functools
from collections.abc import Callable
from typing import Any

import sympy

from compilepath._compat.probe import require


def with_unguarded_sums(lower: Callable[..., Any]) -> Callable[..., Any]:
    """While `lower` runs, a sum of symbolic length is written one way for all lengths, as later releases write it."""

    @functools.wraps(lower)
    def lower_unguarded(*arguments: Any, **keywords: Any) -> Any:
        kernel = require("torch._inductor.codegen.cpp:CppKernel")
        original = getattr(kernel, "need_use_acc_helper", None)
        if original is None or "check_leq" not in original.__code__.co_names:
            return lower(*arguments, **keywords)

        def needs_helper(self: Any, reduction: str, *rest: Any) -> bool:
            sizes = self.call_ranges[self.reduction_depth :]  # none for a single term, on which the original fails
            if reduction == "sum" and (not sizes or any(sympy.sympify(size).free_symbols for size in sizes)):
                return False
            return original(self, reduction, *rest)

        kernel.need_use_acc_helper = needs_helper
        try:
            return lower(*arguments, **keywords)
        finally:
            kernel.need_use_acc_helper = original

    return lower_unguarded
