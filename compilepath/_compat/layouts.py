"""Where CPython and torch keep an object's fields, so that one native pass can tell which of thousands have changed.

A tensor's are found by looking for known values in a sample, and then tried against every kind of change.
"""

import ctypes
import functools
import sys
import sysconfig
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilepath._compat.autograd import HOOK_ATTRIBUTES
from compilepath._compat.probe import require

# It changes with every write to a dict, except `update` of an empty one.
dict_version: Callable[[dict[Any, Any]], int] = require("torch:_C._dynamo.guards.dict_version")
_impl_of = require("torch:Tensor._cdata.__get__")
_storage_impl_of = require("torch:UntypedStorage._cdata.__get__")
_keys_of = require("torch:_C._dispatch_keys")

INLINE_DIMS = 5  # a tensor with more keeps its shape elsewhere
_WORD, _SEARCHED, _MAX_READS = 8, 256, 40
_TYPE, _LENGTH, _DICT_VERSION, _LIST_ITEMS = 8, 16, 24, 24
_IS_USUAL_CPYTHON = (
    sys.implementation.name == "cpython"
    and object.__basicsize__ == 2 * _WORD
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
)


class Read(NamedTuple):
    """The word at `offset` from an address; 0 if that is null."""

    address: int  # 0 for the object's, or 1 more than the place of an earlier read that gives it
    offset: int


@functools.cache
def reads_of(kind: type) -> list[Read] | None:
    """For a `dict`, a `list` of at most one member, a `Tensor`, or the class of an `object`. None if not known."""
    if not _IS_USUAL_CPYTHON:
        return None
    if kind is dict:  # from 3.13 on, an attribute can be set without a new version
        return [Read(0, _LENGTH), Read(0, _DICT_VERSION)] if sys.version_info < (3, 13) else None
    if kind is list:
        return [Read(0, _LENGTH), Read(0, _LIST_ITEMS), Read(2, 0)]
    if kind is not Tensor:
        return [Read(0, _TYPE)]
    with ThreadPoolExecutor(1) as thread:  # which is in none of the caller's modes
        return thread.submit(_tried_tensor_reads).result()


def _tried_tensor_reads() -> list[Read] | None:
    try:
        reads = _find_tensor_reads()
    except StopIteration:
        return None
    return reads if len(reads) <= _MAX_READS and all(_notices(reads, change) for change in _CHANGES) else None


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _offset_of(value: int, address: int) -> int:
    return next(offset for offset in range(0, _SEARCHED, _WORD) if _word(address + offset) == value)


def _sample() -> Tensor:
    return torch.zeros(41, 37, dtype=torch.float32, device="cpu")


def _find_tensor_reads() -> list[Read]:
    tensor = _sample().requires_grad_()
    impl, storage = _impl_of(tensor), _storage_impl_of(tensor.untyped_storage())
    to_storage = _offset_of(storage, impl)
    reads = [
        Read(0, _offset_of(impl, id(tensor))),
        Read(1, to_storage),
        Read(2, _offset_of(tensor.data_ptr(), storage)),
    ]
    # The autograd metadata follows the storage.
    reads += [Read(1, to_storage + _WORD), Read(0, _TYPE)]
    reads += [Read(4, _metadata_offset(to_storage + _WORD, change)) for change in _TO_REQUIRE_GRAD]
    # From the number of dims to the dispatch keys: the shape, the strides, the offset, the type and the device.
    first, last = _offset_of(41, impl) - _WORD, _offset_of(_keys_of(tensor).raw_repr(), impl)
    reads += [Read(1, offset) for offset in range(first, last + _WORD, _WORD)]
    tensor.register_hook(print), tensor.register_post_accumulate_grad_hook(print)
    for name in HOOK_ATTRIBUTES:
        reads.append(Read(0, _offset_of(id(getattr(tensor, name)), id(tensor))))
        reads.append(Read(len(reads), _LENGTH))
    return reads


def _metadata_offset(to_metadata: int, change: Callable[[Tensor], object]) -> int:
    """Of the first word of the autograd metadata that this changes."""

    def is_changed(offset: int) -> bool:
        tensor = _sample().requires_grad_().requires_grad_(False)
        if not (metadata := _word(_impl_of(tensor) + to_metadata)):
            return False
        address = metadata + offset
        before = _word(address)
        change(tensor)
        return _word(address) != before

    return next(filter(is_changed, range(0, _SEARCHED, _WORD)))


_TO_REQUIRE_GRAD: tuple[Callable[[Tensor], object], ...] = (
    lambda tensor: tensor.requires_grad_(),
    lambda tensor: tensor.add_(_sample().requires_grad_()),
)
_CHANGES: tuple[Callable[[Tensor], object], ...] = (
    lambda tensor: setattr(tensor, "data", tensor.data.clone()),
    lambda tensor: setattr(tensor, "data", tensor.data[:2]),
    lambda tensor: setattr(tensor, "data", tensor.data.t()),
    lambda tensor: setattr(tensor, "data", tensor.data.view(torch.int32)),
    lambda tensor: tensor.untyped_storage().resize_(1 << 14),
    *_TO_REQUIRE_GRAD,
)


def _notices(reads: list[Read], change: Callable[[Tensor], object]) -> bool:
    def words(tensor: Tensor) -> list[int]:
        found = [id(tensor)]
        for address, offset in reads:
            found.append(found[address] and _word(found[address] + offset))
        return found

    before = words(tensor := _sample())
    change(tensor)
    return words(tensor) != before
