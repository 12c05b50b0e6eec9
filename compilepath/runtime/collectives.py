"""Leaves collectives out of a recording.

Recorded, they would bind the ranks to record and replay in step. Between two graphs they are the calls that a rank
without a recording makes, on any backend.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from compilepath._compat import distributed
from compilepath._compat.cuda_graphs import DispatchMode
from compilepath.embedding.ops.exchange import exchange, splits_of
from compilepath.runtime.cuda_graphs import outside


def _all_to_all(sent: Tensor, arriving: list[int], leaving: list[int], group: Any) -> Tensor:
    received = sent.new_empty((sum(arriving), *sent.shape[1:]))
    group = distributed.group_named(group)
    outside(functools.partial(dist.all_to_all_single, received, sent, arriving, leaving, group))
    return received


def _all_reduce_in_place(tensor: Tensor, *arguments: Any) -> Tensor:
    outside(lambda: distributed.wait(distributed.all_reduce_in_place(tensor, *arguments)))
    return tensor


STAND_INS: dict[Any, Callable[..., Tensor]] = {
    distributed.all_to_all: _all_to_all,
    exchange: lambda sent, _, ticket, returning, group: _all_to_all(sent, *splits_of(ticket, returning), group),
    distributed.all_reduce_in_place: _all_reduce_in_place,
    distributed.all_reduce: lambda tensor, *arguments: _all_reduce_in_place(tensor.clone(), *arguments),
    distributed.wait: lambda tensor: tensor,  # each of the others has made the stream wait
}


class CollectivesOutside(DispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in operator.namespace and operator not in STAND_INS:
            raise RuntimeError(f"{operator} cannot be replayed")
        return STAND_INS.get(operator, operator)(*args, **(kwargs or {}))
