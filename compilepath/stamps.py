"""Tells which of many dicts, lists or tensors have been written to, at a cost of nanoseconds for each."""

import ctypes
import functools
from array import array
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from compilepath._compat.layouts import dict_version, reads_of
from compilepath.errors import KernelBuildError, log
from compilepath.kernels.cpp.calls import plain_kernel

_PADDING = 32  # as stamp.cpp needs


@functools.cache
def _kernel_for(kind: type) -> Callable[..., int] | None:
    if reads_of(kind) is None:
        log.info("compilepath: guards read every %s in Python, as its layout is not known here.", kind.__name__)
        return None
    try:
        kernel = plain_kernel("restamp", 6, "stamp.cpp")
    except KernelBuildError:  # export needs no compiler, and what does will say so
        return None
    # Called with Python's lock held, so that no other thread frees what it reads.
    return ctypes.cast(kernel, ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 7))  # type: ignore[arg-type]


class Stamp:
    """Of objects of one `kind`, as `reads_of` takes it. It leaves out a tensor's elements and its gradient."""

    def __init__(self, kind: type, objects: Sequence[Any]) -> None:
        self._kind, self._objects, count = kind, list(objects), len(objects)
        self._kernel, reads = (_kernel_for(kind), reads_of(kind) or []) if objects else (None, [])
        self._versions: list[Any] = [None] * count
        self._addresses, self._reads = array("q", [*map(id, objects), *[0] * _PADDING]), array("q", chain(*reads))
        self._digests, self._changed = array("q", [0]) * count, array("q", [0]) * count
        arrays = (self._addresses, self._reads, self._digests, self._changed)
        addresses, reads_at, *results = (each.buffer_info()[0] for each in arrays)
        self._arguments = addresses, count, reads_at, len(reads), *results

    def changed(self) -> Sequence[int]:
        """The places of those that may have changed since the last call; of all, in the first."""
        if self._kernel is not None:
            return self._changed[: self._kernel(*self._arguments)]
        if self._kind is not dict:
            return range(len(self._objects))
        before, self._versions = self._versions, list(zip(map(dict_version, self._objects), map(len, self._objects)))
        return () if before == self._versions else [at for at, each in enumerate(before) if each != self._versions[at]]
