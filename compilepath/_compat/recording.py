"""Sees the ATen operators behind one node of Dynamo's graph, and what else a rewrite must know about that graph."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from compilepath._compat.probe import require

if TYPE_CHECKING:
    _DispatchMode = contextlib.nullcontext
else:
    _DispatchMode = require("torch.utils._python_dispatch:TorchDispatchMode")

_python_dispatcher = require("torch._dispatch.python:enable_python_dispatcher")
on_real_tensors = require("torch._subclasses.fake_tensor:unset_fake_temporarily")
_install_guard = require("torch._dynamo.guards:install_guard")
_SET_GRAD = require("torch:_C._set_grad_enabled")
_ENTER_AUTOCAST = require("torch.amp.autocast_mode:_enter_autocast")
_EXIT_AUTOCAST = require("torch.amp.autocast_mode:_exit_autocast")

Listener = Callable[[Any, dict[str, Any], Any], None]  # takes an operator, its arguments by name, and its result


class Modes(NamedTuple):
    grad: bool  # False only where the graph itself switches it off
    autocast: torch.dtype | None


def modes_by_node(graph: fx.Graph, device_type: str) -> dict[fx.Node, Modes]:
    ambient = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
    grad, casts, found = True, [ambient], {}
    for node in graph.nodes:
        if node.target is _SET_GRAD:
            grad = bool(node.args[0])
        elif node.target is _ENTER_AUTOCAST:
            device, dtype, enabled, _ = node.args
            own = (dtype or casts[-1] or torch.get_autocast_dtype(device_type)) if enabled else None
            casts.append(own if device == device_type else casts[-1])
        elif node.target is _EXIT_AUTOCAST and len(casts) > 1:
            casts.pop()
        found[node] = Modes(grad, casts[-1])
    return found


@contextlib.contextmanager
def on_fakes(like: Any, modes: Modes) -> Iterator[None]:
    """For computing with the examples of Dynamo's graph, of which `like` is one."""
    device_type = like.device.type
    casting = torch.autocast(device_type, modes.autocast, enabled=modes.autocast is not None, cache_enabled=False)
    with like.fake_mode, _python_dispatcher(), torch.set_grad_enabled(modes.grad), casting:
        yield


class _Recorder(_DispatchMode):
    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        declared = op._schema.arguments
        defaults = {each.name: each.default_value for each in declared}
        self._listener(op, defaults | dict(zip(defaults, args)) | (kwargs or {}), result)
        return result


@contextlib.contextmanager
def recording(listener: Listener) -> Iterator[None]:
    """Fused attention is heard as its products and its softmax, in the type of its inputs."""
    allowed = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH), _Recorder(listener):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(allowed)


def by_position(op: Any, given: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Splits named arguments as a call of the operator needs them."""
    declared = op._schema.arguments
    keywords = {each.name: given[each.name] for each in declared if each.kwarg_only and given[each.name] is not None}
    return [given[each.name] for each in declared if not each.kwarg_only], keywords


def mutates(op: Any) -> bool:
    return op._schema.is_mutable


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def times_written(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def formula_of(size: Any) -> Any:
    """A symbolic size in sympy."""
    return size.node.expr


def is_erased(node: fx.Node) -> bool:
    return node._erased


def move_symbols(original: fx.Node, new: fx.Node) -> None:
    """`new` gives the size that depends on data, or a tensor with that many rows."""
    for symbol, path in (original.meta.get("unbacked_bindings") or {}).items():
        new.meta["unbacked_bindings"] = {symbol: path if isinstance(new.meta["example_value"], Tensor) else ()}


def real_input(placeholder: fx.Node) -> Tensor | None:
    """The tensor that this compilation was called with."""
    argument = placeholder.meta.get("grapharg")
    return None if argument is None or argument.source is None else argument.example


def is_buffer(placeholder: fx.Node) -> bool:
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def guard_input(placeholder: fx.Node, holds: Callable[[Tensor], bool], description: str) -> None:
    """In a backend: the graph is compiled again for an input of which this no longer holds."""

    def add(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(holds, [f"{guard.name} {description}"], guard.user_stack)

    _install_guard(placeholder.meta["grapharg"].source.make_guard(add))
