"""Swaps a foreign method for a traceable one, only while Dynamo traces for compilepath or `export` traces."""

import functools
import inspect
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from compilepath._compat.patches import patch
from compilepath._compat.tracing import active_backend, untraced

REDIRECTED: dict[type, set[str]] = {}  # each adapted class, with the methods that have a stand-in
KEPT_EAGER: dict[type, str] = {}  # classes whose stand-in only leaves the graph, and why
# Set while this thread exports: the function that refuses a later write to the tensors it is given.
EXPORTING: ContextVar[Callable[..., None] | None] = ContextVar("exporting", default=None)


@untraced
def is_exporting() -> bool:
    return not torch.compiler.is_dynamo_compiling() and EXPORTING.get() is not None


def forbid_writes(*tensors: torch.Tensor | None) -> None:
    """For a batch whose features export cuts out later, as copies, where eager has views."""
    if is_exporting() and (watch := EXPORTING.get()):
        watch(*tensors)


@torch.compiler.assume_constant_result
def tracing_kernels() -> str | None:
    """The `kernels` choice of the compilation in progress, or None if it is another backend's."""
    if EXPORTING.get():
        return None
    backend, keywords = active_backend()
    default = getattr(backend, "compilepath_kernels", None)
    return default and (keywords.get("options") or {}).get("kernels", default)


@untraced
def _whole_or_original(traced: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Dynamo inlines this. After a graph break inside `traced` it runs as it stands, so no half of `traced` does."""
    if torch.compiler.is_dynamo_compiling() or EXPORTING.get():
        return traced(original, *args, **kwargs)
    return original(*args, **kwargs)


def redirect(cls: type, name: str, traced: Callable[..., Any], when: Callable[[Any], bool] | None = None) -> None:
    """`traced(original, ...)` runs in place of the method. Eager code and other backends get the original.

    For an instance that `when` rejects, the original is traced.
    """
    original, is_static = getattr(cls, name), isinstance(inspect.getattr_static(cls, name), staticmethod)
    is_tracing, is_ours, run = torch.compiler.is_dynamo_compiling, tracing_kernels, _whole_or_original
    in_export = EXPORTING.get
    REDIRECTED.setdefault(cls, set()).add(name)

    def shim(*args: Any, **kwargs: Any) -> Any:
        if (is_ours() if is_tracing() else in_export()) and (when is None or when(args[0] if args else None)):
            return run(traced, original, *args, **kwargs)
        return original(*args, **kwargs)

    # TorchScript reads the original's source but looks names up in the shim's globals, so they must be the same.
    # Dynamo caches by code object, so each shim needs its own.
    code = shim.__code__.replace(co_name=name)
    function = types.FunctionType(code, original.__globals__, name, None, shim.__closure__)
    functools.update_wrapper(function, original)
    patch(cls, name, staticmethod(function) if is_static else function, "a trace needs a stand-in for it")


def expose(cls: type, read: Callable[[Any], Any], name: str = "_compilepath") -> None:
    """Gives instances an attribute for `read_outside`. They store nothing, so copies stay clean."""
    patch(cls, name, property(untraced(read)), "guards reach our description of an instance through it")
    hidden = [*getattr(cls, "__jit_unused_properties__", ()), name]
    patch(cls, "__jit_unused_properties__", hidden, "TorchScript would try to compile that property")
