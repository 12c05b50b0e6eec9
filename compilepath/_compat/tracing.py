"""What traced code can ask of Dynamo. The public functions here are called from inside a trace."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compilepath._compat import shapes
from compilepath._compat.probe import require
from compilepath.errors import InvalidBatchError

comptime = require("torch._dynamo.comptime:comptime")
graph_break = require("torch._dynamo:graph_break")

_current_translator = require("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")
_VariableBuilder = require("torch._dynamo.variables.builder:VariableBuilder")
_constant = require("torch._dynamo.variables:ConstantVariable.create")
_AttrSource = require("torch._dynamo.source:AttrSource")
_GetItemSource = require("torch._dynamo.source:GetItemSource")
_install_guard = require("torch._dynamo.guards:install_guard")
_set_strategy = require("torch._dynamo.eval_frame:set_code_exec_strategy")
_Strategy = require("torch._dynamo.types:FrameExecStrategy")
_SKIP = require("torch._dynamo.types:FrameAction.SKIP")
_EQUALS_MATCH = require("torch._dynamo.guards:GuardBuilder.EQUALS_MATCH")
translator_of = require(
    "torch._dynamo.comptime:ComptimeContext._i_will_not_complain_if_bc_breaks_InstructionTranslator"
)


def untraced(function: Callable[..., Any]) -> Any:
    """For what `read_outside` runs: Dynamo would otherwise try to compile it, as a frame of the compiled call."""
    _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))
    return function


class BatchRefusedWhileTracing(InvalidBatchError, AssertionError):
    """Dynamo reports other exceptions as its own bugs, but lets an `AssertionError` through."""


def active_backend() -> tuple[object, dict[str, Any]]:
    """The backend that this trace is for, and the keywords that `torch.compile` will pass it."""
    backend = _current_translator().output.compiler_fn
    splitter = getattr(_innermost(backend), "__self__", None)
    is_split = hasattr(splitter, "backend_compile_fn")  # inside `DistributedDataParallel`
    backend = _innermost(splitter.backend_compile_fn if is_split else backend)  # type: ignore[union-attr]
    function = getattr(backend, "compiler_fn", backend)
    if is_split and hasattr(function, "compilepath_kernels"):
        # It would compile the graph in pieces, on fake inputs, and handles must be real.
        splitter.bucket_bytes_cap = splitter.first_bucket_cap = sys.maxsize  # type: ignore[union-attr]
    return function, getattr(backend, "kwargs", {})


def is_our_trace() -> bool:
    """For code that other backends and tracers call too."""
    try:
        return hasattr(active_backend()[0], "compilepath_kernels")
    except AttributeError:  # Dynamo is not at work in this thread
        return False


def _innermost(backend: Any) -> Any:
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return backend


@torch.compiler.assume_constant_result
def fresh_number() -> int:
    """A number that no earlier call in this graph got."""
    output = _current_translator().output
    output.compilepath_numbers = getattr(output, "compilepath_numbers", 0) + 1
    return output.compilepath_numbers


def read_outside(owner: object, path: tuple[str | tuple[str], ...]) -> Any:
    """Follows `path` from `owner` in plain Python, before every run of the graph, instead of tracing it.

    A string is an attribute and a 1-tuple a key. A tensor becomes a graph input, and anything else a guarded
    constant. The result is None if the traced code made or changed `owner`.
    """
    result = None
    comptime(_read_outside)
    return result


def _read_outside(context: Any) -> None:
    translator = translator_of(context)
    owner = translator.symbolic_locals["owner"].realize()
    if not _comes_from_outside(translator, owner):
        return
    source, value = owner.source, owner.value
    for step in translator.symbolic_locals["path"].as_python_constant():
        if isinstance(step, str):
            source, value = _AttrSource(source, step), getattr(value, step)
        else:
            source, value = _GetItemSource(source, step[0]), value[step[0]]
    if isinstance(value, Tensor):
        translator.symbolic_locals["result"] = _VariableBuilder(translator, source)(value)
    else:
        _install_guard(source.make_guard(_EQUALS_MATCH))
        translator.symbolic_locals["result"] = _constant(value)


def _comes_from_outside(translator: Any, variable: Any) -> bool:
    if variable.source is None or not hasattr(variable, "value"):
        return False
    if isinstance(variable.value, torch.nn.Module):
        return True
    return not translator.output.side_effects.is_modified(variable)


def while_tracing(function: Callable[..., None], *arguments: object) -> None:
    """Calls `function` once, now, on the real arguments. Skipped if the traced code computed any of them."""
    comptime(_while_tracing)


def _while_tracing(context: Any) -> None:
    translator = translator_of(context)
    real = []
    for lazy in translator.symbolic_locals["arguments"].items:
        variable = lazy.realize()
        if variable.is_python_constant():
            real.append(variable.as_python_constant())
        elif variable.is_proxy() and "grapharg" in variable.as_proxy().node.meta:
            real.append(variable.as_proxy().node.meta["grapharg"].example)
        elif not variable.is_proxy() and _comes_from_outside(translator, variable):
            real.append(variable.value)
        else:
            return
    try:
        translator.symbolic_locals["function"].realize().get_function()(*real)
    except InvalidBatchError as error:
        raise BatchRefusedWhileTracing(*error.args) from None


def keep_dynamic(dims: list[tuple[Tensor, int]]) -> None:
    """For `while_tracing` functions: these sizes get symbols that also cover 0 and 1, for the rest of this trace."""
    output = _current_translator().output
    output.add_cleanup_hook(shapes.keep_zero_and_one_symbolic())
    marked = shapes.mark_dynamic(dims)
    output.add_cleanup_hook(lambda: shapes.unmark(marked))
