"""`compilepath.compile_step`: the whole training step as one graph."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from compilepath._compat.modules import attached_optimizers
from compilepath.compiler.routes import Route
from compilepath.compiler.settings import Settings
from compilepath.distributed import replicated_model, sharded_model
from compilepath.interrupts import deferred_interrupts
from compilepath.runtime.accumulation import Accumulation
from compilepath.runtime.loss_scaling import LossScaling
from compilepath.runtime.trainer import Trainer
from compilepath.runtime.training import Training
from compilepath.wrapper import eager_module


def compile_step(
    model: nn.Module,
    optimizer: Optimizer | Iterable[Optimizer] | None,
    *,
    loss_fn: Callable[..., Any] | None = None,
    max_grad_norm: float | None = None,
    accumulation_steps: int = 1,
    scaler: GradScaler | None = None,
    kernels: str = "auto",
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> "Step":
    """Returns `step(*batch)`, which trains on one batch and returns the model's output, detached.

    Args:
        model: The loss is its output, or the first element of that.
        optimizer: One, several, or None. In-backward optimizers step on every call and are not clipped, as in eager.
        loss_fn: `loss_fn(model, *batch)` is called in place of the model.
        max_grad_norm: Clips as `clip_grad_norm_` does, over the parameters of `optimizer`.
        accumulation_steps: `optimizer` steps on every nth call, with the mean of the n gradients.
        scaler: Scales the loss, and skips every optimizer's step if a gradient overflows.
        kernels: For the tables: "auto", "cpp", "triton" or "fbgemm".
        mode: As in `torch.compile`. "reduce-overhead" replays the step as a CUDA graph.
        options: Inductor's, and `dense_kernels`.
    """
    if not isinstance(accumulation_steps, int) or accumulation_steps < 1:
        raise ValueError(f"accumulation_steps must be a whole number from 1 up, not {accumulation_steps!r}")
    if max_grad_norm is not None and (math.isnan(max_grad_norm) or max_grad_norm <= 0):
        raise ValueError(f"max_grad_norm must be positive, not {max_grad_norm!r}")
    settings = Settings.parse(kernels, mode, options)
    recipe = Recipe(model, listed(optimizer), loss_fn, max_grad_norm, settings, scaler=scaler)
    if scaler is not None and not recipe.optimizers:
        raise ValueError("scaler needs an optimizer: in-backward optimizers step before anything can be unscaled")
    return Step(recipe, accumulation_steps, recipe.new_trainer(Accumulation(accumulation_steps)))


def listed(optimizer: Any) -> list[Optimizer]:
    optimizers = [] if optimizer is None else [optimizer] if hasattr(optimizer, "step") else list(optimizer)
    if not all(hasattr(each, "step") for each in optimizers):
        raise TypeError("optimizer must be an optimizer, a list of them, or None")
    return optimizers


class Recipe(NamedTuple):
    """What the user asked for. Unlike a trainer, it can be copied."""

    model: nn.Module
    optimizers: Sequence[Optimizer]
    loss_fn: Callable[..., Any] | None
    max_grad_norm: float | None
    settings: Settings
    routes: Sequence[Route] = tuple(Route)
    scaler: GradScaler | None = None

    def new_trainer(self, accumulation: Accumulation) -> Trainer:
        model, settings = eager_module(self.model), self.settings
        sharded = sharded_model(model, settings.kernels, settings.replays)
        scaling = None
        if self.scaler is not None and self.scaler.is_enabled():
            if sharded is not None:
                raise NotImplementedError(
                    "a scaler would scale the updates of sharded tables. Use bfloat16 without one."
                )
            scaling = LossScaling(self.scaler, self.optimizers[0].param_groups[0]["params"][0].device)
        parallel = sharded or replicated_model(model)
        training = Training(model, self.optimizers, self.max_grad_norm, accumulation, settings, parallel, scaling)
        return Trainer(training, self.loss_fn, self.routes)


class Step:
    """A deep copy or a pickle trains the model and optimizers that were copied with it, and compiles anew.

    It gets its trainer at its first call: a model that holds its own step is only half copied before that.
    """

    def __init__(self, recipe: Recipe, accumulation_steps: int, trainer: Trainer | None, lost: str = "") -> None:
        self._recipe, self._accumulation_steps, self._trainer, self._lost = recipe, accumulation_steps, trainer, lost
        self._lock = threading.RLock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock, deferred_interrupts():
            if self._lost:
                raise RuntimeError(f"this copy of a step lacks {self._lost}. Make a new step with compile_step.")
            if self._trainer is None:
                self._trainer = self._recipe.new_trainer(Accumulation(self._accumulation_steps))
            return self._trainer.finish(self._trainer.start(args, kwargs), args, kwargs)

    @property
    def grad_norm(self) -> Tensor | None:
        """With `max_grad_norm` or `scaler`: the gradients' norm at the optimizers' last step, before clipping."""
        return None if self._trainer is None else self._trainer.training.accumulation.grad_norm

    def check(self) -> None:
        """Waits for the device, and raises `InvalidBatchError` if a batch that it has not yet reported was bad."""
        if self._trainer is not None:
            self._trainer.check()

    def __copy__(self) -> "Step":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        lost = self._lost
        if self._trainer is not None:
            training = self._trainer.training
            training.pending_checks.settle(wait=True)
            if training.accumulation.is_waiting():
                lost = "the gradients that its accumulation window held"
            elif any(map(attached_optimizers, training.model.parameters())):
                lost = "its in-backward optimizers, which torch does not copy"
        return Step, (self._recipe, self._accumulation_steps, None, lost)
