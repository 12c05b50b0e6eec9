"""Finds the sizes that vary from batch to batch in a call's arguments."""

import functools
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

Dims = list[tuple[Tensor, int]]

# Filled by adapters: batch types whose varying sizes are not simply each tensor's first.
BATCH_TYPES: dict[type, Callable[[Any], Dims]] = {}

_NOT_DATA = (type(None), str, bytes, int, float, type, nn.Module, Optimizer, FunctionType, MethodType, ModuleType)
_DEEPEST = 6


def varying_dims(arguments: Iterable[object]) -> Dims:
    dims: Dims = []
    _collect(arguments, dims, set(), _DEEPEST)
    return dims


def _collect(values: Iterable[object], dims: Dims, seen: set[int], depth: int) -> None:
    for value in values:
        if isinstance(value, Tensor):
            if value.dim() and not isinstance(value, nn.Parameter):
                dims.append((value, 0))
        elif depth and id(value) not in seen:
            seen.add(id(value))
            members, read = _readers(type(value), len(BATCH_TYPES))  # type: ignore[arg-type]
            if read is not None:
                dims += read(value)
            elif members is not None:
                _collect(members(value), dims, seen, depth - 1)


@functools.lru_cache(maxsize=256)
def _readers(
    cls: type, known_types: int
) -> tuple[Callable[[Any], Iterable[object]] | None, Callable[[Any], Dims] | None]:
    """How to list an object's members, or else its varying sizes. `known_types` outdates the cache."""
    if issubclass(cls, _NOT_DATA):
        return None, None
    read = next((read for known, read in BATCH_TYPES.items() if issubclass(cls, known)), None)
    return iter if issubclass(cls, list | tuple) else _values if issubclass(cls, Mapping) else _attributes, read


def _values(mapping: Mapping[object, object]) -> Iterable[object]:
    return mapping.values()


def _attributes(value: object) -> Iterable[object]:
    slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    return [*getattr(value, "__dict__", {}).values(), *slots]
