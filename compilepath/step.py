"""`compilepath.compile_step`: the whole training step as one graph."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from compilepath._compat.modules import attached_optimizers
from compilepath.compiler.settings import Settings
from compilepath.distributed import Exchange, sharded_model
from compilepath.distributed.streams import Event
from compilepath.errors import InvalidBatchError
from compilepath.interrupts import deferred_interrupts
from compilepath.runtime.accumulation import Accumulation
from compilepath.runtime.graph_route import Routes
from compilepath.runtime.updater import Training
from compilepath.wrapper import eager_module


def compile_step(
    model: nn.Module,
    optimizer: Optimizer | Iterable[Optimizer] | None,
    *,
    loss_fn: Callable[..., Any] | None = None,
    max_grad_norm: float | None = None,
    accumulation_steps: int = 1,
    kernels: str = "auto",
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> "Step":
    """Returns `step(*batch)`, which trains on one batch and returns the model's output, detached.

    The loss is that output or its first element. `loss_fn(model, *batch)` is called instead of the model if given.
    `max_grad_norm` clips as `clip_grad_norm_` does, over the parameters of `optimizer`. With `accumulation_steps=n`,
    `optimizer` steps on every nth call, with the mean of the n gradients. In-backward optimizers step on every call
    and are not clipped, as in eager.
    """
    if not isinstance(accumulation_steps, int) or accumulation_steps < 1:
        raise ValueError(f"accumulation_steps must be a whole number from 1 up, not {accumulation_steps!r}")
    if max_grad_norm is not None and (math.isnan(max_grad_norm) or max_grad_norm <= 0):
        raise ValueError(f"max_grad_norm must be positive, not {max_grad_norm!r}")
    training = Training(listed(optimizer), max_grad_norm, Accumulation(accumulation_steps))
    return Step(eager_module(model), loss_fn, training, Settings.parse(kernels, mode, options))


def listed(optimizer: Any) -> list[Optimizer]:
    optimizers = [] if optimizer is None else [optimizer] if hasattr(optimizer, "step") else list(optimizer)
    if not all(hasattr(each, "step") for each in optimizers):
        raise TypeError("optimizer must be an optimizer, a list of them, or None")
    return optimizers


class Step:
    """A deep copy or a pickle trains the model and optimizers that were copied with it, and compiles anew."""

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[..., Any] | None,
        training: Training,
        settings: Settings,
        captures: bool = False,
    ) -> None:
        self._given = model, loss_fn, training, settings, captures
        self._lock = threading.RLock()
        self._sharded = sharded_model(model, settings.kernels, settings.replays)
        if self._sharded is not None:
            model, training = self._sharded.module, replace(training, sharded=self._sharded)

        def forward(*args: Any, **kwargs: Any) -> Any:
            return model(*args, **kwargs) if loss_fn is None else loss_fn(model, *args, **kwargs)

        self._training, self._forward = training, forward
        self._routes = Routes(forward, training, settings, captures)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock, deferred_interrupts():
            return self._finish(self._start(args, kwargs), args, kwargs)

    def __copy__(self) -> "Step":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        model, loss_fn, training, settings, captures = self._given
        self._training.pending_checks.settle(wait=True)
        lost = None
        if training.accumulation.is_waiting():
            lost = "the gradients that its accumulation window held"
        elif any(map(attached_optimizers, model.parameters())):
            lost = "its in-backward optimizers, which torch does not copy"
        fresh = training.optimizers, training.max_grad_norm, training.accumulation.steps
        return _CopiedStep, (model, loss_fn, *fresh, settings, captures, lost)

    def _start(self, args: tuple[Any, ...], kwargs: dict[str, Any], arrived: Event = None) -> Exchange | None:
        return None if self._sharded is None else self._sharded.start(self._forward, args, kwargs, arrived)

    def _finish(
        self, exchange: Exchange | None, args: tuple[Any, ...], kwargs: dict[str, Any], trains: bool = True
    ) -> Any:
        if exchange is not None:
            args, kwargs = exchange.arguments
        pending_checks = self._training.pending_checks
        pending_checks.number += 1
        try:
            with exchange or contextlib.nullcontext():
                output = (self._routes.train if trains else self._routes.evaluate)(args, kwargs)
        except InvalidBatchError as error:
            error.args = (f"step {pending_checks.number}: {error}",)
            raise
        pending_checks.raise_problem(wait=False)
        return output

    def check(self) -> None:
        """Waits for the device, and raises `InvalidBatchError` if a batch that it has not yet reported was bad."""
        self._training.pending_checks.raise_problem(wait=True)


@dataclass(eq=False)
class _CopiedStep(Step):
    """It is set up at its first call: a model that holds its own step is only half copied when this is made."""

    model: nn.Module
    loss_fn: Callable[..., Any] | None
    optimizers: list[Optimizer]
    max_grad_norm: float | None
    accumulation_steps: int
    settings: Settings
    captures: bool
    lost: str | None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.lost:
            raise RuntimeError(f"this copy of a step lacks {self.lost}. Make a new step with compile_step.")
        if "_routes" not in vars(self):
            training = Training(self.optimizers, self.max_grad_norm, Accumulation(self.accumulation_steps))
            super().__init__(eager_module(self.model), self.loss_fn, training, self.settings, self.captures)
        return super().__call__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        if "_routes" in vars(self):
            return super().__reduce__()
        return _CopiedStep, tuple(getattr(self, field.name) for field in fields(self))

    def check(self) -> None:
        if "_routes" in vars(self):
            super().check()
