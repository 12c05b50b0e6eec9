"""The slow route: a compiled forward pass, then autograd's and the optimizers' own code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from compilepath import batches
from compilepath._compat.compiler import autocast_off
from compilepath._compat.frames import compile_lock
from compilepath.compiler.gradients import NoLoss, loss_in
from compilepath.optim import slots
from compilepath.runtime.training import Training


def finish(training: Training, output: Any, backward: Callable[[], None] | None = None) -> Any:
    """Trains on a forward pass's output. `backward` stands in for that of the output's loss."""
    accumulation = training.accumulation
    loss: Any = loss_in(output)
    if backward is None and (loss is None or loss.numel() != 1 or not loss.requires_grad):
        raise NoLoss
    scaler = training.scaling.scaler if training.scaling else None
    if backward is None and scaler is not None:
        loss = scaler.scale(loss)
    slots.hand_over_rates(training.optimizers)
    with autocast_off():
        # Another thread's compiled autograd would take this pass. Autograd's own threads could not share the lock.
        with compile_lock, torch.autograd.set_multithreading_enabled(False):
            (backward or (loss if accumulation.steps == 1 else loss / accumulation.steps).backward)()
        if training.sharded is not None:
            training.sharded.finish_backward()  # every time, as a rank whose step is one graph does
        if accumulation.is_last:
            _step(training)
    accumulation.advance()
    return batches.map_tensors(Tensor.detach, output, reach=1)


def _step(training: Training) -> None:
    scaling, max_norm = training.scaling, training.max_grad_norm
    if scaling is not None or max_norm is not None:
        grads = [p.grad for p in _parameters(training) if p.grad is not None]
        unscale = 1.0 if scaling is None else 1 / scaling.factor
        norm = training.accumulation.grad_norm = _total_norm(grads) * unscale
        if scaling is not None and not scaling.update(norm):
            return
        scale: Any = unscale if max_norm is None else unscale * torch.clamp(max_norm / (norm + 1e-6), max=1.0)
        for grad in grads:
            grad.mul_(scale.to(grad.device))
    for optimizer in training.optimizers:
        optimizer.step()


def _total_norm(grads: list[Tensor]) -> Tensor:
    """As `clip_grad_norm_`, which takes no sparse gradient, nor `fully_shard`'s beside plain ones."""
    by_mesh: dict[Any, list[Tensor]] = {}
    for grad in grads:
        values = grad.coalesce().values() if grad.is_sparse else grad
        by_mesh.setdefault(getattr(grad, "device_mesh", None), []).append(values)
    norms: dict[Any, Any] = {mesh: nn.utils.get_total_norm(each) for mesh, each in by_mesh.items()}
    return nn.utils.get_total_norm([each if mesh is None else each.full_tensor() for mesh, each in norms.items()])


def _parameters(training: Training) -> list[Tensor]:
    groups = (group for optimizer in training.optimizers for group in optimizer.param_groups)
    found = {id(p): p for group in groups for p in group["params"]}.values()
    return [p for p in found if type(p) not in slots.WITHOUT_GRADIENT]


def clear_gradients(training: Training) -> None:
    """Comes before the forward pass, which may run a backward pass of its own."""
    for parameter in _parameters(training):
        parameter.grad = None
