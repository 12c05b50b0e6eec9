"""Tensor subclasses that begin without memory, and become ordinary when their `.data` is set."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compilepath._compat.probe import require

# Operators treat a subclass as a plain tensor.
without_subclass_dispatch = require("torch:_C._DisableTorchDispatch")

_set_data = require("torch:Tensor.data.__set__")
_excluding = require("torch:_C._ExcludeDispatchKeyGuard")
_get_data = require("torch:Tensor.data.__get__")
_make_wrapper_subclass = require("torch:Tensor._make_wrapper_subclass")
_forbid_data_ptr = require("torch:_C._set_throw_on_mutable_data_ptr")
_keys_of = require("torch:_C._dispatch_keys")
_can_take_data_of = require("torch:_has_compatible_shallow_copy_type")
# No tensor of torch's has this dispatch key, and it comes before autograd's. Setting `.data` takes it away.
_KEY_NAME = "TESTING_ONLY_GenericWrapper"
_KEY = require("torch:_C._dispatch_key_parse")(_KEY_NAME)
_KEYS = require("torch:_C.DispatchKeySet")(_KEY)
_libraries: list[torch.library.Library] = []


def install(give_memory: Callable[[Any], object]) -> None:
    """Call it once, before `storageless_like`.

    `other.data = tensor` would copy a null pointer, and tells no subclass. It does first ask the dispatcher whether
    the two are compatible, which is the moment to give memory.
    """

    def can_take_data_of(*tensors: Tensor) -> bool:
        for tensor in tensors:
            if not has_memory(tensor):
                give_memory(tensor)
        return _can_take_data_of(*tensors)

    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    aten.impl("_has_compatible_shallow_copy_type", can_take_data_of, _KEY_NAME)
    _libraries.extend((others, aten))


def storageless_like(cls: type, tensor: Tensor) -> Any:
    """C++ code that asks for its address raises, where it would get a null pointer."""
    result = _make_wrapper_subclass(
        cls, tensor.shape, dtype=tensor.dtype, device=tensor.device, _extra_dispatch_keys=_KEYS
    )
    _forbid_data_ptr(result)
    return result


def has_memory(tensor: Tensor) -> bool:
    return not _keys_of(tensor).has(_KEY)


def take_memory(tensor: Tensor, source: Tensor) -> None:
    with _excluding(_KEYS), without_subclass_dispatch():
        _set_data(tensor, source)


def plain_alias(tensor: Tensor) -> Tensor:
    """Of a subclass that has memory."""
    with without_subclass_dispatch():
        return _get_data(tensor)
