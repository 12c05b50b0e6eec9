"""Sends the host's small tensors to a device without waiting for it, also while a CUDA graph is being recorded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

_Kept = TypeVar("_Kept")


def pinned(host: Tensor, device: torch.device) -> Tensor:
    """A copy from ordinary memory may wait for the stream. torch keeps a pinned one until the device has read it."""
    if device.type != "cuda" or not host.is_cpu:
        return host
    return torch.empty(host.shape, dtype=host.dtype, device="cpu", pin_memory=True).copy_(host)


def send(host: Tensor, device: torch.device) -> Tensor:
    return pinned(host, device).to(device, non_blocking=True)


class Constants:
    """The constants of one recording. It cannot hold a copy from the host, so they are filled in after it.

    Their memory is set aside first, because what is allocated during a recording is reused within it. `needed` comes
    from an ordinary run of the same step.
    """

    def __init__(self, needed: Sequence[Tensor]) -> None:
        self._spare = [torch.empty_like(each) for each in needed]
        self._taken: list[tuple[Tensor, Tensor]] = []
        self.kept: list[object] = []

    def take(self, host: Tensor, device: torch.device) -> Tensor:
        for index, spare in enumerate(self._spare):
            if (spare.shape, spare.dtype, spare.device) == (host.shape, host.dtype, device):
                self._taken.append((self._spare.pop(index), host))
                return spare
        raise RuntimeError("the step needs a constant that it did not need a moment ago")

    def fill(self) -> None:
        for place, host in self._taken:
            place.copy_(pinned(host, place.device), non_blocking=True)


_observer: ContextVar[list[Tensor] | Constants | None] = ContextVar("constants", default=None)


def constant(numbers: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """For numbers that would be the same in every replay of the step."""
    host, observer = torch.tensor(numbers, dtype=dtype, device="cpu"), _observer.get()
    if isinstance(observer, Constants):
        return observer.take(host, device)
    sent = send(host, device)
    if observer is not None:
        observer.append(sent)
    return sent


def keep(sent: _Kept) -> _Kept:
    """For constants from a cache, which may forget them while a recording still reads them."""
    if isinstance(observer := _observer.get(), Constants):
        observer.kept.append(sent)
    return sent


def is_recording() -> bool:
    return isinstance(_observer.get(), Constants)


@contextmanager
def constants_in(observer: list[Tensor] | Constants) -> Iterator[None]:
    """A list only notes them."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)
