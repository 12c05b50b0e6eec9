"""Keeps large CPU buffers from one step to the next.

The C library gives them back to the system, and faulting their pages in again costs more than most operators do.
"""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from compilepath._compat.memory import users_of
from compilepath._compat.probe import require

_empty_strided_cpu = require("torch:_C._dynamo.guards._empty_strided_cpu")

_MIN_BYTES = 1 << 20  # 256 page faults. Finding a block costs as much as a few.
_MAX_KEPT_BYTES = 1 << 30
_HEADROOM = 8  # a block has an eighth to spare, for larger batches

_blocks: list[torch.UntypedStorage] = []  # the one that was used last comes last
_lock = threading.RLock()


def recycled(empty: Tensor) -> Tensor:
    """Moves a new, uninitialised tensor to memory that has been used before, if it is large and on the CPU."""
    if type(empty) is not Tensor or empty.nbytes < _MIN_BYTES or not empty.is_cpu:
        return empty
    size = empty.untyped_storage().nbytes()
    if size + size // _HEADROOM > _MAX_KEPT_BYTES:
        return empty
    with _lock:
        # A slice is a storage of its own, so saving or sharing the tensor never reaches the rest of the block.
        return empty.set_(_free_block(size)[:size], 0, empty.shape, empty.stride())


def empty_strided_cpu(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Tensor:
    return recycled(_empty_strided_cpu(size, stride, dtype))


def _free_block(size: int) -> torch.UntypedStorage:
    near = [each for each in reversed(_blocks) if size // 2 <= len(each) <= 2 * size and not users_of(each)]
    if fitting := [each for each in near if len(each) >= size]:
        block = min(fitting, key=len)
        _blocks.remove(block)
        _blocks.append(block)
        return block
    if near:  # outgrown
        _blocks.remove(max(near, key=len))
    _blocks.append(torch.UntypedStorage(size + size // _HEADROOM, device="cpu"))
    while sum(map(len, _blocks)) > _MAX_KEPT_BYTES:
        del _blocks[0]  # if it is in use, its tensor keeps it
    return _blocks[-1]
