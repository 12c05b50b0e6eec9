"""Averages the gradients of the parameters that every rank has a copy of.

Meanwhile `DistributedDataParallel` is taken off them. Compiled autograd refuses its hooks. And it would count a
backward pass that it had no part in, then wait for as many in each of its own steps, and average nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from compilepath._compat import distributed
from compilepath._compat.modules import attached_optimizers
from compilepath._compat.patches import swapped
from compilepath.distributed.ranks import Ranks

_BUCKET_BYTES = 25 * 2**20  # as `DistributedDataParallel`
_suspended: "WeakKeyDictionary[nn.Module, Any]" = WeakKeyDictionary()


def suspend(wrapper: nn.Module) -> None:
    """Until it is next called with gradients on."""
    if wrapper not in _suspended:
        distributed.detach_reducer(wrapper)
        _hide_buckets(wrapper)
        _suspended[wrapper] = wrapper.register_forward_pre_hook(_resume)


@contextmanager
def bypassed(wrapper: Any) -> Iterator[None]:
    """Meanwhile, a call of the wrapper only calls its module."""
    suspend(wrapper)
    _suspended[wrapper].remove()
    try:
        with swapped(wrapper, "forward", wrapper.module.__call__):
            yield
    finally:
        _suspended[wrapper] = wrapper.register_forward_pre_hook(_resume)


def stand_by(wrapper: nn.Module) -> None:
    """Before a compiled forward pass whose gradients the wrapper will average."""
    _resume(wrapper)
    _hide_buckets(wrapper)


def _hide_buckets(wrapper: nn.Module) -> None:
    """Dynamo fails to guard a parameter whose `.grad` is a view. An alias serves the reducer as well."""
    for parameter in distributed.reduced_parameters(wrapper):
        if parameter.grad is not None and not parameter.grad.requires_grad:
            parameter.grad = parameter.grad.detach()


def _resume(wrapper: nn.Module, *_: Any) -> None:
    if wrapper in _suspended and torch.is_grad_enabled():
        _suspended.pop(wrapper).remove()
        distributed.renew_reducer(wrapper)


class LoneFailure:
    """After a step that this rank alone left early, its next collectives would pair with the others' last ones."""

    def __init__(self, ranks: Ranks) -> None:
        self._rank, self._cause = ranks.own, ""

    def note(self, error: BaseException) -> None:
        self._cause = f"{type(error).__name__}: {error}"

    def require_none(self) -> None:
        if self._cause:
            raise RuntimeError(
                f"rank {self._rank} left a step early, so the ranks may be out of step; restart from a checkpoint. "
                f"The cause was {self._cause}"
            )


class Replicas:
    """`parameters` stand in the same order on all ranks."""

    def __init__(self, parameters: Sequence[Tensor], ranks: Ranks) -> None:
        self._parameters, self._ranks = parameters, ranks
        self._places = {id(parameter): place for place, parameter in enumerate(parameters)}

    def __contains__(self, parameter: Tensor) -> bool:
        return self._ranks.size > 1 and id(parameter) in self._places

    def average(self, parameters: Sequence[Tensor], grads: Sequence[Any]) -> list[Any]:
        buckets = self._buckets(parameters)
        sums = []
        for bucket in buckets:
            share = torch.cat([grads[index].reshape(-1) for index in bucket]) / self._ranks.size
            sums.append(distributed.all_reduce(share, "sum", self._ranks.group.group_name))
        averaged = list(grads)
        for bucket, pending in zip(buckets, sums):
            parts = distributed.wait(pending).split([parameters[index].numel() for index in bucket])
            for place, index in enumerate(bucket):
                averaged[index] = parts[place].view(tuple(parameters[index].shape))
        return averaged

    def _buckets(self, parameters: Sequence[Tensor]) -> list[list[int]]:
        """Graphs differ between ranks, so the order comes from the model."""
        buckets: list[list[int]] = []
        filling: dict[torch.dtype, tuple[list[int], int]] = {}
        for _, index in sorted((self._places[id(p)], index) for index, p in enumerate(parameters) if p in self):
            parameter = parameters[index]
            bucket, size = filling.get(parameter.dtype, ([], _BUCKET_BYTES))
            if size >= _BUCKET_BYTES:
                bucket, size = [], 0
                buckets.append(bucket)
            bucket.append(index)
            filling[parameter.dtype] = (bucket, size + parameter.nbytes)
        return buckets

    @torch.no_grad()
    def finish_backward(self) -> None:
        grads = [(parameter, parameter.grad) for parameter in self._parameters if parameter.grad is not None]
        dense = [(parameter, grad) for parameter, grad in grads if not grad.is_sparse]
        for (_, grad), mean in zip(dense, self.average([p for p, _ in dense], [grad for _, grad in dense])):
            if mean is not grad:
                grad.copy_(mean)
        for parameter, grad in grads:
            if grad.is_sparse and parameter in self:
                parameter.grad = grad.coalesce() / self._ranks.size
                dist.all_reduce(parameter.grad, group=self._ranks.group)
            # `DistributedDataParallel` has taken these optimizers off their hooks, to step them after its all-reduce.
            if attached := attached_optimizers(parameter):
                for optimizer in attached:
                    optimizer.step()
                parameter.grad = None
