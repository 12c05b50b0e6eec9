"""Swaps a foreign method for a traceable one, only while Dynamo traces for compilepath."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from compilepath._compat.tracing import active_backend, untraced

REDIRECTED: dict[type, set[str]] = {}  # each adapted class, with the methods that have a stand-in
KEPT_EAGER: dict[type, str] = {}  # classes whose stand-in only leaves the graph, and why


@torch.compiler.assume_constant_result
def tracing_kernels() -> str | None:
    """The `kernels` choice of the compilation in progress, or None if it is another backend's."""
    backend, keywords = active_backend()
    default = getattr(backend, "compilepath_kernels", None)
    return default and (keywords.get("options") or {}).get("kernels", default)


@untraced
def _whole_or_original(traced: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Dynamo inlines this. After a graph break inside `traced` it runs as it stands, so no half of `traced` does."""
    if torch.compiler.is_dynamo_compiling():
        return traced(original, *args, **kwargs)
    return original(*args, **kwargs)


def redirect(cls: type, name: str, traced: Callable[..., Any], when: Callable[[Any], bool] | None = None) -> None:
    """`traced(original, ...)` runs in place of the method. Eager code and other backends get the original.

    For an instance that `when` rejects, Dynamo traces the original.
    """
    original, is_static = getattr(cls, name), isinstance(inspect.getattr_static(cls, name), staticmethod)
    is_tracing, is_ours, run = torch.compiler.is_dynamo_compiling, tracing_kernels, _whole_or_original
    REDIRECTED.setdefault(cls, set()).add(name)

    def shim(*args: Any, **kwargs: Any) -> Any:
        if is_tracing() and is_ours() and (when is None or when(args[0])):
            return run(traced, original, *args, **kwargs)
        return original(*args, **kwargs)

    # TorchScript reads the original's source but looks names up in the shim's globals, so they must be the same.
    # Dynamo caches by code object, so each shim needs its own.
    code = shim.__code__.replace(co_name=name)
    function = types.FunctionType(code, original.__globals__, name, None, shim.__closure__)
    functools.update_wrapper(function, original)
    setattr(cls, name, staticmethod(function) if is_static else function)


def expose(cls: type, read: Callable[[Any], Any]) -> None:
    """Gives instances a `_compilepath` attribute for `read_outside`. They store nothing, so copies stay clean."""
    prop = property(untraced(read))
    cls._compilepath = prop  # type: ignore[attr-defined]
    cls.__jit_unused_properties__ = [*getattr(cls, "__jit_unused_properties__", ()), "_compilepath"]  # type: ignore[attr-defined]
