"""Compiles a backward pass that compiled autograd captured, with the user's hooks and every optimizer."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from compilepath._compat import compiled_autograd, compiler, shapes
from compilepath._compat.compiled_autograd import Captured
from compilepath.compiler.capture import CompiledFunction
from compilepath.compiler.gradients import Gradients, origin
from compilepath.compiler.hook_ops import run_activation_hook
from compilepath.compiler.nodes import calls_to
from compilepath.compiler.settings import Settings
from compilepath.embedding.error_flags import Report
from compilepath.embedding.ops.fbgemm import fbgemm_backward
from compilepath.embedding.ops.lookup import hand_over
from compilepath.errors import OptimizerStateError
from compilepath.guard import Guard
from compilepath.kernels.library import new_handle, owner_if_handle, owner_of
from compilepath.optim.hooks import own_copy
from compilepath.runtime.program import Declined, Outdated, Program, raising_when_run, require_tracing
from compilepath.runtime.updater import Hooks, Training

# A traced hook that reads a changing number costs a second compilation. One that costs a third would go on.
_MAX_TRACES_OF_HOOKS = 2


@functools.cache
def _always_valid(device: torch.device) -> Tensor:
    """For a forward pass without checks. It masks writes, so it must be where they are."""
    with torch.inference_mode(False):
        return torch.ones((), dtype=torch.bool, device=device)


@torch.compiler.allow_in_graph
def _results_marker(valid: Tensor, handle: Tensor, *grads: Tensor | None) -> Tensor:
    return valid.clone()


class Backward:
    """Hooks are traced if they only compute a gradient. If any does more, the graph calls them all as they are."""

    def __init__(self, graph: fx.GraphModule, sources: list[int], settings: Settings, training: Training) -> None:
        self.handle = new_handle(self)
        self._graph, self._sources, self._settings, self._training = graph, sources, settings, training
        self._has_hooks = compiled_autograd.has_hooks(graph)
        self._running: tuple[Captured, Sequence[Any], list[Report]]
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
            _results_marker(valid, chain[0], *grads)

        def backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            return raising_when_run(lambda: self._compile(graph, inputs))

        self._entry = CompiledFunction(backward, backend, fullgraph=True, marks=False)

    def run(self, captured: Captured, inputs: Sequence[Any], reports: list[Report], device: torch.device) -> None:
        """`inputs`, `reports` and `device` are the forward pass's. Raises `Declined`."""
        self._running = (captured, inputs, reports)
        flags = [~each.cells.any() for each in reports]
        valid = functools.reduce(torch.logical_and, flags) if flags else _always_valid(device)
        try:
            while not self._attempt(valid, captured):
                pass
        finally:
            del self._running

    def _attempt(self, valid: Tensor, captured: Captured) -> bool:
        try:
            with torch.no_grad(), compiler.autocast_off():
                self._entry(valid, self.handle, captured.inputs, list(map(_carrier, captured.sizes)), *captured[3:])
            return True
        except Outdated:
            self._start_over(self._hooks)
        except OptimizerStateError:
            self._start_over(self._hooks)
            raise
        except compiler.COMPILER_FAILURES:
            if all(each.numel() for each in captured.inputs):
                raise
            # An empty activation has strides of its own, so torch traces again, and may then divide by its size.
            raise Declined("torch cannot compile the backward pass of a batch with an empty feature", None) from None
        except (Declined, *compiler.NOT_ONE_GRAPH) as error:
            if not isinstance(error, Declined):
                reason = f"compiled autograd cannot trace the backward pass ({str(error).splitlines()[0]})"
                error = Declined(reason, Guard(), self._has_hooks)
            if self._hooks is Hooks.CALLED or not error.for_hook:
                raise error from None
            self._start_over(Hooks.CALLED)
        return False

    def _compile(self, traced: fx.GraphModule, arguments: Sequence[Any]) -> Callable[..., Any]:
        inputs = self._running[1]
        gradients = _gradients(traced, arguments, inputs, self._sources)
        self._traces += 1
        if self._has_hooks and self._hooks is Hooks.TRACED:
            writes = any(map(compiler.writes_in_place, gradients.graph.graph.nodes))
            if writes or compiled_autograd.trace_changed_python_state() or self._traces > _MAX_TRACES_OF_HOOKS:
                raise Declined("a hook does more than compute a gradient", None, for_hook=True)
        program = Program(gradients, inputs, self._settings, self._training, hooks=self._hooks)
        return lambda *arguments: program.run(self._running[1], arguments, self._running[2])

    def run_activation_hook(self, site: int, grads: list[Tensor | None], sizes: list[int]) -> list[Tensor]:
        """For the operator of that name."""
        run, copies = self._sites[site], iter([each if each is None else own_copy(each) for each in grads])
        hooks = self._running[0].hooks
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


def _gradients(
    traced: fx.GraphModule, arguments: Sequence[Any], inputs: Sequence[Any], sources: list[int]
) -> Gradients:
    (marker,) = calls_to(traced.graph, _results_marker)
    output: Any = traced.graph.output_node()
    count = len(output.args[0])
    output.args = ((*output.args[0], *marker.args),)
    traced.graph.erase_node(marker)
    fakes = compiler.fake_inputs(arguments)
    graph = compiler.trace_to_aten(lambda *each: compiler.replay(traced, each), fakes)
    graph.graph.set_codegen(fx.CodeGen())

    results: Any = graph.graph.output_node().args[0]
    valid, handle, *found = results[count:]
    grads = {at: grad for at, grad in zip(sources, found) if grad is not None and not owner_if_handle(inputs[at])}
    placeholders = list(graph.graph.find_nodes(op="placeholder"))
    positions = {id(value): position for position, value in enumerate(inputs)}
    lookups = [
        (positions[id(owner_of(arguments[placeholders.index(origin(node.all_input_nodes[0]))]).handle)], node)
        for node in calls_to(graph.graph, hand_over)
    ]
    of_tables: list[Any] = [node.args[1] for _, node in lookups] + [
        node.args[2] for node in calls_to(graph.graph, fbgemm_backward)
    ]
    return Gradients(graph, fakes, list(results[:count]), grads, lookups, valid, [handle, *grads.values(), *of_tables])
