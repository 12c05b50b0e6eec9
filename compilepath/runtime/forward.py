"""Compiles a graph whose backward pass, if any, the user runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from compilepath._compat import shapes, unbacked
from compilepath.compiler.dependencies import inputs_reached
from compilepath.compiler.nodes import refuse_nested_tensors
from compilepath.compiler.rewrites import Compiler, with_rewrites
from compilepath.compiler.rewrites.penalties import PenaltyRoute
from compilepath.compiler.settings import Settings
from compilepath.embedding.undo import on_bad_batch
from compilepath.errors import SlowPathWarning, describe_failure, warn_slow
from compilepath.kernels.library import owner_if_handle, owner_of
from compilepath.optim.fused_adam import note_compiled
from compilepath.runtime.pending_checks import awaiting_checks
from compilepath.runtime.unused_outputs import without_unused_gradients


@dataclass(frozen=True)
class ForwardBackend:
    """Equal backends share Dynamo's cache."""

    settings: Settings

    @property
    def compilepath_kernels(self) -> str:
        return self.settings.kernels

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        note_compiled(inputs)
        shapes.keep_constant_sizes(graph, inputs)
        reached = inputs_reached(graph.graph)
        undo = shapes.keep_zero_and_one_symbolic()  # under the backend alone, nothing else has
        try:
            compiled = with_rewrites(graph, inputs, self.settings, self._compile, PenaltyRoute.LAZY)
        finally:
            undo()
        return without_unused_gradients(compiled, reached)

    def _compile(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        compiled, error = compile_or_interpret(self.settings.compile, graph, inputs)
        if error:
            warn_slow(f"a graph runs one operator at a time, because {describe_failure(error)}.", always=True)
        if any(isinstance(value, torch.Tensor) and value.is_cuda for value in inputs):
            compiled = awaiting_checks()(compiled)  # the host waits for the checks once the whole graph is queued
        compiled = on_bad_batch()(compiled)
        handles = [index for index, value in enumerate(inputs) if owner_if_handle(value)]
        if not handles:
            return compiled

        def run(*arguments: Any) -> Any:
            if not torch.is_grad_enabled() and not enables_grad:
                return compiled(*arguments)
            linked = list(arguments)
            with torch.enable_grad():
                for index in handles:
                    linked[index] = owner_of(linked[index]).linked_handle()
            return compiled(*linked)

        enables_grad = any("grad_enabled" in getattr(node.target, "__name__", "") for node in graph.graph.nodes)
        return run


def compile_or_interpret(
    compiler: Compiler, graph: fx.GraphModule, inputs: Sequence[Any]
) -> tuple[Callable[..., Any], Exception | None]:
    outcome: tuple[Callable[..., Any], Exception | None]
    try:
        refuse_nested_tensors(graph)
        outcome = compiler(graph, inputs), None
    except (shapes.RESTART, SlowPathWarning):
        raise
    except Exception as error:
        outcome = graph.forward, error
        unbacked.give_up()
    unbacked.break_if_given_up()
    return outcome
