"""The route of two graphs: the forward pass alone, then the backward pass that compiled autograd captures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from compilepath import frontend
from compilepath._compat import compiled_autograd, shapes
from compilepath._compat.autograd import calling_directly
from compilepath._compat.frames import compile_lock
from compilepath.compiler.gradients import differentiate_loss_alone, trainable_inputs
from compilepath.compiler.routes import Cause, Refusal, refuse
from compilepath.embedding import error_flags
from compilepath.errors import InvalidBatchError
from compilepath.frontend.inputs import varying_dims
from compilepath.optim.planner import Stage, UpdatePlan
from compilepath.runtime.backward import Backward, ForwardPass
from compilepath.runtime.graph_route import GraphRoute, StepBackend


@dataclass(frozen=True)
class LateRefusal(Refusal):
    """The forward pass has run, and must not run again."""

    output: Any = field(kw_only=True)
    backward: Callable[[], None] = field(kw_only=True)


class _ForwardPassBackend(StepBackend):
    holds_backward = False
    latest: tuple[ForwardPass, Callable[[fx.GraphModule], Backward]]

    def _compile(self, forward: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        training = self._training
        plan = UpdatePlan(Stage.GRAPH, training.optimizers, ())
        if plan.obstacles:  # the backward graph would find this out too, after two compilations for nothing
            refuse(Refusal(Cause.NEEDS_EAGER, plan.obstacles[0], plan.guard))
        differentiate_loss_alone(forward)
        trainable = trainable_inputs(forward, inputs)
        compiled = training.settings.compile_forward(forward, inputs)
        backwards: dict[fx.GraphModule, Backward] = {}

        def backward_for(graph: fx.GraphModule) -> Backward:
            if graph not in backwards:
                backwards[graph] = Backward(graph, training)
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
            seed = torch.full_like(loss, 1 / training.accumulation.steps)
            self.latest = ForwardPass(arguments, trainable, loss, seed, reports), backward_for
            return outputs

        return run


class TwoGraphRoute(GraphRoute):
    backend_type = _ForwardPassBackend

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any | Refusal:
        frontend.install()
        marked = shapes.mark_dynamic(varying_dims((*args, *kwargs.values())))  # the backward graph reads some too
        try:
            with compile_lock, compiled_autograd.capturing():  # which takes every thread's backward passes
                output = super()._run(args, kwargs)
                if isinstance(output, Refusal):
                    return output
                # Only now that Dynamo has returned, since hooks may read what the forward pass stored.
                forward, backward_for = vars(self._backend).pop("latest")
                leaves: list[Tensor] = [forward.inputs[position] for position in forward.trainable]
                captured = compiled_autograd.capture(forward.loss, forward.seed, leaves)
            if refusal := backward_for(captured.graph).run(captured, forward):
                backward = forward.backward_uncompiled
                return LateRefusal(Cause.NEEDS_EAGER, refusal.reason, refusal.guard, output=output, backward=backward)
            return output
        finally:
            shapes.unmark(marked)
