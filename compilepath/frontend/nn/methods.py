"""Tells which methods of a module, besides `forward`, are worth compiling."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, cast

from torch import nn

from compilepath import batches
from compilepath._compat.modules import children_of, parameters_of

_OF_A_LOOP = {"backward", "manual_backward", "zero_grad", "train", "eval"}
_OF_A_PENALTY = re.compile("regulari|penalty|reg_loss")


def own_methods(cls: type) -> dict[str, Callable[..., Any]]:
    """The public ones that `nn.Module` lacks, other than those that run a loop of their own, as `fit` does."""
    names = (name for name in dir(cls) if not name.startswith("_") and not hasattr(nn.Module, name))
    methods = {name: function for name in names if (function := _plain_method(cls, name))}
    return {name: each for name, each in methods.items() if _OF_A_LOOP.isdisjoint(_names_reached(cls, each))}


def gains_by_compiling(module: nn.Module, method: Callable[..., Any], arguments: tuple[Any, Any]) -> bool:
    """Whether it gives a penalty on the weights, or is given a tensor and names a layer or a parameter.

    One that only calls the module gains nothing.
    """
    if not any(arguments):
        return bool(_OF_A_PENALTY.search(method.__name__))
    names = _names_reached(cast(type, type(module)), method)
    uses_layers = not (names.isdisjoint(children_of(module)) and names.isdisjoint(parameters_of(module)))
    return uses_layers and bool(batches.find(arguments))


def _plain_method(cls: type, name: str) -> Callable[..., Any] | None:
    function = inspect.getattr_static(cls, name, None)
    return function if inspect.isfunction(function) and not inspect.isgeneratorfunction(function) else None


@functools.cache
def _names_reached(cls: type, method: Callable[..., Any]) -> frozenset[str]:
    """By its code and that of the methods it names."""
    names, waiting = set[str](), [method]
    while waiting:
        for name in set(names_in(getattr(inspect.unwrap(waiting.pop()), "__code__", None))) - names:
            names.add(name)
            if (name == "forward" or not hasattr(nn.Module, name)) and (called := _plain_method(cls, name)):
                waiting.append(called)
    return frozenset(names)


def names_in(code: object) -> Iterator[str]:
    if isinstance(code, CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from names_in(constant)
