"""`compilepath.compile`: a compiled model or function for the user's own loop."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from torch import nn

from compilepath import distributed
from compilepath.graph.entry import Entry
from compilepath.graph.forward import ForwardBackend
from compilepath.graph.settings import Settings

Compilable = TypeVar("Compilable", bound=Callable[..., Any])


@overload
def compile(
    model: Compilable,
    *,
    kernels: str = ...,
    fullgraph: bool = ...,
    dynamic: bool | None = ...,
    mode: str | None = ...,
    options: dict[str, Any] | None = ...,
) -> Compilable: ...


@overload
def compile(
    *,
    kernels: str = ...,
    fullgraph: bool = ...,
    dynamic: bool | None = ...,
    mode: str | None = ...,
    options: dict[str, Any] | None = ...,
) -> Callable[[Compilable], Compilable]: ...


def compile(
    model: Any = None,
    *,
    kernels: str = "auto",
    fullgraph: bool = False,
    dynamic: bool | None = None,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """Compiles a module, a module class, a function or a method, once for every batch size.

    A compiled module has the class, parameters, attributes and `state_dict` keys of `model`, which itself stays
    eager. `fullgraph`, `dynamic`, `mode` and `options` are `torch.compile`'s.
    """
    settings = Settings.parse(kernels, mode, options)

    def apply(target: Any) -> Any:
        if isinstance(target, nn.Module):
            return _compile_module(eager_module(target), settings, fullgraph, dynamic)
        if isinstance(target, type) and issubclass(target, nn.Module):
            target.forward = apply(target.forward)  # type: ignore[method-assign]
            return target
        if isinstance(target, type) or not callable(target):
            raise TypeError(f"compilepath.compile takes a module or a function, not {target!r}")
        return _compile_function(target, Entry(target, ForwardBackend(settings), fullgraph, dynamic))

    return apply if model is None else apply(model)


def eager_module(model: Any) -> Any:
    """The module behind a compiled one."""
    return model._compilepath_eager if hasattr(type(model), "_compilepath_eager") else model


def _compile_function(function: Callable[..., Any], entry: Entry) -> Callable[..., Any]:
    distributed.install()

    @functools.wraps(function)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if torch.compiler.is_compiling() else entry(*args, **kwargs)

    return compiled


def _compile_module(model: nn.Module, settings: Settings, fullgraph: bool, dynamic: bool | None) -> nn.Module:
    twin: Any = object.__new__(_twin_class(type(model)))  # type: ignore[arg-type]
    # One dict for both: there is a single set of parameters, hooks and flags, whichever of the two is asked.
    object.__setattr__(twin, "__dict__", vars(model))
    object.__setattr__(twin, "_compilepath_eager", model)
    object.__setattr__(twin, "_compilepath_arguments", (settings, fullgraph, dynamic))
    object.__setattr__(twin, "_compilepath_entry", _entry_for(model, settings, fullgraph, dynamic))
    return twin


def _entry_for(model: nn.Module, settings: Settings, fullgraph: bool, dynamic: bool | None) -> Callable[..., Any]:
    entry = Entry(model, ForwardBackend(settings), fullgraph, dynamic)
    sharded = distributed.sharded_model(model, settings.kernels)
    return entry if sharded is None else lambda *args, **kwargs: sharded.call(entry, args, kwargs)


@functools.cache
def _twin_class(base: type) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._compilepath_eager(*args, **kwargs)
        return self._compilepath_entry(*args, **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _compile_module, (self._compilepath_eager, *self._compilepath_arguments)

    namespace = {
        "__slots__": ("_compilepath_eager", "_compilepath_arguments", "_compilepath_entry"),
        "__call__": call,
        "forward": functools.wraps(base.forward)(call),  # type: ignore[attr-defined]
        "__reduce_ex__": reduce,
        "__module__": base.__module__,
    }
    return type(base)(base.__name__, (base,), namespace)  # type: ignore[misc]
