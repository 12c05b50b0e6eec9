"""Runs a Triton kernel where its tensors are: on their GPU, or in the interpreter."""

import functools
import hashlib
import linecache
import threading
from collections.abc import Sequence
from typing import Any

import numpy
import torch
import triton.language as tl
from triton.runtime.jit import JITFunction

from compilepath._compat.patches import swapped
from compilepath._compat.probe import require
from compilepath.errors import KernelBuildError

_Interpreted = require("triton.runtime.interpreter:InterpretedFunction")
_interpreted = functools.cache(_Interpreted)
_interpreting = threading.Lock()  # the interpreter patches Triton's language for as long as it runs

OPTIONS = {
    "enable_fp_fusion": False,  # which products are fused could differ between tiles, and the results with it
    "maxnreg": 96,  # given no limit, ptxas picks one of its own and may spill to meet it
}


def module_from_source(source: str) -> dict[str, Any]:
    """The names that generated Triton code defines."""
    name = f"compilepath_generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)  # Triton reads the source
    names = {"__name__": name}
    exec(compile(source, name, "exec"), names)
    return names


def run_kernel(
    kernel: Any,
    grid: tuple[int, ...],
    arguments: Sequence[Any],
    constants: dict[str, Any],
    warps: int,
    options: dict[str, Any] = OPTIONS,
) -> None:
    device = arguments[0].device
    if device.type == "cpu":
        with _interpreting, numpy.errstate(all="ignore"):  # masked lanes divide by zero
            _interpret(kernel, grid, arguments, constants)
    elif isinstance(kernel, JITFunction):
        with torch.cuda.device(device):
            kernel[grid](*arguments, **constants, num_warps=warps, **options)
    else:
        raise KernelBuildError("Triton's interpreter cannot reach tables on a GPU. Unset TRITON_INTERPRET.")


def _interpret(kernel: Any, grid: tuple[int, ...], arguments: Sequence[Any], constants: dict[str, Any]) -> None:
    """Works whether the kernel and all that it calls were declared for the compiler or, by TRITON_INTERPRET, not."""
    # The interpreter replaces the builtins of those language modules that the kernel's globals name. Triton's own
    # library functions need `core`'s replaced too. That done, a call need not replace them all again, as Triton's does.
    kernel.fn.__globals__["_core"] = tl.core
    with (
        swapped(JITFunction, "__call__", _call_in_interpreter),
        swapped(_Interpreted, "__call__", _call_in_interpreter),
    ):
        _interpreted(kernel.fn)[grid](*arguments, **constants)


def _call_in_interpreter(function: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(function.fn).rewrite()(*args, **kwargs)
