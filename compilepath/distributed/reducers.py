"""Takes a `DistributedDataParallel` off its parameters while steps average their gradients, and puts it back.

Compiled autograd refuses its hooks. And it would count a backward pass that it had no part in, then wait for as many
in each of its own steps, and average nothing.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from compilepath._compat import distributed

_suspended: "WeakKeyDictionary[nn.Module, Any]" = WeakKeyDictionary()


def suspend(wrapper: nn.Module) -> None:
    """Until it is next called with gradients on."""
    if wrapper not in _suspended:
        distributed.detach_reducer(wrapper)
        _hide_buckets(wrapper)
        _suspended[wrapper] = wrapper.register_forward_pre_hook(resume)


def stand_by(wrapper: nn.Module) -> None:
    """Before a compiled forward pass whose gradients the wrapper will average."""
    resume(wrapper)
    _hide_buckets(wrapper)


def _hide_buckets(wrapper: nn.Module) -> None:
    """Dynamo fails to guard a parameter whose `.grad` is a view. An alias serves the reducer as well."""
    for parameter in distributed.reduced_parameters(wrapper):
        if parameter.grad is not None and not parameter.grad.requires_grad:
            parameter.grad = parameter.grad.detach()


def resume(wrapper: nn.Module, *_: Any) -> None:
    if wrapper in _suspended and torch.is_grad_enabled():
        _suspended.pop(wrapper).remove()
        distributed.renew_reducer(wrapper)
