"""Finds the sizes that vary from batch to batch in a call's arguments."""

from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

Dims = list[tuple[Tensor, int]]

# Filled by adapters: batch types whose varying sizes are not simply each tensor's first.
BATCH_TYPES: dict[type, Callable[[Any], Dims]] = {}

_NOT_DATA = (str, bytes, int, float, type, nn.Module, Optimizer, FunctionType, MethodType, ModuleType)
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
        elif depth and value is not None and not isinstance(value, _NOT_DATA) and id(value) not in seen:
            seen.add(id(value))
            known = next((read for cls, read in BATCH_TYPES.items() if isinstance(value, cls)), None)
            if known is None:
                _collect(_members(value), dims, seen, depth - 1)
            else:
                dims += known(value)


def _members(value: object) -> Iterable[object]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return value.values()
    slots = (getattr(value, name, None) for name in getattr(value, "__slots__", ()))
    return [*getattr(value, "__dict__", {}).values(), *slots]
