"""Runs a Triton kernel where its tensors are: on their GPU, or in the interpreter."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch
import triton.language as tl
from triton.runtime.jit import JITFunction

from compilepath._compat.probe import require

_Interpreted = require("triton.runtime.interpreter:InterpretedFunction")


def run_kernel(kernel: Any, grid: tuple[int, ...], arguments: Sequence[Any], constants: dict[str, Any]) -> None:
    device = arguments[0].device
    if device.type != "cpu":
        with torch.cuda.device(device):
            kernel[grid](*arguments, **constants)
        return
    with numpy.errstate(all="ignore"):  # masked lanes divide by zero
        if isinstance(kernel, JITFunction):
            _interpret(kernel, grid, arguments, constants)
        else:
            kernel[grid](*arguments, **constants)


def _interpret(kernel: Any, grid: tuple[int, ...], arguments: Sequence[Any], constants: dict[str, Any]) -> None:
    """Without TRITON_INTERPRET=1 at import, the kernel and all that it calls were declared for the compiler."""
    # The interpreter replaces the builtins of those language modules that the kernel's globals name. Triton's own
    # library functions need `core`'s replaced too.
    kernel.fn.__globals__["_core"] = tl.core
    compiled_call = JITFunction.__call__
    JITFunction.__call__ = lambda self, *args, **kwargs: _Interpreted(self.fn).rewrite()(*args, **kwargs)
    try:
        _Interpreted(kernel.fn)[grid](*arguments, **constants)
    finally:
        JITFunction.__call__ = compiled_call
