"""How a sharded collection's input follows from the arguments of a call."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn


class Lost(Exception):
    """The arguments are not laid out as the steps expect."""


class Result(NamedTuple):
    """One call of a preprocessing module, made ahead of the graph."""

    module: nn.Module
    args: list[Any]
    kwargs: dict[str, Any]
    value: Any


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: dict["Preprocess", Result]


class Step:
    """Its text is the same on every rank that found the same steps."""

    def follow(self, call: Call) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Arguments(Step):
    kind: str  # "args" or "kwargs"

    def follow(self, call: Call) -> Any:
        return getattr(call, self.kind)

    def __str__(self) -> str:
        return self.kind


@dataclass(frozen=True)
class Member(Step):
    """An attribute, an index or a key."""

    owner: Step
    key: Any
    is_attribute: bool

    def follow(self, call: Call) -> Any:
        owner = self.owner.follow(call)
        try:
            return getattr(owner, self.key) if self.is_attribute else owner[self.key]
        except (AttributeError, LookupError, TypeError):
            raise Lost(f"the batch has no {self}") from None

    def __str__(self) -> str:
        return f"{self.owner}.{self.key}" if self.is_attribute else f"{self.owner}[{self.key!r}]"


@dataclass(frozen=True)
class Constant(Step):
    value: Any

    def follow(self, call: Call) -> Any:
        return self.value

    def __str__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class Container(Step):
    """A list, tuple or dict that the model builds."""

    kind: type
    items: dict[Any, Step]

    def follow(self, call: Call) -> Any:
        values = {key: step.follow(call) for key, step in self.items.items()}
        return values if self.kind is dict else self.kind(values.values())

    def __str__(self) -> str:
        items = (f"{key!r}: {step}" if self.kind is dict else str(step) for key, step in self.items.items())
        return f"{self.kind.__name__}({', '.join(items)})"


@dataclass(eq=False)
class Preprocess(Step):
    name: str
    module: nn.Module = field(repr=False)
    args: Step
    kwargs: Step

    def follow(self, call: Call) -> Any:
        if self not in call.results:
            args, kwargs = self.args.follow(call), self.kwargs.follow(call)
            # Not `module(...)`: its hooks run in the graph, around this result.
            call.results[self] = Result(self.module, args, kwargs, self.module.forward(*args, **kwargs))
        return call.results[self].value

    def __str__(self) -> str:
        return f"{self.name}(*{self.args}, **{self.kwargs})"
