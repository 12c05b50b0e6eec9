"""Dynamo's native checks, which tell at once that many dicts or tensors are as they were."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from compilepath._compat.probe import require

# It changes with every write to a dict, except `update` of an empty one.
dict_version: Callable[[dict[Any, Any]], int] = require("torch:_C._dynamo.guards.dict_version")
_TensorGuards = require("torch:_C._dynamo.guards.TensorGuards")
_with_dispatch_keys = require("torch:_C._ForceDispatchKeyGuard")
_without_torch_function = require("torch:_C.DisableTorchFunctionSubclass")
_NO_KEYS = require("torch:_C.DispatchKeySet")(require("torch:_C.DispatchKey.Undefined"))


class TensorStamp:
    """The class, address, shape, strides, type, device and `requires_grad` of distinct tensors, left unused."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)
        self._addresses = self._read_addresses()
        with _with_dispatch_keys(_NO_KEYS, _NO_KEYS):  # or entering autocast would count as a change
            self._guards = _TensorGuards(*self._tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def matches(self) -> bool:
        with _with_dispatch_keys(_NO_KEYS, _NO_KEYS):
            is_alike = self._guards.check(*self._tensors)
        return is_alike and self._read_addresses() == self._addresses

    def _read_addresses(self) -> list[int]:
        with _without_torch_function():
            return list(map(Tensor.data_ptr, self._tensors))
