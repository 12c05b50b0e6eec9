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
    """For a tensor that `is_alone`. `on_use` must call `remove`. Until then, `plain` reaches its memory unnoticed."""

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


def memory_of(tensor: Tensor) -> tuple[Any, ...]:
    """Its address, shape and type. This is no use of it."""
    with _without_torch_function():
        return tensor.data_ptr(), tensor.shape, tensor.dtype
