"""Runs parameters' gradient hooks as autograd would, for a graph that then applies their optimizers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from compilepath._compat.autograd import gradient_hooks
from compilepath.optim.slots import Slot


def has_accumulation_hooks(parameter: Tensor) -> bool:
    return bool(gradient_hooks(parameter)[1])


def own_copy(grad: Tensor) -> Tensor:
    """A graph reuses its buffers, so it shares none with a hook, which may keep or change what it sees."""
    return grad.clone(memory_format=torch.contiguous_format)


class ParameterHooks:
    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self._to_restore: list[tuple[Tensor, Tensor]] = []

    def run(self, grads: Sequence[Tensor]) -> list[Tensor]:
        self._to_restore = []
        return [self._run(slot, own_copy(grad)) for slot, grad in zip(self.slots, grads)]

    def _run(self, slot: Slot, grad: Tensor) -> Tensor:
        parameter = slot.parameter
        before, after = gradient_hooks(parameter)
        for hook in before:
            grad = _checked(hook(grad), grad)
        if not after:
            return own_copy(grad)
        parameter.grad = grad
        for hook in after:
            hook(parameter)
        left, parameter.grad = parameter.grad, None
        if left is not None:
            return own_copy(left)
        # A hook cleared the gradient, so eager's optimizer would pass this parameter by. The graph cannot.
        kept = [parameter, *(each for each in slot.state.values() if isinstance(each, Tensor))]
        self._to_restore += [(each, each.clone()) for each in kept]
        return torch.zeros_like(grad, memory_format=torch.contiguous_format)

    def undo_unwanted_updates(self) -> None:
        while self._to_restore:
            tensor, before = self._to_restore.pop()
            tensor.detach().copy_(before)


def _checked(result: Tensor | None, grad: Tensor) -> Tensor:
    if result is not None and (result.shape, result.dtype, result.device) != (grad.shape, grad.dtype, grad.device):
        raise RuntimeError("a gradient hook changed the gradient's shape, type or device")
    return grad if result is None else result
