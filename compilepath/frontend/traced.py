"""What adapters' stand-in methods share. All of it runs inside a trace."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from compilepath._compat.int_lists import as_tensor
from compilepath._compat.tracing import graph_break, read_outside, while_tracing
from compilepath.embedding.keys import KeyOrder
from compilepath.errors import warn_slow
from compilepath.frontend.module_lookup import ModuleSpec
from compilepath.frontend.shim import tracing_kernels

_explained: "WeakSet[Any]" = WeakSet()  # of the modules that have no lookup to note it in


class Strides(list[list[int]]):
    """Batch sizes per key and rank. It remembers its tensor, so that passing it on reads no size."""

    tensor: Tensor


def strides_tensor(strides: list[list[int]]) -> Tensor:
    return strides.tensor if isinstance(strides, Strides) else as_tensor(strides)


def spec_of(module: Any) -> ModuleSpec:
    known = read_outside(module, ("_compilepath", (tracing_kernels(),), "spec"))
    return ModuleSpec("a table module was created inside the compiled code") if known is None else ModuleSpec(*known)


def handle_of(module: Any, spec: ModuleSpec) -> Tensor:
    handle = read_outside(module, ("_compilepath", (tracing_kernels(),), "handle"))
    return handle if spec.trainable else handle.detach()


def run_eagerly(reason: str, original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    while_tracing(_explain, module, tracing_kernels(), reason)
    graph_break(msg=reason)
    return _untraced_call(original, module, *args, **kwargs)


def constant_token(keys: tuple[str, ...], inverse_keys: tuple[str, ...] = ()) -> Tensor:
    return torch.full((1,), _pinned(keys, inverse_keys), device="cpu")


def _explain(module: Any, choice: str, reason: str) -> None:
    if hasattr(module, "_compilepath"):
        lookup = module._compilepath[choice]
        explained, lookup.explained = lookup.explained, True
    else:
        explained = module in _explained
        _explained.add(module)
    if not explained:
        warn_slow(f"{reason}.")


@torch.compiler.disable
def _untraced_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@torch.compiler.assume_constant_result
def _pinned(keys: tuple[str, ...], inverse_keys: tuple[str, ...]) -> int:
    return KeyOrder.of(keys, inverse_keys).pin()
