"""How a sharded collection's input follows from the arguments of a call."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from compilepath.errors import InvalidBatchError


class LayoutChanged(InvalidBatchError):
    """The arguments are not laid out as they were when the sources were found."""


class Preprocessed(NamedTuple):
    """One call of a preprocessing module, made ahead of the graph."""

    module: nn.Module
    args: list[Any]
    kwargs: dict[str, Any]
    value: Any


class ModelCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: dict[str, Preprocessed]  # by the text of their sources


@dataclass(frozen=True)
class Source:
    text: str  # the same on every rank that found the same source
    follow: Callable[[ModelCall], Any] = field(compare=False)


ARGS = Source("args", lambda call: call.args)
KWARGS = Source("kwargs", lambda call: call.kwargs)


def constant(value: Any) -> Source:
    return Source(repr(value), lambda _: value)


def member(owner: Source, key: Any, is_attribute: bool) -> Source:
    text = f"{owner.text}.{key}" if is_attribute else f"{owner.text}[{key!r}]"

    def follow(call: ModelCall) -> Any:
        value = owner.follow(call)
        try:
            return getattr(value, key) if is_attribute else value[key]
        except (AttributeError, LookupError, TypeError):
            raise LayoutChanged(f"the batch has no {text}") from None

    return Source(text, follow)


def container(kind: type, items: dict[Any, Source]) -> Source:
    """A list, tuple or dict that the model builds."""

    def follow(call: ModelCall) -> Any:
        values = {key: item.follow(call) for key, item in items.items()}
        return values if kind is dict else kind(values.values())

    texts = (f"{key!r}: {item.text}" if kind is dict else item.text for key, item in items.items())
    return Source(f"{kind.__name__}({', '.join(texts)})", follow)


def result_of(name: str, module: nn.Module, args: Source, kwargs: Source) -> Source:
    text = f"{name}(*{args.text}, **{kwargs.text})"

    def follow(call: ModelCall) -> Any:
        if text not in call.results:
            given, named = args.follow(call), kwargs.follow(call)
            # Not `module(...)`: its hooks run in the graph, around this result.
            call.results[text] = Preprocessed(module, given, named, module.forward(*given, **named))
        return call.results[text].value

    return Source(text, follow)
