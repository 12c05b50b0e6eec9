"""The ways to run a training step, and the choice among them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from compilepath import frontend
from compilepath._compat import compiled_autograd, shapes
from compilepath._compat.compiler import NOT_ONE_GRAPH
from compilepath._compat.frames import compile_lock
from compilepath._compat.stances import backend_is_overridden
from compilepath.compiler.capture import NO_GRAPH, CompiledFunction
from compilepath.compiler.gradients import NoLoss, mark_loss
from compilepath.compiler.settings import Settings
from compilepath.errors import CompilerFailed, OptimizerStateError, already_warned, warn_slow
from compilepath.frontend.inputs import varying_dims
from compilepath.guard import Guard
from compilepath.runtime.forward import ForwardBackend
from compilepath.runtime.pending_checks import awaiting_checks
from compilepath.runtime.program import SWITCHED_OFF, Declined, Outdated, StepBackend, require_tracing
from compilepath.runtime.slow_route import finish_in_parts, take_over_window
from compilepath.runtime.two_graphs import CapturingBackend
from compilepath.runtime.updater import Training

_NO_LOSS = (
    "the step needs a loss: one number that requires a gradient, as the model's output or its first element. "
    "If the model returns something else, pass loss_fn."
)

_BACKOFF_FACTOR = 8


class _Backoff(NamedTuple):
    """A batch that would not compile may be an exception, so later ones are tried, ever more rarely."""

    reason: str = ""
    failures: int = 0
    calls_to_skip: int = 0

    def after_failure(self, reason: str) -> "_Backoff":
        return _Backoff(reason, self.failures + 1, _BACKOFF_FACTOR**self.failures - 1)


class _Route(ABC):
    _entry: CompiledFunction

    def __init__(self, forward: Callable[..., Any], training: Training, settings: Settings) -> None:
        def marked_forward(*args: Any, **kwargs: Any) -> Any:
            require_tracing()
            output = forward(*args, **kwargs)
            mark_loss(output)
            return output

        self._forward, self._training, self._settings = marked_forward, training, settings
        self.declined: Declined | None = None
        self.backoff, self._has_run = _Backoff(), False
        self._start_over()

    @abstractmethod
    def _start_over(self) -> None: ...

    @abstractmethod
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Raises `Declined`, and remembers it."""
        try:
            if backend_is_overridden():
                raise Declined(SWITCHED_OFF, None)
            if self.backoff.calls_to_skip and not self._has_run:
                self._skip_call()
            output = self._run(args, kwargs)
            self._has_run = True
            return output
        except Outdated:
            self._start_over()
            return self.run(args, kwargs)
        except OptimizerStateError:
            self._start_over()
            raise
        except (*NOT_ONE_GRAPH, CompilerFailed) as error:
            self.backoff = self.backoff.after_failure(_reason_for(error))
            self.declined = Declined(self.backoff.reason, None, for_hook=True)  # Dynamo refuses some hooks in this way
            raise self.declined from None
        except Declined as declined:
            self.declined = Declined(declined.reason, declined.guard, declined.for_hook)  # without its traceback
            if declined.guard is not None:
                self._start_over()
            raise

    def _call_entry(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.backoff.calls_to_skip:
            return self._entry(*args, **kwargs)
        output = self._entry.call_if_compiled(*args, **kwargs)
        return self._skip_call() if output is NO_GRAPH else output

    def _skip_call(self) -> Any:
        self.backoff = self.backoff._replace(calls_to_skip=self.backoff.calls_to_skip - 1)
        raise Declined(self.backoff.reason, None, for_hook=True)

    def reconsider(self) -> None:
        if self.declined and not (self.declined.guard and self.declined.guard.holds()):
            self.declined = None


class _OneGraph(_Route):
    def _start_over(self) -> None:
        self._entry = CompiledFunction(self._forward, StepBackend(self._settings, self._training), fullgraph=True)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._call_entry(args, kwargs)


class _TwoGraphs(_Route):
    """A forward graph, and compiled autograd's backward graph with the updates."""

    def _start_over(self) -> None:
        self._backend = CapturingBackend(self._settings, self._training)
        self._entry = CompiledFunction(self._forward, self._backend, fullgraph=True)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        frontend.install()
        marked = shapes.mark_dynamic(varying_dims((*args, *kwargs.values())))  # the backward graph reads some too
        try:
            with compile_lock, compiled_autograd.capturing():  # which takes every thread's backward passes
                output = self._call_entry(args, kwargs)
                forward = self._backend.take_pass()
                captured = forward.capture()
            try:
                forward.train(captured)
            except Declined as declined:
                raise _DeclinedLate(declined, output, forward.backward_uncompiled) from None
            except CompilerFailed as error:
                raise _DeclinedLate(Declined(str(error), Guard()), output, forward.backward_uncompiled) from None
            return output
        finally:
            shapes.unmark(marked)


class _DeclinedLate(Declined):
    """The forward pass has run, and must not run again."""

    def __init__(self, declined: Declined, output: Any, backward: Callable[[], None]) -> None:
        super().__init__(declined.reason, declined.guard)
        self.output, self.backward = output, backward


class Routes:
    """Takes the fastest route that gives eager's result. With `captures`, the step is never a single graph."""

    def __init__(self, forward: Callable[..., Any], training: Training, settings: Settings, captures: bool) -> None:
        kinds = (_TwoGraphs,) if captures else (_OneGraph, _TwoGraphs)
        self._routes = [kind(forward, training, settings) for kind in kinds]
        self._training = training
        # A replay by Inductor would overwrite the outputs of the call before.
        self._forward_only = CompiledFunction(
            forward, ForwardBackend(settings.without_inductors_replay()), fullgraph=False
        )
        self._in_parts = False
        self._explained: set[str] = set()

    def train(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        quiet = already_warned.set(True)
        try:
            return self._train(args, kwargs)
        except NoLoss:
            raise ValueError(_NO_LOSS) from None
        finally:
            already_warned.reset(quiet)

    def evaluate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch.no_grad(), awaiting_checks():
            return self._forward_only(*args, **kwargs)

    def _train(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._training.accumulation.done:
            self._in_parts = False
            for route in self._routes:
                route.reconsider()
        if self._in_parts:
            return finish_in_parts(self._training, self._forward_only(*args, **kwargs))
        backoffs = [route.backoff for route in self._routes]
        for route in self._routes:
            try:
                if route.declined is None:
                    return route.run(args, kwargs)
            except _DeclinedLate as late:
                self._leave_graphs(late)
                return finish_in_parts(self._training, late.output, late.backward)
            except Declined:
                pass
            declined: Any = route.declined
            if not declined.for_hook:
                break
        try:
            output = self._forward_only(*args, **kwargs)
        except Exception:  # the batch was at fault, as it would be in eager, so it counts against no route
            for route, backoff in zip(self._routes, backoffs):
                route.backoff = backoff
                route.reconsider()
            raise
        self._leave_graphs(declined)
        return finish_in_parts(self._training, output)

    def _leave_graphs(self, declined: Declined) -> None:
        """For the rest of this accumulation window."""
        cause = re.sub(r"\d+", "", declined.reason)  # the same one comes with other sizes and symbols
        if cause not in self._explained:
            self._explained.add(cause)
            message = f"the backward pass and the optimizers run outside the graph, because {declined.reason}."
            warn_slow(message, always=True)
        self._training.pending_checks.settle(wait=True)
        self._in_parts = True
        take_over_window(self._training)


def _reason_for(error: Exception) -> str:
    if isinstance(error, CompilerFailed):
        return str(error)
    lines = [line.strip() for line in str(error).splitlines()]
    details = [line for line in lines if line.startswith(("Explanation:", "File "))]
    return f"the forward pass does not trace into one graph ({'; '.join([lines[0], *details[:1], *details[1:][-1:]])})"
