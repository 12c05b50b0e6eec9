"""Sharded models: the id exchange ahead of the graph, and the collectives inside it."""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from compilepath.distributed.streams import Event


class Exchange(Protocol):
    """One call's ids, on their way to the ranks that hold their tables. The call runs inside `with exchange`."""

    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # for the call; on the device, if they were given on the host

    def advance(self) -> None: ...

    def __enter__(self) -> Any: ...

    def __exit__(self, *error: Any) -> None: ...


class ShardedModel(Protocol):
    """All ranks must make the same calls on it, and on its exchanges, in the same order."""

    module: nn.Module  # inside `with exchange`, calling it goes through no `DistributedDataParallel`

    def start(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], arrived: Event = None
    ) -> Exchange:
        """Begins the exchange for `forward(*args, **kwargs)`, which calls `module`.

        `arrived` follows the copy of the arguments to the device. Without it, they follow the current stream's work.
        """

    def is_replicated(self, parameter: Tensor) -> bool:
        """Whether other ranks hold copies of it, so that its gradient must be averaged."""

    def average(self, parameters: Sequence[Tensor], grads: Sequence[Any]) -> list[Any]:
        """The gradients, tensors or `fx.Proxy`s, with those of replicated parameters averaged over the ranks."""

    def finish_backward(self) -> None:
        """After a backward pass outside the graph: averages each `.grad`, by the same collectives as `average`."""

    def note_failure(self, error: BaseException) -> None:
        """This rank alone has failed in a step, so any later call raises."""

    def call(
        self, eager: Callable[..., Any], compiled: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Runs the compiled form of `module`, or of its `forward`, whose backward pass the user runs."""


def install() -> None:
    """From then on, a sharded module in a trace is compiled, or runs TorchRec's code whole and says why."""
    if sys.modules.get("torchrec") is not None:
        importlib.import_module(f"{__name__}.lookup").install()


def sharded_model(model: nn.Module, kernels: str = "auto", replays: bool = False) -> ShardedModel | None:
    """None unless the model is a `DistributedModelParallel`, or holds one. `replays` keeps its sizes steady."""
    library = sys.modules.get("torchrec.distributed.model_parallel")
    if library is None or not isinstance(model, nn.Module):
        return None
    wrappers = [module for module in model.modules() if isinstance(module, library.DistributedModelParallel)]
    if not wrappers:
        return None
    from compilepath.distributed.model import Sharded

    install()
    return Sharded(model, wrappers, kernels, replays)
