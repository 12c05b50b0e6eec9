"""What adapters' stand-in methods share. All of it runs inside a trace, Dynamo's or export's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from compilepath._compat.int_lists import as_tensor
from compilepath._compat.tracing import fresh_number, graph_break, read_outside, while_tracing
from compilepath.embedding.batch import Bags, RawBags
from compilepath.embedding.keys import KeyOrder
from compilepath.embedding.ops.jagged import read_size
from compilepath.embedding.ops.lookup import check_bags, pool
from compilepath.errors import warn_slow
from compilepath.frontend.module_lookup import ModuleSpec
from compilepath.frontend.shim import is_exporting, tracing_kernels

PACKED = "packed_tables"  # where export's copy of a module keeps its tables
_explained: "WeakSet[Any]" = WeakSet()  # of the modules that have no lookup to note it in


class Strides(list[list[int]]):
    """Batch sizes per key and rank. It remembers its tensor, so that passing it on reads no size."""

    tensor: Tensor


class _DeferredRow(Sequence[int]):
    """Export cannot drop a symbol that nothing uses, so a key's sizes are read only if the model looks at them."""

    def __init__(self, tensor: Tensor, index: int) -> None:
        self._ranks = tensor.size(1)
        self._sizes = functools.cache(lambda: [read_size(size, "bags") for size in tensor[index].unbind()])

    def __len__(self) -> int:
        return self._ranks

    def __getitem__(self, rank: Any) -> Any:
        return self._sizes()[rank]


def strides_list(tensor: Tensor, keys: Sequence[str]) -> Strides:
    strides, ranks = Strides(), range(tensor.size(1))
    for index, key in enumerate(keys):
        if is_exporting():
            strides.append(_DeferredRow(tensor, index))  # type: ignore[arg-type]
        else:
            strides.append([read_size(tensor[index, rank], f"bags[{key}]") for rank in ranks])
    strides.tensor = tensor
    return strides


def strides_tensor(strides: list[list[int]]) -> Tensor:
    if isinstance(strides, Strides):
        return strides.tensor
    return as_tensor([list(row) for row in strides] if is_exporting() else strides)


def spec_of(module: Any) -> ModuleSpec:
    if is_exporting():
        packed = getattr(module, PACKED, None)
        return packed.spec if packed else ModuleSpec(f"{type(module).__name__} is no submodule of the exported model")
    known = read_outside(module, ("_compilepath", (tracing_kernels(),), "spec"))
    return ModuleSpec("a table module was created inside the compiled code") if known is None else ModuleSpec(*known)


def handle_of(module: Any, spec: ModuleSpec) -> Tensor:
    """What stands for the module's tables in one call of it."""
    if is_exporting():
        return getattr(module, PACKED).new_handle()
    handle = read_outside(module, ("_compilepath", (tracing_kernels(),), "handle"))
    return handle if spec.trainable else handle.detach()


def checked_bags(
    handle: Tensor, token: Tensor, raw: RawBags, samples: int, features: int, selection: list[int] | None = None
) -> Bags:
    """`token` stands for the batch's keys. `features` is the number that the module's layout has, or `selection`."""
    selected = () if selection is None else (None, selection)
    weights = None if raw.weights is None else raw.weights.detach()
    offsets, extents, _ = check_bags(
        handle.detach(), token, *raw._replace(weights=weights), samples, features, *selected
    )
    return Bags(raw.ids, offsets, extents, raw.weights, raw.inverse)


def pooled(handle: Tensor, bags: Bags, samples: int, dim: int) -> Tensor:
    """float32 [samples, dim]: every feature, side by side."""
    return pool(handle, *bags, [], [samples, dim], new_site())


def new_site() -> int:
    return 0 if is_exporting() else fresh_number()


def run_eagerly(reason: str, original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """Export has no graph to leave, and traces the original."""
    if is_exporting():
        return original(module, *args, **kwargs)
    while_tracing(_explain, module, tracing_kernels(), reason)
    graph_break(msg=reason)
    return _untraced_call(original, module, *args, **kwargs)


def constant_token(keys: tuple[str, ...], inverse_keys: tuple[str, ...] = ()) -> Any:
    """Stands for keys that are the same in every run of the graph."""
    if torch.compiler.is_dynamo_compiling():
        return torch.full((1,), _pinned(keys, inverse_keys), device="cpu")
    order = KeyOrder.of(keys, inverse_keys)
    return order if is_exporting() else order.token


@torch.compiler.assume_constant_result
def numbered_keys(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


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
