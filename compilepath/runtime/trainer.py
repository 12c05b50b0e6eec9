"""Trains on one batch, by the fastest route that gives eager's result. `compile_step` and the pipeline both use it."""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compilepath.compiler.capture import CompiledFunction
from compilepath.compiler.gradients import NoLoss
from compilepath.compiler.routes import Cause, Refusal, Route
from compilepath.embedding import undo
from compilepath.errors import InvalidBatchError, already_warned, log, warn_slow
from compilepath.runtime import slow_route
from compilepath.runtime.forward import ForwardBackend
from compilepath.runtime.graph_route import GraphRoute
from compilepath.runtime.pending_checks import awaiting_checks
from compilepath.runtime.training import StartedBatch, Training
from compilepath.runtime.two_graphs import LateRefusal, TwoGraphRoute

_ROUTES = {Route.ONE_GRAPH: GraphRoute, Route.TWO_GRAPHS: TwoGraphRoute}
_NO_LOSS = (
    "the step needs a loss: one number that requires a gradient, as the model's output or its first element. "
    "If the model returns something else, pass loss_fn."
)
_NO_ANOMALIES = (
    "compilepath: anomaly detection is on, but cannot look for NaNs inside a compiled step. "
    "To find one, train under torch.compiler.set_stance('force_eager')."
)


class Trainer:
    def __init__(self, training: Training, loss_fn: Callable[..., Any] | None, routes: Sequence[Route]) -> None:
        model = training.model

        def forward(*args: Any, **kwargs: Any) -> Any:
            return model(*args, **kwargs) if loss_fn is None else loss_fn(model, *args, **kwargs)

        self.training, self._forward = training, forward
        self._routes = [_ROUTES[route](forward, training) for route in routes]
        # A replay by Inductor would overwrite the outputs of the call before.
        backend = ForwardBackend(training.settings.without_inductors_replay())
        self._forward_only = CompiledFunction(forward, backend, fullgraph=False)
        self._on_slow_route = False
        self._explained: set[str] = set()

    def start(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], arrived: "torch.cuda.Event | None" = None
    ) -> StartedBatch | None:
        """Sends a sharded model's ids on their way. Earlier batches may train before this one's `finish`."""
        sharded = self.training.sharded
        return None if sharded is None else sharded.start(self._forward, args, kwargs, arrived)

    def finish(
        self, started: StartedBatch | None, args: tuple[Any, ...], kwargs: dict[str, Any], trains: bool = True
    ) -> Any:
        """Trains on the batch, or only evaluates it. Returns the model's output, detached."""
        if started is not None:
            args, kwargs = started.arguments
        checks = self.training.pending_checks
        checks.number += 1
        with undo.on_bad_batch() as changes:
            try:
                with started or contextlib.nullcontext():
                    output = self.train(args, kwargs) if trains else self._evaluate(args, kwargs)
            except InvalidBatchError as error:
                error.args = (f"step {checks.number}: {error}",)
                raise
            checks.raise_problem(wait=bool(changes))
        return output

    def check(self) -> None:
        """Waits for the device, and raises if a batch that it has not yet reported was bad."""
        self.training.pending_checks.raise_problem(wait=True)

    def train(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.training.scaling is not None:
            self.training.scaling.refresh()
        quiet = already_warned.set(True)
        try:
            return self._take_fastest_route(args, kwargs)
        except NoLoss:
            raise ValueError(_NO_LOSS) from None
        finally:
            already_warned.reset(quiet)

    def _evaluate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch.no_grad(), awaiting_checks():
            return self._forward_only(*args, **kwargs)

    def _take_fastest_route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.training.accumulation.done:
            self._on_slow_route = False
            for route in self._routes:
                route.reconsider()
        if self.training.sharded and self.training.sharded.needs_eager and not self._on_slow_route:
            slow_route.clear_gradients(self.training)
            self._leave_graphs(self.training.sharded.needs_eager)
        if self._on_slow_route:
            return slow_route.finish(self.training, self._forward_only(*args, **kwargs))

        backoffs = [route.backoff for route in self._routes]
        for route in self._routes:
            outcome = route.train(args, kwargs)
            if not isinstance(outcome, Refusal):
                self._explain_anomaly_mode()
                return outcome
            if outcome.cause is Cause.NEEDS_EAGER:
                break

        slow_route.clear_gradients(self.training)
        if isinstance(outcome, LateRefusal):
            self._leave_graphs(outcome.reason)
            return slow_route.finish(self.training, outcome.output, outcome.backward)
        try:
            output = self._forward_only(*args, **kwargs)
        except Exception:  # the batch was at fault, as it would be in eager, so it counts against no route
            for route, backoff in zip(self._routes, backoffs):
                route.backoff = backoff
                route.reconsider()
            raise
        self._leave_graphs(outcome.reason)
        return slow_route.finish(self.training, output)

    def _explain_anomaly_mode(self) -> None:
        if torch.is_anomaly_enabled() and _NO_ANOMALIES not in self._explained:
            self._explained.add(_NO_ANOMALIES)
            log.warning(_NO_ANOMALIES)

    def _leave_graphs(self, reason: str) -> None:
        """For the rest of this accumulation window."""
        kind = re.sub(r"\d+", "", reason)  # the same one comes with other sizes and symbols
        if kind not in self._explained:
            self._explained.add(kind)
            warn_slow(f"the backward pass and the optimizers run outside the graph, because {reason}.", always=True)
        self.training.pending_checks.settle(wait=True)
        self._on_slow_route = True
        if self.training.accumulation.done:
            self.training.accumulation.spill()
