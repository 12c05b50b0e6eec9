"""`compilepath.compile_step`: the whole training step as one graph."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from compilepath._compat.compiler import NOT_ONE_GRAPH, autocast_off
from compilepath._compat.watch import Watch
from compilepath.distributed import Exchange, sharded_model
from compilepath.errors import InvalidBatchError, OptimizerStateError, already_warned, warn_slow
from compilepath.graph.accumulation import Accumulation
from compilepath.graph.entry import Entry
from compilepath.graph.forward import ForwardBackend
from compilepath.graph.gradients import NoLoss, loss_in, mark_loss
from compilepath.graph.plan import Training
from compilepath.graph.program import Declined, Outdated, StepBackend
from compilepath.graph.settings import Settings
from compilepath.wrapper import eager_module

_NO_LOSS = (
    "the step needs a loss: one number that requires a gradient, as the model's output or its first element. "
    "If the model returns something else, pass loss_fn."
)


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
    optimizers = [] if optimizer is None else [optimizer] if hasattr(optimizer, "step") else list(optimizer)
    if not all(hasattr(each, "step") for each in optimizers):
        raise TypeError("optimizer must be an optimizer, a list of them, or None")
    if not isinstance(accumulation_steps, int) or accumulation_steps < 1:
        raise ValueError(f"accumulation_steps must be a whole number from 1 up, not {accumulation_steps!r}")
    if max_grad_norm is not None and (math.isnan(max_grad_norm) or max_grad_norm <= 0):
        raise ValueError(f"max_grad_norm must be positive, not {max_grad_norm!r}")
    training = Training(optimizers, max_grad_norm, Accumulation(accumulation_steps))  # type: ignore[arg-type]
    return Step(eager_module(model), loss_fn, training, Settings.parse(kernels, mode, options))


class Step:
    def __init__(
        self, model: nn.Module, loss_fn: Callable[..., Any] | None, training: Training, settings: Settings
    ) -> None:
        self._sharded = sharded_model(model)
        if self._sharded is not None:
            model, training = self._sharded.module, replace(training, average=self._sharded.average)

        def forward(*args: Any, **kwargs: Any) -> Any:
            return model(*args, **kwargs) if loss_fn is None else loss_fn(model, *args, **kwargs)

        def marked_forward(*args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            mark_loss(output)
            return output

        self._training, self._forward = training, forward
        self._new_whole = lambda: Entry(marked_forward, StepBackend(settings, training), fullgraph=True)
        self._whole: Entry | None = None
        self._forward_only = Entry(forward, ForwardBackend(settings), fullgraph=False)
        self._declined: Declined | None = None
        self._explained: set[str] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._finish(self._start(args, kwargs), args, kwargs)

    def _start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Exchange | None:
        return None if self._sharded is None else self._sharded.start(self._forward, args, kwargs)

    def _finish(self, exchange: Exchange | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        verdicts = self._training.verdicts
        verdicts.number += 1
        try:
            with exchange or contextlib.nullcontext():
                output = self._train(args, kwargs)
        except InvalidBatchError as error:
            error.args = (f"step {verdicts.number}: {error}",)
            raise
        verdicts.raise_problem(wait=False)
        return output

    def check(self) -> None:
        """Waits for the device, and raises `InvalidBatchError` if a batch that it has not yet reported was bad."""
        self._training.verdicts.raise_problem(wait=True)

    def _train(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        declined = self._declined
        if declined and not self._training.accumulation.done and not (declined.watch and declined.watch.holds()):
            self._declined = declined = None
        quiet = already_warned.set(True)
        try:
            if declined is None:
                try:
                    return self._in_one_graph(args, kwargs)
                except Declined as refusal:
                    declined = refusal
                except NOT_ONE_GRAPH as error:
                    declined = Declined(f"the forward pass does not trace into one graph ({_summary(error)})", Watch())
                self._decline(declined)
            return self._in_parts(args, kwargs)
        finally:
            already_warned.reset(quiet)

    def _in_one_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._whole is None:
            self._whole = self._new_whole()
        try:
            return self._whole(*args, **kwargs)
        except Outdated:
            self._whole = None
            return self._in_one_graph(args, kwargs)
        except NoLoss:
            raise ValueError(_NO_LOSS) from None
        except OptimizerStateError:
            self._whole = None
            raise

    def _decline(self, declined: Declined) -> None:
        if declined.reason not in self._explained:
            self._explained.add(declined.reason)
            message = f"the backward pass and the optimizers run outside the graph, because {declined.reason}."
            warn_slow(message, always=True)
        self._training.verdicts.settle(wait=True)
        self._declined = declined
        if declined.watch is not None:
            self._whole = None
        if self._training.accumulation.done:
            self._clear_gradients()
            self._training.accumulation.spill()

    def _in_parts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        training, accumulation = self._training, self._training.accumulation
        output = self._forward_only(*args, **kwargs)
        loss = loss_in(output)
        if loss is None or loss.numel() != 1 or not loss.requires_grad:
            raise ValueError(_NO_LOSS)
        if not accumulation.done:
            self._clear_gradients()
        with autocast_off():
            (loss if accumulation.steps == 1 else loss / accumulation.steps).backward()
            if accumulation.is_last:
                if training.average is not None:
                    trained = [parameter for parameter in self._parameters() if parameter.grad is not None]
                    for parameter, grad in zip(trained, training.average(trained, [p.grad for p in trained])):
                        parameter.grad = grad
                if training.max_grad_norm is not None:
                    _clip(self._parameters(), training.max_grad_norm)
                for optimizer in training.optimizers:
                    optimizer.step()
        accumulation.advance()
        return _detached(output)

    def _parameters(self) -> list[Tensor]:
        groups = (group for optimizer in self._training.optimizers for group in optimizer.param_groups)
        return list({id(p): p for group in groups for p in group["params"]}.values())

    def _clear_gradients(self) -> None:
        for parameter in self._parameters():
            parameter.grad = None


def _clip(parameters: list[Tensor], max_norm: float) -> None:
    """As `clip_grad_norm_`, which cannot take the norm of a sparse gradient."""
    grads = [p.grad for p in parameters if p.grad is not None]
    norm = nn.utils.get_total_norm([grad.coalesce().values() if grad.is_sparse else grad for grad in grads])
    scale = torch.clamp(max_norm / (norm + 1e-6), max=1.0)
    for grad in grads:
        grad.mul_(scale.to(grad.device))


def _summary(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines()]
    details = [line for line in lines if line.startswith(("Explanation:", "File "))]
    return "; ".join([lines[0], *details[:1], *details[1:][-1:]])


def _detached(output: Any) -> Any:
    if isinstance(output, Tensor):
        return output.detach()
    if isinstance(output, list | tuple):
        items = [_detached(each) for each in output]
        return type(output)(*items) if hasattr(output, "_fields") else type(output)(items)
    if isinstance(output, dict):
        result = copy.copy(output)
        for key, value in output.items():
            result[key] = _detached(value)
        return result
    if is_dataclass(output) and not isinstance(output, type):
        names = [field.name for field in fields(output)]
    else:
        names = [name for name, value in getattr(output, "__dict__", {}).items() if isinstance(value, Tensor)]
    if not names or isinstance(output, nn.Module | type):
        return output
    result = copy.copy(output)
    for name in names:
        object.__setattr__(result, name, _detached(getattr(output, name)))
    return result
