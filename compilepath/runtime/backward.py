"""Compiles a backward pass that compiled autograd captured, with the user's hooks and every optimizer."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from compilepath._compat import compiled_autograd, compiler, shapes
from compilepath._compat.compiled_autograd import Captured
from compilepath.compiler.capture import CompiledFunction
from compilepath.compiler.gradients import gradients_of_backward, mark_gradients
from compilepath.compiler.hook_ops import run_activation_hook
from compilepath.compiler.routes import Cause, Hooks, Refusal, attempt, raising_when_run, refuse, require_tracing
from compilepath.embedding import error_flags
from compilepath.errors import OptimizerStateError
from compilepath.guard import Guard
from compilepath.kernels.library import new_handle
from compilepath.optim.hooks import own_copy
from compilepath.runtime.program import Program
from compilepath.runtime.training import Training

# A traced hook that reads a changing number costs a second compilation. One that costs a third would go on.
_MAX_TRACES_OF_HOOKS = 2


@functools.cache
def _always_valid(device: torch.device) -> Tensor:
    """For a forward pass without checks. It masks writes, so it must be where they are."""
    with torch.inference_mode(False):
        return torch.ones((), dtype=torch.bool, device=device)


class ForwardPass(NamedTuple):
    """One that has run, and waits for its backward pass."""

    inputs: Sequence[Any]
    trainable: Mapping[int, bool]  # see `trainable_inputs`
    loss: Tensor
    seed: Tensor
    reports: list[error_flags.Report]

    def backward_uncompiled(self) -> None:
        for report in self.reports:
            error_flags.submit(report)
        compiled_autograd.backward_uncompiled(self.loss, self.seed)


class Backward:
    """Hooks are traced if they only compute a gradient. If any does more, the graph calls them all as they are."""

    def __init__(self, graph: fx.GraphModule, training: Training) -> None:
        self.handle = new_handle(self)
        self._graph, self._training = graph, training
        self._has_hooks = compiled_autograd.has_hooks(graph)
        self._start_over(Hooks.TRACED)

    def _start_over(self, hooks: Hooks) -> None:
        self._hooks, self._traces, graph = hooks, 0, self._graph
        if hooks is Hooks.CALLED:
            graph, self._sites = compiled_autograd.without_hooks(graph, _call_activation_hook)
        function, calls = graph.forward, hooks is Hooks.CALLED

        def backward(valid: Tensor, handle: Tensor, inputs: list[Tensor], carriers: list[Any], *rest: Any) -> None:
            require_tracing()
            chain = [handle]
            arguments = (inputs, [each.size(0) if isinstance(each, Tensor) else each for each in carriers], *rest)
            grads = function(*arguments, chain) if calls else function(*arguments)
            mark_gradients(valid, chain[0], *grads)

        def backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            return raising_when_run(lambda: self._compile(graph, inputs))

        self._function = CompiledFunction(backward, backend, fullgraph=True, marks=False)

    def run(self, captured: Captured, forward: ForwardPass) -> Refusal | None:
        self._captured, self._forward = captured, forward
        flags = [~each.cells.any() for each in forward.reports]
        valid = functools.reduce(torch.logical_and, flags) if flags else _always_valid(forward.loss.device)
        try:
            return self._train(valid, captured)
        except OptimizerStateError:
            self._start_over(self._hooks)
            raise
        finally:
            del self._captured, self._forward

    def _train(self, valid: Tensor, captured: Captured) -> Refusal | None:
        sizes = list(map(_carrier, captured.sizes))
        arguments = (valid, self.handle, captured.inputs, sizes, captured.scalars, captured.hooks, captured.packed)
        with torch.no_grad(), compiler.autocast_off():
            refusal = attempt(lambda: self._function(*arguments), "the backward pass")
        if refusal is None or refusal.cause is Cause.NEEDS_EAGER:
            return refusal
        for_hook = refusal.cause is Cause.HOOK or (refusal.cause is Cause.GRAPH_BREAK and self._has_hooks)
        if refusal.cause is Cause.OUTDATED or (for_hook and self._hooks is Hooks.TRACED):
            self._start_over(Hooks.CALLED if for_hook else self._hooks)
            return self._train(valid, captured)
        if refusal.cause is Cause.COMPILER_FAILED and not all(each.numel() for each in captured.inputs):
            # An empty activation has strides of its own, so torch traces again, and may then divide by its size.
            return replace(refusal, reason="torch cannot compile the backward pass of a batch with an empty feature")
        return replace(refusal, guard=Guard())  # which holds for good

    def _compile(self, traced: fx.GraphModule, arguments: Sequence[Any]) -> Callable[..., Any]:
        gradients = gradients_of_backward(traced, arguments, self._forward.inputs, self._forward.trainable)
        self._traces += 1
        if self._has_hooks and self._hooks is Hooks.TRACED:
            writes = any(map(compiler.writes_in_place, gradients.graph.graph.nodes))
            if writes or compiled_autograd.trace_changed_python_state() or self._traces > _MAX_TRACES_OF_HOOKS:
                refuse(Refusal(Cause.HOOK, "a hook does more than compute a gradient"))
        program = Program(gradients, None, self._forward.inputs, self._training, self._hooks)
        return lambda *arguments: program.run(self._forward.inputs, arguments, self._forward.reports)

    def run_activation_hook(self, site: int, grads: list[Tensor | None], sizes: list[int]) -> list[Tensor]:
        """For the operator of that name."""
        run, copies = self._sites[site], iter([each if each is None else own_copy(each) for each in grads])
        hooks = self._captured.hooks
        if sizes:  # a module's
            results = run(hooks, None, *(tuple(next(copies) for _ in range(size)) for size in sizes))
        else:
            grad = next(copies)
            result = run(hooks, grad)
            results = [grad if result is None else result]
        return [
            own_copy(torch.zeros_like(given) if result is None else result.to(given.dtype).expand_as(given))
            for given, result in zip(grads, results)
            if given is not None
        ]


def _carrier(size: int) -> Tensor | int:
    """A tensor of this length, whose symbol then covers zero too."""
    if size < 0:
        return size
    carrier = torch.empty((size, 0), dtype=torch.uint8, device="cpu")
    shapes.mark_dynamic([(carrier, 0)])
    return carrier


def _call_activation_hook(chain: list[Tensor], site: int, grad: Tensor | None, *tuples: Sequence[Any]) -> Any:
    """Inside a trace. A tensor's hook has a gradient, and a module's has tuples of them."""
    grads = [each for part in tuples for each in part] if tuples else [grad]
    chain[0], *results = run_activation_hook(chain[0], site, grads, [len(part) for part in tuples])
    if not tuples:
        return results[0]
    remaining = iter(results)
    return tuple(None if each is None else next(remaining) for each in tuples[0])
