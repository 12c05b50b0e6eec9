"""Sharded models: the id exchange ahead of the graph, and the collectives inside it."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor, nn


class Exchange(Protocol):
    """One call's ids, on their way to the ranks that hold their tables. The call runs inside `with exchange`."""

    def advance(self) -> None: ...

    def __enter__(self) -> Any: ...

    def __exit__(self, *error: object) -> None: ...


class ShardedModel(Protocol):
    module: nn.Module

    def start(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Exchange: ...

    def average(self, parameters: Sequence[Tensor], grads: Sequence[Any]) -> list[Any]: ...


def sharded_model(model: nn.Module) -> ShardedModel | None:
    return None
