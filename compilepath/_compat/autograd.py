"""The autograd engine's and the dispatcher's private corners."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any
from weakref import finalize

import torch
from torch import Tensor
from torch.autograd.graph import Node

from compilepath._compat.probe import require

current_backward_id: Callable[[], int] = require("torch:_C._current_graph_task_id")
current_node: Callable[[], Any] = require("torch:_C._current_autograd_node")
next_node_number: Callable[[], int] = require("torch:_C._autograd._get_sequence_nr")
tree_map_only = require("torch.utils._pytree:tree_map_only")
UNSCALE = require("torch:ops.aten._amp_foreach_non_finite_check_and_unscale_.default")  # `GradScaler` calls it
ZERO_EACH = require("torch:ops.aten._foreach_zero_.default")
NO_TORCH_FUNCTION = require("torch:_C._disabled_torch_function_impl")
add_to_each = require("torch:_foreach_add_")
version_of: Callable[[Tensor], int] = require("torch:Tensor._version.__get__")
# Operators skip their autograd kernels, which for ours are Python.
below_autograd = require("torch:_C._AutoDispatchBelowAutograd")
HOOK_ATTRIBUTES = ("_backward_hooks", "_post_accumulate_grad_hooks")

_queue_callback = require("torch.autograd:Variable._execution_engine.queue_callback")
_compiled_autograd = require("torch._dynamo:compiled_autograd")
_compiled_autograd_off = require("torch._dynamo.compiled_autograd:_disable")
_is_profiling = require("torch:_C._autograd._profiler_enabled")
_dispatch_modes = require("torch:_C._len_torch_dispatch_stack")
_direct = ContextVar("calling_directly", default=False)
_ForceDispatchKeys = require("torch:_C._ForceDispatchKeyGuard")
_will_execute = require("torch:_C._will_engine_execute_node")
require("torch.autograd.graph:Node._sequence_nr")
for _name in (*HOOK_ATTRIBUTES, "_base"):
    require(f"torch:Tensor.{_name}")


def is_compiled_backward() -> bool:
    return _compiled_autograd.in_compiled_autograd_region


def edge_key(tensor: Tensor) -> Hashable:
    """Where its gradient goes: a leaf's id, or a node and the number of its result."""
    return id(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def leaf_of(node: Any) -> Tensor | None:
    """If the node accumulates a gradient."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def compiled_edge(output: Tensor, first: int) -> tuple[Any, int] | None:
    """For the result of a compiled graph, or a view of one. Its node must not be older than `first`."""
    for each in (output, output._base):
        node: Any = getattr(each, "grad_fn", None)
        if type(node).__name__ == "CompiledFunctionBackward" and node._sequence_nr() >= first:
            return node, each.output_nr  # type: ignore[union-attr]
    return None


def after_backward(callback: Callable[[], None]) -> None:
    """Calls this when the running backward pass ends."""
    if not is_compiled_backward():
        _queue_callback(callback)
        return

    # Compiled autograd never calls what was queued, but it lets go of it on its way out.
    def held() -> None: ...

    finalize(held, _run_uncompiled, callback)
    _queue_callback(held)


@torch.compiler.disable
def _run_uncompiled(callback: Callable[[], None]) -> None:
    with _compiled_autograd_off():
        callback()


def will_accumulate(node: Node) -> bool:
    """Whether the running backward pass reaches this leaf's accumulator."""
    try:
        return _will_execute(node)
    except RuntimeError:  # torch.autograd.grad refuses the question, and accumulates nothing
        return False


def gradient_hooks(tensor: Tensor) -> list[list[Callable[[Tensor], Any]]]:
    """Those that take the gradient, and those that take the tensor once `.grad` is set."""
    return [list((getattr(tensor, name) or {}).values()) for name in HOOK_ATTRIBUTES]


def skip_dispatcher(op: Any, run: Callable[..., Any]) -> None:
    """Inside `calling_directly`, the operator is a plain call of its kernel, which takes every argument by position."""
    dispatch = op._op

    def call(*args: Any, **kwargs: Any) -> Any:
        return run(*args) if _direct.get() and not kwargs else dispatch(*args, **kwargs)

    op._op = call


class calling_directly:
    """For running a finished graph. The way into the dispatcher and back to Python takes longer than a small kernel."""

    def __init__(self, enabled: bool = True) -> None:
        self._enabled = enabled and not _is_profiling() and not _dispatch_modes()

    def __enter__(self) -> None:
        self._token = _direct.set(self._enabled)

    def __exit__(self, *error: object) -> None:
        _direct.reset(self._token)


def is_random(target: object) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


@contextlib.contextmanager
def recording_gradients(enabled: bool) -> Iterator[None]:
    """Autograd inside an operator's kernel, where the dispatcher has switched it off."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    included = torch._C._dispatch_tls_local_include_set()
    with _ForceDispatchKeys(included, excluded), torch.set_grad_enabled(enabled), calling_directly(False):
        yield
