"""Averages the gradients of the parameters that every rank has a copy of."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from compilepath._compat import distributed
from compilepath._compat.modules import attached_optimizers
from compilepath.distributed.all_to_all import Ranks

_BUCKET_BYTES = 25 * 2**20  # as `DistributedDataParallel`


class Replicas:
    """`parameters` stand in the same order on all ranks."""

    def __init__(self, parameters: Sequence[Tensor], ranks: Ranks) -> None:
        self._parameters, self._ranks = parameters, ranks
        self._places = {id(parameter): place for place, parameter in enumerate(parameters)}

    def __contains__(self, parameter: Tensor) -> bool:
        return self._ranks.size > 1 and id(parameter) in self._places

    def average(self, parameters: Sequence[Tensor], grads: Sequence[Any]) -> list[Any]:
        buckets = self._buckets(parameters)
        sums = [
            distributed.all_reduce(
                torch.cat([grads[index].reshape(-1) for index in bucket]) / self._ranks.size,
                "sum",
                self._ranks.group.group_name,
            )
            for bucket in buckets
        ]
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
