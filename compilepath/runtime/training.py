"""What all the graphs of one step share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from compilepath.compiler.settings import Settings
from compilepath.runtime.accumulation import Accumulation
from compilepath.runtime.loss_scaling import LossScaling
from compilepath.runtime.pending_checks import PendingChecks
from compilepath.runtime.replay import Recorder


class StartedBatch(Protocol):
    """One call's ids, on their way to the ranks that hold their tables. The call runs inside `with` it."""

    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # for the call; on the device, if they were given on the host

    def advance(self) -> None: ...

    def __enter__(self) -> Any: ...

    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> Any: ...


class ShardedModel(Protocol):
    """What `distributed` plugs into a step. All ranks must make the same calls on it, in the same order."""

    def start(
        self,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        arrived: "torch.cuda.Event | None" = None,
    ) -> StartedBatch:
        """Begins the input dist for `forward(*args, **kwargs)`.

        `arrived` follows the copy of the arguments to the device. Without it, they follow the current stream's work.
        """

    @property
    def needs_eager(self) -> str:
        """Why no graph can hold its backward pass, if so."""

    def is_replicated(self, parameter: Tensor) -> bool:
        """Whether other ranks hold copies of it, so that its gradient must be averaged."""

    def average(self, parameters: Sequence[Tensor], grads: Sequence[Any]) -> list[Any]:
        """The gradients, tensors or `fx.Proxy`s, with those of replicated parameters averaged over the ranks."""

    def finish_backward(self) -> None:
        """After a backward pass outside the graph: averages each `.grad`, by the same collectives as `average`."""

    def note_failure(self, error: BaseException) -> None:
        """This rank alone has failed in a step, so any later call raises."""


@dataclass(frozen=True)
class Training:
    model: nn.Module
    optimizers: Sequence[Optimizer]
    max_grad_norm: float | None
    accumulation: Accumulation
    settings: Settings
    sharded: ShardedModel | None = None
    scaling: LossScaling | None = None
    pending_checks: PendingChecks = field(default_factory=PendingChecks)
    recorder: Recorder = field(default_factory=Recorder)

    def is_replicated(self, parameter: Tensor) -> bool:
        return self.sharded is not None and self.sharded.is_replicated(parameter)
