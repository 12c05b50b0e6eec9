"""Moves batches to the device, beside the computation where the device has streams."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor


class Transfer:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        on_gpu = device.type == "cuda"
        self._copying, self._exchanging = (torch.cuda.Stream(device, priority=-1) if on_gpu else None for _ in range(2))

    def send(self, batch: Any) -> tuple[Any, "torch.cuda.Event | None"]:
        """The batch on the device, and the event after which it may be read."""
        if self._copying is None:
            return _map_parts(batch, "to", lambda part: part.to(self.device, non_blocking=True)), None
        self._copying.wait_stream(torch.cuda.current_stream(self.device))  # the loader may have made it there
        with torch.cuda.stream(self._copying):
            pinned = _map_parts(batch, "pin_memory", _pinned)
            moved = _map_parts(pinned, "to", lambda part: part.to(self.device, non_blocking=True))
            return moved, self._copying.record_event()

    @contextlib.contextmanager
    def exchanging(self, batch: Any, arrived: "torch.cuda.Event | None") -> Iterator[None]:
        """For the work that sends a batch's ids to other ranks."""
        if self._exchanging is None:
            yield
            return
        with torch.cuda.stream(self._exchanging):
            self.receive(batch, arrived)
            yield

    def receive(self, batch: Any, arrived: "torch.cuda.Event | None") -> None:
        """Lets the current stream use the batch."""
        if arrived is not None:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(arrived)
            _map_parts(batch, "record_stream", lambda part: _keep_for(part, stream))

    def mark(self) -> "torch.cuda.Event | None":
        """An event after the exchanges so far."""
        return None if self._exchanging is None else self._exchanging.record_event()


def _pinned(part: Any) -> Any:
    try:
        return part.pin_memory()
    except RuntimeError:  # some of it is on the device already
        return part


def _keep_for(part: Any, stream: "torch.cuda.Stream") -> Any:
    if not isinstance(part, Tensor) or part.is_cuda:
        part.record_stream(stream)
    return part


def _map_parts(batch: Any, method: str, apply: Callable[[Any], Any]) -> Any:
    """Applies to the outermost parts that have this method. TorchRec's batches do; plain containers are opened."""
    if hasattr(batch, method):
        return apply(batch)
    if isinstance(batch, list | tuple):
        items = [_map_parts(each, method, apply) for each in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        return {key: _map_parts(value, method, apply) for key, value in batch.items()}
    if is_dataclass(batch) and not isinstance(batch, type):
        batch = copy.copy(batch)
        for field in fields(batch):
            object.__setattr__(batch, field.name, _map_parts(getattr(batch, field.name), method, apply))
    return batch
