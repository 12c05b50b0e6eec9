"""Walks and rebuilds batches and outputs, whatever holds their tensors.

torch's pytree does not serve: it cannot open an unregistered dataclass or a plain object, and TorchRec's flattening
leaves out what a jagged tensor has cached.

*Containers* are tuples, lists, mappings, dataclasses, namespaces, and objects with a `to` method, as TorchRec's are.
Any other object may lead to a whole data set, so a walk opens only `reach` of them, one inside the other.
"""

import copy
import enum
import functools
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

_VALUES = (Tensor, str, bytes, int, float, enum.Enum)
_NOT_DATA = (type, nn.Module, Optimizer, FunctionType, MethodType, ModuleType)
_per_class: Any = functools.lru_cache(maxsize=256)  # steps walk their batches, and class checks are slow
_is_one_of = _per_class(issubclass)


def members(value: Any) -> dict[Any, Any]:
    """What `value` holds, by index, key or attribute name."""
    kind = _kind_of(type(value))
    return dict(kind.members(value)) if kind else {}


def has_members(value: Any) -> bool:
    """Whether it is of a type that holds things. It may be empty."""
    return _kind_of(type(value)) is not None


def has_attributes(value: Any) -> bool:
    """Whether its members are attributes, rather than items."""
    kind = _kind_of(type(value))
    return kind is not None and kind.has_attributes


def is_container(value: Any) -> bool:
    kind = _kind_of(type(value))
    return kind is not None and kind.is_container


def rebuilt(value: Any, new_members: dict[Any, Any]) -> Any:
    """A shallow copy of `value` with other members."""
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))(new_members.values())
    if has_attributes(value):
        result = copy.copy(value)
        for name, member in new_members.items():
            object.__setattr__(result, name, member)  # a dataclass may be frozen
        return result
    result = copy.copy(value) if isinstance(value, dict) else {}
    for key, member in new_members.items():
        result[key] = member
    return result


def find(batch: Any, types: tuple[type, ...] = (), reach: int = 0) -> list[Any]:
    """The tensors, in order and each once. A part of one of `types` is listed in place of what it holds."""
    found: list[Any] = []
    _collect((batch,), types, reach, found, set())
    return found


def _collect(values: Any, types: tuple[type, ...], reach: int, found: list[Any], seen: set[int]) -> None:
    for value in values:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor) or _is_one_of(type(value), types):
            found.append(value)
        elif isinstance(value, tuple):
            _collect(value, types, reach, found, seen)
        elif (kind := _kind_of(type(value))) and (kind.is_container or reach):
            _collect(kind.members(value).values(), types, reach if kind.is_container else reach - 1, found, seen)


def map_tensors(apply: Callable[[Tensor], Tensor], batch: Any, reach: int = 0) -> Any:
    """Copies only what holds a tensor that was replaced. Parts that were shared stay shared."""
    return _mapped(batch, apply, reach, {})


def _mapped(value: Any, apply: Callable[[Tensor], Tensor], reach: int, done: dict[int, Any]) -> Any:
    if id(value) in done:
        return done[id(value)]
    done[id(value)] = value  # in case it holds itself
    if isinstance(value, Tensor):
        done[id(value)] = apply(value)
    elif (kind := _kind_of(type(value))) and (kind.is_container or reach):
        old, reach = kind.members(value), reach if kind.is_container else reach - 1
        new = {key: _mapped(member, apply, reach, done) for key, member in old.items()}
        if any(new[key] is not member for key, member in old.items()):
            done[id(value)] = rebuilt(value, new)
    return done[id(value)]


class _Kind(NamedTuple):
    members: Callable[[Any], dict[Any, Any]]
    has_attributes: bool = False
    is_container: bool = True


@_per_class
def _kind_of(cls: type) -> _Kind | None:
    if issubclass(cls, (*_VALUES, *_NOT_DATA)):
        return None
    if issubclass(cls, list | tuple):
        return _Kind(lambda sequence: dict(enumerate(sequence)))
    slots = [name for base in reversed(cls.__mro__) for name in _slots_of(base)]
    # A mapping of the user's own is opened by its attributes, so that a copy keeps its class.
    if issubclass(cls, dict) or not (slots or cls.__dictoffset__):
        return _Kind(dict) if issubclass(cls, Mapping) else None

    def attributes(value: Any) -> dict[Any, Any]:
        filled = {name: getattr(value, name) for name in slots if hasattr(value, name)}
        return filled | getattr(value, "__dict__", {})

    is_container = issubclass(cls, Mapping | SimpleNamespace) or is_dataclass(cls) or hasattr(cls, "to")
    return _Kind(attributes if slots else vars, has_attributes=True, is_container=is_container)


def _slots_of(cls: type) -> list[str]:
    names = vars(cls).get("__slots__", ())
    return [name for name in ([names] if isinstance(names, str) else names) if not name.startswith("__")]
