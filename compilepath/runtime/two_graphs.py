"""Compiles a step's forward pass alone, and leaves its backward pass to compiled autograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from compilepath._compat import compiled_autograd
from compilepath._compat.autograd import calling_directly
from compilepath._compat.compiled_autograd import Captured
from compilepath.compiler.gradients import NoLoss, return_loss
from compilepath.compiler.rewrites import with_rewrites
from compilepath.compiler.settings import Settings
from compilepath.embedding import error_flags
from compilepath.errors import InvalidBatchError
from compilepath.guard import Guard
from compilepath.optim import slots
from compilepath.runtime.backward import Backward
from compilepath.runtime.program import Declined, raising_when_run
from compilepath.runtime.updater import Training


@dataclass
class ForwardPass:
    """One that has run, and waits for its backward pass."""

    inputs: Sequence[Any]
    sources: list[int]  # the positions of the inputs that require a gradient
    loss: Tensor
    seed: Tensor
    reports: list[error_flags.Report]
    backward_for: Callable[[fx.GraphModule], Backward]

    def capture(self) -> Captured:
        return compiled_autograd.capture(self.loss, self.seed, [self.inputs[index] for index in self.sources])

    def train(self, captured: Captured) -> None:
        self.backward_for(captured.graph).run(captured, self.inputs, self.reports, self.loss.device)

    def backward_uncompiled(self) -> None:
        for report in self.reports:
            error_flags.submit(report)
        compiled_autograd.backward_uncompiled(self.loss, self.seed)


class CapturingBackend:
    def __init__(self, settings: Settings, training: Training) -> None:
        self._settings, self._training = settings, training
        self.compilepath_kernels = settings.kernels
        self._passes: list[ForwardPass] = []

    def take_pass(self) -> ForwardPass:
        """Once Dynamo has returned, since hooks may read what the forward pass stored."""
        return self._passes.pop()

    def __call__(self, forward: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return raising_when_run(lambda: with_rewrites(forward, inputs, self._settings, self._compile))

    def _compile(self, forward: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        _require_known_optimizers(self._training)
        _differentiate_loss_alone(forward)
        compiled = self._settings.compile_forward(forward, inputs)
        sources = [index for index, value in enumerate(inputs) if isinstance(value, Tensor) and value.requires_grad]
        backwards: dict[fx.GraphModule, Backward] = {}

        def backward_for(graph: fx.GraphModule) -> Backward:
            if graph not in backwards:
                backwards[graph] = Backward(graph, sources, self._settings, self._training)
            return backwards[graph]

        def run(*arguments: Any) -> Sequence[Any]:
            reports: list[error_flags.Report] = []
            random_state = torch.get_rng_state()
            try:
                with calling_directly(), error_flags.collecting(reports):
                    *outputs, loss = compiled(*arguments)
            except InvalidBatchError:
                torch.set_rng_state(random_state)
                raise
            seed = torch.full_like(loss, 1 / self._training.accumulation.steps)
            self._passes[:] = [ForwardPass(arguments, sources, loss, seed, reports, backward_for)]
            return outputs

        return run


def _require_known_optimizers(training: Training) -> None:
    """The backward graph would find this out too, after two compilations for nothing."""
    guard = Guard()
    try:
        slots.require_no_global_hooks(guard)
        slots.read_owners(training.optimizers, guard)
    except slots.NeedsEager as obstacle:
        raise Declined(str(obstacle), guard) from None


def _differentiate_loss_alone(forward: fx.GraphModule) -> None:
    """Detaches the outputs, and adds the loss after them."""
    return_loss(forward)
    output: Any = forward.graph.output_node()
    *outputs, loss = output.args[0]
    if loss.meta["example_value"].numel() != 1 or not loss.meta["example_value"].requires_grad:
        raise NoLoss
    with forward.graph.inserting_before(output):
        output.args = ((*(_detached(forward.graph, each) for each in outputs), loss),)
    forward.recompile()


def _detached(graph: fx.Graph, node: fx.Node) -> fx.Node:
    if not getattr(node.meta.get("example_value"), "requires_grad", False):
        return node
    detached = graph.call_method("detach", (node,))
    detached.meta["example_value"] = node.meta["example_value"].detach()
    return detached
