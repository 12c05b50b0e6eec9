"""The route of one graph, which holds both passes and every optimizer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx

from compilepath._compat.stances import backend_is_overridden
from compilepath.compiler.capture import NO_GRAPH, CompiledFunction
from compilepath.compiler.gradients import mark_loss, trace_gradients
from compilepath.compiler.rewrites import with_rewrites
from compilepath.compiler.rewrites.penalties import PenaltyRoute
from compilepath.compiler.routes import SWITCHED_OFF, Cause, Hooks, Refusal, attempt, raising_when_run, require_tracing
from compilepath.errors import OptimizerStateError
from compilepath.runtime.program import Program
from compilepath.runtime.training import Training

_BACKOFF_FACTOR = 8


class _Backoff(NamedTuple):
    """A batch that would not compile may be an exception, so later ones are tried, ever more rarely."""

    reason: str = ""
    failures: int = 0
    calls_to_skip: int = 0

    def after_failure(self, reason: str) -> "_Backoff":
        return _Backoff(reason, self.failures + 1, _BACKOFF_FACTOR**self.failures - 1)


class StepBackend:
    """Adds the backward pass and the updates to the forward graph that Dynamo captured."""

    holds_backward = True

    def __init__(self, training: Training) -> None:
        self._training, self.compilepath_kernels = training, training.settings.kernels

    def __call__(self, forward: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        settings, updates_at_once = (
            self._training.settings,
            self.holds_backward and self._training.accumulation.steps == 1,
        )
        penalties = PenaltyRoute.SWEPT if updates_at_once else PenaltyRoute.DENSE
        return raising_when_run(lambda: with_rewrites(forward, inputs, settings, self._compile, penalties))

    def _compile(self, forward: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        gradients = trace_gradients(forward, inputs, 1 / self._training.accumulation.steps)
        program = Program(gradients, forward, inputs, self._training, Hooks.ABSENT)
        return lambda *inputs: program.run(inputs, inputs, [])


class GraphRoute:
    backend_type = StepBackend

    def __init__(self, forward: Callable[..., Any], training: Training) -> None:
        factor = training.scaling.factor if training.scaling else None

        def marked_forward(*args: Any, **kwargs: Any) -> Any:
            require_tracing()
            output = forward(*args, **kwargs)
            mark_loss(output, factor)
            return output

        self._forward, self._training = marked_forward, training
        self._refusal: Refusal | None = None
        self.backoff, self._has_run = _Backoff(), False
        self._start_over()

    def train(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any | Refusal:
        """A refusal stands until `reconsider` drops it."""
        if self._refusal is not None:
            return self._refusal
        if backend_is_overridden():
            return SWITCHED_OFF
        try:
            waits = self.backoff.calls_to_skip and not self._has_run
            outcome = self._skip_call() if waits else self._run(args, kwargs)
        except OptimizerStateError:
            self._start_over()
            raise
        if not isinstance(outcome, Refusal):
            self._has_run = True
            return outcome
        if outcome.cause is Cause.OUTDATED:
            self._start_over()
            return self.train(args, kwargs)
        if outcome.cause in (Cause.GRAPH_BREAK, Cause.COMPILER_FAILED):
            self.backoff = self.backoff.after_failure(outcome.reason)
        if outcome.guard is not None:
            self._start_over()  # Dynamo has cached a graph that only refuses
        self._refusal = Refusal(outcome.cause, outcome.reason, outcome.guard)
        return outcome

    def reconsider(self) -> None:
        if self._refusal and not (self._refusal.guard and self._refusal.guard.holds()):
            self._refusal = None

    def _start_over(self) -> None:
        self._backend = self.backend_type(self._training)
        self._function = CompiledFunction(self._forward, self._backend, fullgraph=True)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any | Refusal:
        call = self._function.call_if_compiled if self.backoff.calls_to_skip else self._function
        outcome = attempt(lambda: call(*args, **kwargs), "the forward pass")
        return self._skip_call() if outcome is NO_GRAPH else outcome

    def _skip_call(self) -> Refusal:
        self.backoff = self.backoff._replace(calls_to_skip=self.backoff.calls_to_skip - 1)
        return Refusal(Cause.BACKING_OFF, self.backoff.reason)
