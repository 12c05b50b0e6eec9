"""Compiled autograd, used to capture a backward pass as a graph without running it."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx

from compilepath._compat.probe import require

if TYPE_CHECKING:
    _Instance = Any
else:
    _Instance = require("torch._dynamo.compiled_autograd:AutogradCompilerInstance")

_enable = require("torch._dynamo.compiled_autograd:_enable")
_set_compiler = require("torch:_C._dynamo.compiled_autograd.set_autograd_compiler")
_call_hook = require("torch._dynamo.external_utils:call_hook")
_current_translator = require("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")
_MADE_WHILE_TRACING = tuple(
    require(f"torch._dynamo.variables.base:{kind}MutationNew") for kind in ("Value", "Attribute")
)
require("torch._dynamo.compiled_autograd:AutogradCompilerInstance.validate_outputs")
_HOOKS_OF_FORWARD = "_compiled_autograd_backward_state"


class Captured(NamedTuple):
    """`graph(inputs, sizes, scalars, hooks, packed)` gives the gradients. Equal passes share one graph."""

    graph: fx.GraphModule
    inputs: list[Tensor]
    sizes: list[int]
    scalars: list[Any]
    hooks: Sequence[Any]
    packed: Sequence[Any]


class _Capturer(_Instance):
    def validate_outputs(self, _: Any, outputs: Sequence[Any], *rest: Any) -> Sequence[Any]:
        """AOTAutograd has done this. Doing it again makes every parameter's sizes inputs, at 10 µs a step each."""
        return outputs


def _take(graph: fx.GraphModule) -> Callable[..., Any]:
    def leave(inputs: list[Tensor], sizes: list[Tensor | int], *rest: Any) -> list[None]:
        if not _is_capturing.get():  # its gradients would be lost
            raise RuntimeError(
                "backward() cannot run while another thread is in a compilepath pipeline, or in the step of a model "
                "with gradient hooks: compiled autograd serves the whole process. Use compile_step in this thread too."
            )
        _taken.append(Captured(graph, inputs, [n.size(1) if isinstance(n, Tensor) else n for n in sizes], *rest))
        return [None] * count

    count = len(graph.graph.output_node().args[0])  # type: ignore[arg-type]
    return leave


_taken: list[Captured] = []
_is_capturing = ContextVar("is_capturing", default=False)


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """The forward pass belongs inside too: only then does Dynamo accept hooks on modules and activations."""
    with _enable(_take, dynamic=True):
        _set_compiler(functools.partial(_Capturer, _take), True)
        yield


def capture(loss: Tensor, seed: Tensor, leaves: Sequence[Tensor]) -> Captured:
    """Inside `capturing`. Nothing runs, and the loss can still be differentiated afterwards."""
    state = getattr(loss.grad_fn, _HOOKS_OF_FORWARD, None)
    token = _is_capturing.set(True)
    try:
        with torch.autograd.set_detect_anomaly(False):  # there are no values to check
            torch.autograd.grad(loss, leaves, seed, retain_graph=True, allow_unused=True)
    finally:
        _is_capturing.reset(token)
    if state is not None and getattr(loss.grad_fn, _HOOKS_OF_FORWARD) is None:
        setattr(loss.grad_fn, _HOOKS_OF_FORWARD, state)  # tracing takes it away
    return _taken.pop()


def backward_uncompiled(loss: Tensor, seed: Tensor) -> None:
    """For a forward pass that ran inside `capturing`, which the ordinary engine may be unable to follow."""
    with _enable(lambda graph: graph, dynamic=True):
        loss.backward(seed)


def has_hooks(graph: fx.GraphModule) -> bool:
    return any(node.target is _call_hook or _is_activation_hook(node) for node in graph.graph.nodes)


def without_hooks(graph: fx.GraphModule, stand_in: Callable[..., Any]) -> tuple[fx.GraphModule, list[Any]]:
    """A copy with no hooks on its leaves. Hooks on modules and activations become `stand_in(extra, site, *grads)`.

    The copy takes `extra` as its last argument. Also returns, by site, `run(hooks, *grads)` for the real hook.
    """
    graph, sites = fx.GraphModule(graph, copy.deepcopy(graph.graph)), []  # type: ignore[var-annotated]
    with graph.graph.inserting_after(list(graph.graph.find_nodes(op="placeholder"))[-1]):
        extra = graph.graph.placeholder("extra")
    node: Any
    for node in list(graph.graph.nodes):
        if node.target is _call_hook and node.kwargs["hook_type"] == "tensor_pre_hook":
            hook = node.args[0]
            node.replace_all_uses_with(node.args[1])
            graph.graph.erase_node(node)
            if not hook.users:
                graph.graph.erase_node(hook)
        elif _is_activation_hook(node):
            sites.append(functools.partial(_run_activation_hook, node.target, node.kwargs["bw_state"].args[1]))
            node.target, node.args, node.kwargs = stand_in, (extra, len(sites) - 1, *node.args), {}
    graph.recompile()
    return graph, sites


def _is_activation_hook(node: fx.Node) -> bool:
    return node.op == "call_function" and "bw_state" in node.kwargs


def _run_activation_hook(invoke: Callable[..., Any], state: int, hooks: Sequence[Any], *grads: Any) -> Any:
    return invoke(*grads, bw_state=hooks[state])


def trace_changed_python_state() -> bool:
    """In a backend: whether the traced code changed an object that existed before, such as a list or a counter."""
    changed = _current_translator().output.side_effects._get_modified_vars()
    return any(not isinstance(variable.mutation_type, _MADE_WHILE_TRACING) for variable in changed)
