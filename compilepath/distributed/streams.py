"""Brings batches to the device, and hands tensors from one CUDA stream to another. A CPU has no streams or events."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from compilepath import batches

Event = torch.cuda.Event | None


class SideStream:
    """For work that must not queue behind the running step. Its priority is that of TorchRec's side streams."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def current(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)


def mark(device: torch.device) -> Event:
    """An event after the current stream's work so far."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


def receive(value: Any, ready: Event, device: torch.device) -> None:
    """Lets the current stream use tensors that another stream made, and keeps their memory until it has done so.

    A batch's own `record_stream` is not enough: `KeyedJaggedTensor`'s leaves out `inverse_indices`.
    """
    if ready is not None:
        stream = torch.cuda.current_stream(device)
        stream.wait_event(ready)
        for tensor in batches.find(value):
            if tensor.is_cuda:
                tensor.record_stream(stream)


class Copier:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, SideStream(device)
        self._reading: Event = None

    def send(self, batch: Any) -> tuple[Any, Event]:
        """A copy on the device that shares no memory with the batch, and the event after which it may be read."""
        given = batches.find(batch)
        # What is on the device already was made on the current stream, and may be refilled there.
        from_host = self._device.type == "cuda" and not any(tensor.is_cuda for tensor in given)
        with self._stream.current() if from_host else nullcontext():
            pinned = _map_parts(batch, "pin_memory", lambda part: part.pin_memory()) if from_host else batch
            moved = _map_parts(pinned, "to", lambda part: part.to(self._device, non_blocking=True))
            unmoved = {id(tensor) for tensor in given if not tensor.requires_grad}
            moved = batches.map_tensors(lambda tensor: tensor.clone() if id(tensor) in unmoved else tensor, moved)
            arrived = mark(self._device)
        if from_host and any(tensor.is_pinned() for tensor in given):
            self._reading = arrived
        return moved, arrived

    def release_source(self) -> None:
        """Waits until the last batch may be overwritten. The device reads pinned memory where it lies."""
        reading, self._reading = self._reading, None
        if reading is not None and not reading.query():
            reading.synchronize()


def _map_parts(batch: Any, method: str, apply: Callable[[Any], Any]) -> Any:
    """Applies to the outermost parts that have this method. TorchRec's batches do; plain containers are opened."""
    if hasattr(batch, method):
        return apply(batch)
    if hasattr(batch, "to") or not batches.is_container(batch):
        return batch
    batch = dict(batch) if isinstance(batch, Mapping) and not isinstance(batch, dict) else batch
    members = {key: _map_parts(member, method, apply) for key, member in batches.members(batch).items()}
    return batches.rebuilt(batch, members)
