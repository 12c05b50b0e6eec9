"""Runs a callback before anything uses a tensor, which stays the same Python object."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compilepath._compat.autograd import tree_map_only
from compilepath._compat.probe import require
from compilepath._compat.storageless import without_subclass_dispatch

_without_torch_function = require("torch:_C.DisableTorchFunctionSubclass")
_make_subclass = require("torch:Tensor._make_subclass")
_swap_contents = require("torch:_C._swap_tensor_impl")
_tensor_users = require("torch:Tensor._use_count")
_storage_users = require("torch:_C._storage_Use_Count")
_storage_address = require("torch:UntypedStorage._cdata.__get__")


class _Wired(Tensor):
    """Methods such as `data_ptr` never reach the dispatcher, and `torch.tensor` reaches nothing else."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tree_map_only(_Wired, _trip, (args, kwargs))
        with _without_torch_function():
            return func(*args, **(kwargs or {}))

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        tree_map_only(_Wired, _trip, (args, kwargs))
        with without_subclass_dispatch():
            return func(*args, **(kwargs or {}))


def _trip(tensor: _Wired) -> None:
    if on_use := vars(tensor).get("on_use"):
        on_use()


class Tripwire:
    """`on_use` must call `remove`. Until then, `plain` reaches the tensor's memory unnoticed."""

    def __init__(self, tensor: Tensor, on_use: Callable[[], None]) -> None:
        with torch.inference_mode(False):
            self._tensor, self.plain = tensor, _make_subclass(_Wired, tensor)
        self._swap()
        vars(tensor)["on_use"] = on_use

    def remove(self) -> None:
        del vars(self._tensor)["on_use"]
        self._swap()

    def _swap(self) -> None:
        _swap_contents(self._tensor, self.plain)
        self._tensor.__class__, self.plain.__class__ = type(self.plain), type(self._tensor)


def can_wire(tensor: Tensor) -> bool:
    """Not if a view, an array of it or another process reaches its memory."""
    storage = tensor.untyped_storage()  # which is one of its own users
    is_alone = _tensor_users(tensor) == 1 and _storage_users(_storage_address(storage)) == 2
    return is_alone and type(tensor) is Tensor and not storage.is_shared()


def memory_of(tensor: Tensor) -> tuple[Any, ...]:
    """Its address, shape and type. This is no use of it."""
    with _without_torch_function():
        return tensor.data_ptr(), tensor.shape, tensor.dtype
