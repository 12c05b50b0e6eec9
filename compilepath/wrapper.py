"""`compilepath.compile`: a compiled model or function for the user's own loop."""

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

import torch
from torch import nn

from compilepath import distributed
from compilepath.compiler.capture import CompiledFunction
from compilepath.compiler.settings import Settings
from compilepath.frontend.nn.methods import gains_by_compiling, own_methods
from compilepath.optim.user_step import watch_optimizers
from compilepath.runtime.forward import ForwardBackend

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
    """Compiles a model once for every batch size. Without `model`, it returns a decorator.

    A compiled module has the class, parameters, attributes and `state_dict` keys of `model`, which itself stays eager.
    Its public methods that run its layers on a batch, such as `calculate_loss`, are compiled too.

    Args:
        model: A module, a module class, a function or a method.
        kernels: For the tables: "auto", "cpp", "triton" or "fbgemm".
        fullgraph: Whether a graph break is an error.
        dynamic: As in `torch.compile`.
        mode: As in `torch.compile`.
        options: Inductor's, and `dense_kernels`.
    """
    settings = Settings.parse(kernels, mode, options)

    watch_optimizers()  # now, since the first backward pass may run inside `step`, in a closure

    def apply(target: Any) -> Any:
        if isinstance(target, nn.Module):
            twin = _compile_module(eager_module(target), settings, fullgraph, dynamic)
            twin._compilepath_methods.call  # noqa: B018 (a model that cannot be compiled is refused now)
            return twin
        if isinstance(target, type) and issubclass(target, nn.Module):
            target.forward = apply(target.forward)  # type: ignore[method-assign]
            return target
        if isinstance(target, type) or not callable(target):
            raise TypeError(f"compilepath.compile takes a module or a function, not {target!r}")
        return _compile_function(target, CompiledFunction(target, ForwardBackend(settings), fullgraph, dynamic))

    return apply if model is None else apply(model)


def eager_module(model: Any) -> Any:
    """The module behind a compiled one."""
    return getattr(model, "_compilepath_eager", model) if hasattr(type(model), "_compilepath_eager") else model


def _compile_function(function: Callable[..., Any], captured: CompiledFunction) -> Callable[..., Any]:
    distributed.install()

    @functools.wraps(function)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if torch.compiler.is_compiling() else captured(*args, **kwargs)

    return compiled


def _compile_module(model: nn.Module, settings: Settings, fullgraph: bool, dynamic: bool | None) -> Any:
    """Pickles name this function. It does not look into the model, which may be half unpickled."""
    twin: Any = object.__new__(_twin_class(type(model)))  # type: ignore[arg-type]
    # One dict for both: there is a single set of parameters, hooks and flags, whichever of the two is asked.
    object.__setattr__(twin, "__dict__", vars(model))
    object.__setattr__(twin, "_compilepath_eager", model)
    object.__setattr__(twin, "_compilepath_methods", _CompiledMethods(model, settings, fullgraph, dynamic))
    return twin


@dataclass(eq=False)
class _CompiledMethods:
    """The ways into a module. Trainers wrap `forward` and store the wrapper, which `call` then goes through."""

    model: nn.Module
    settings: Settings
    fullgraph: bool
    dynamic: bool | None
    _others: dict[str, Callable[..., Any]] = field(default_factory=dict)

    @functools.cached_property
    def call(self) -> Callable[..., Any]:
        return self._compiled(self.model)

    @functools.cached_property
    def forward(self) -> Callable[..., Any]:
        return self._compiled(types.MethodType(type(self.model).forward, self.model))

    def method(self, name: str) -> Callable[..., Any]:
        if name not in self._others:
            self._others[name] = self._compiled(types.MethodType(getattr(type(self.model), name), self.model))
        return self._others[name]

    @functools.cached_property
    def _sharded(self) -> "distributed.Sharded | None":
        return distributed.sharded_model(self.model, self.settings.kernels)

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        captured, sharded = (
            CompiledFunction(function, ForwardBackend(self.settings), self.fullgraph, self.dynamic),
            self._sharded,
        )
        return captured if sharded is None else lambda *args, **kwargs: sharded.call(function, captured, args, kwargs)


@functools.cache
def _twin_class(base: Any) -> type:
    """An instance that other code makes, as slicing an `nn.Sequential` does, has no eager module and acts as one."""

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        model = eager_module(self)
        if model is self or torch.compiler.is_compiling():
            return base.__call__(self, *args, **kwargs) if model is self else model(*args, **kwargs)
        return self._compilepath_methods.call(*args, **kwargs)

    @functools.wraps(base.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        model = eager_module(self)
        if model is self or torch.compiler.is_compiling():
            return base.forward(model, *args, **kwargs)
        return self._compilepath_methods.forward(*args, **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        if eager_module(self) is self:
            return object.__new__, (base,), vars(self)
        methods = self._compilepath_methods
        return _compile_module, (methods.model, methods.settings, methods.fullgraph, methods.dynamic)

    def other(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            model = eager_module(self)
            if model is self or torch.compiler.is_compiling():
                return function(model, *args, **kwargs)
            if not gains_by_compiling(model, function, (args, kwargs)):
                return function(self, *args, **kwargs)
            return self._compilepath_methods.method(name)(*args, **kwargs)

        return method

    namespace = {
        **{name: other(name, function) for name, function in own_methods(base).items()},
        "__slots__": ("_compilepath_eager", "_compilepath_methods"),
        "__call__": call,
        "forward": forward,
        "__reduce_ex__": reduce,
        "__module__": base.__module__,
    }
    return type(base)(base.__name__, (base,), namespace)
