"""A model under plain `DistributedDataParallel`. Implements `ShardedModel`, with every parameter replicated."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from compilepath._compat import distributed
from compilepath.distributed import data_parallel
from compilepath.distributed.ranks import Ranks


class Replicated:
    """The step calls the wrapped module, and averages the gradients in its graph."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        group = wrapper.process_group
        self._ranks = Ranks(group, group.size(), group.rank(), wrapper.device)
        self._wrapper, self._failure = wrapper, data_parallel.LoneFailure(self._ranks)
        self._replicas = data_parallel.Replicas(distributed.reduced_parameters(wrapper), self._ranks)

    @property
    def needs_eager(self) -> str:
        option = distributed.option_needing_reducer(self._wrapper)
        return option and f"DistributedDataParallel's own code must serve {option}"

    def start(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], arrived: Any = None
    ) -> "_Call":
        self._failure.require_none()
        if self._wrapper.device_ids:
            (args, *_), (kwargs, *_) = self._wrapper.to_kwargs(args, kwargs, self._wrapper.device_ids[0])
        return _Call(self._wrapper, (args, kwargs))

    def is_replicated(self, parameter: Tensor) -> bool:
        return parameter in self._replicas

    def average(self, parameters: Sequence[Tensor], grads: Sequence[Any]) -> list[Any]:
        return self._replicas.average(parameters, grads)

    def finish_backward(self) -> None:
        if not self.needs_eager:
            self._replicas.finish_backward()

    def note_failure(self, error: BaseException) -> None:
        if self._ranks.size > 1:
            self._failure.note(error)


class _Call(ExitStack):
    """Does what the wrapper's `forward` does around its module, but for the reduction."""

    def __init__(self, wrapper: DistributedDataParallel, arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> None:
        super().__init__()
        self._wrapper, self.arguments = wrapper, arguments

    def advance(self) -> None:
        """No ids travel."""

    def __enter__(self) -> "_Call":
        wrapper = self._wrapper
        if not distributed.option_needing_reducer(wrapper):
            if wrapper.will_sync_module_buffers():
                distributed.broadcast_buffers(wrapper)
            wrapper.require_forward_param_sync = wrapper.training and torch.is_grad_enabled()
            self.enter_context(data_parallel.bypassed(wrapper))
        return self
