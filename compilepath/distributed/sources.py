"""How a sharded collection's input follows from the arguments of a call."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn


class Lost(Exception):
    """The arguments are not laid out as the sources expect."""


class Preprocessed(NamedTuple):
    """One call of a preprocessing module, made ahead of the graph."""

    module: nn.Module
    args: list[Any]
    kwargs: dict[str, Any]
    value: Any


class ModelCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: dict["Preprocess", Preprocessed]


class Source:
    """Its text is the same on every rank that found the same sources."""

    def follow(self, call: ModelCall) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class CallArguments(Source):
    kind: str  # "args" or "kwargs"

    def follow(self, call: ModelCall) -> Any:
        return getattr(call, self.kind)

    def __str__(self) -> str:
        return self.kind


@dataclass(frozen=True)
class Member(Source):
    """An attribute, an index or a key."""

    owner: Source
    key: Any
    is_attribute: bool

    def follow(self, call: ModelCall) -> Any:
        owner = self.owner.follow(call)
        try:
            return getattr(owner, self.key) if self.is_attribute else owner[self.key]
        except (AttributeError, LookupError, TypeError):
            raise Lost(f"the batch has no {self}") from None

    def __str__(self) -> str:
        return f"{self.owner}.{self.key}" if self.is_attribute else f"{self.owner}[{self.key!r}]"


@dataclass(frozen=True)
class Constant(Source):
    value: Any

    def follow(self, call: ModelCall) -> Any:
        return self.value

    def __str__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class Container(Source):
    """A list, tuple or dict that the model builds."""

    kind: type
    items: dict[Any, Source]

    def follow(self, call: ModelCall) -> Any:
        values = {key: source.follow(call) for key, source in self.items.items()}
        return values if self.kind is dict else self.kind(values.values())

    def __str__(self) -> str:
        items = (f"{key!r}: {source}" if self.kind is dict else str(source) for key, source in self.items.items())
        return f"{self.kind.__name__}({', '.join(items)})"


@dataclass(eq=False)
class Preprocess(Source):
    name: str
    module: nn.Module = field(repr=False)
    args: Source
    kwargs: Source

    def follow(self, call: ModelCall) -> Any:
        if self not in call.results:
            args, kwargs = self.args.follow(call), self.kwargs.follow(call)
            # Not `module(...)`: its hooks run in the graph, around this result.
            call.results[self] = Preprocessed(self.module, args, kwargs, self.module.forward(*args, **kwargs))
        return call.results[self].value

    def __str__(self) -> str:
        return f"{self.name}(*{self.args}, **{self.kwargs})"
