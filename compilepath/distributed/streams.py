"""Brings batches to the device, and hands tensors from one CUDA stream to another. A CPU has no streams or events."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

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
        for tensor in tensors_in(value):
            if tensor.is_cuda:
                tensor.record_stream(stream)


class Copier:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, SideStream(device)
        self._reading: Event = None

    def send(self, batch: Any) -> tuple[Any, Event]:
        """A copy on the device that shares no memory with the batch, and the event after which it may be read."""
        given = tensors_in(batch)
        # What is on the device already was made on the current stream, and may be refilled there.
        from_host = self._device.type == "cuda" and not any(tensor.is_cuda for tensor in given)
        with self._stream.current() if from_host else nullcontext():
            pinned = _map_parts(batch, "pin_memory", lambda part: part.pin_memory()) if from_host else batch
            moved = _map_parts(pinned, "to", lambda part: part.to(self._device, non_blocking=True))
            unmoved = {id(tensor) for tensor in given if not tensor.requires_grad}
            moved = _map_tensors(moved, lambda tensor: tensor.clone() if id(tensor) in unmoved else tensor, {})
            arrived = mark(self._device)
        if from_host and any(tensor.is_pinned() for tensor in given):
            self._reading = arrived
        return moved, arrived

    def release_source(self) -> None:
        """Waits until the last batch may be overwritten. The device reads pinned memory where it lies."""
        reading, self._reading = self._reading, None
        if reading is not None and not reading.query():
            reading.synchronize()


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    _map_tensors(value, note, {})
    return found


def _map_tensors(value: Any, apply: Callable[[Tensor], Tensor], done: dict[int, Any]) -> Any:
    """Copies only those containers and batch objects in which a tensor was replaced."""
    if value is None or isinstance(value, str | int | float):
        return value
    if id(value) not in done:
        done[id(value)] = value  # in case it holds itself
        if isinstance(value, Tensor):
            done[id(value)] = apply(value)
        else:
            members = _members(value)
            mapped = {key: _map_tensors(member, apply, done) for key, member in members.items()}
            if any(mapped[key] is not member for key, member in members.items()):
                done[id(value)] = _rebuilt(value, mapped)
    return done[id(value)]


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if _is_plain_mapping(value):
        return dict(value)
    if isinstance(value, type | nn.Module):
        return {}
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if hasattr(value, "to") or isinstance(value, SimpleNamespace):
        slots = {name: getattr(value, name) for name in getattr(value, "__slots__", ()) if hasattr(value, name)}
        return {**getattr(value, "__dict__", {}), **slots}
    return {}


def _rebuilt(value: Any, members: dict[Any, Any]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(*members.values()) if hasattr(value, "_fields") else type(value)(members.values())
    if _is_plain_mapping(value) and not isinstance(value, dict):
        return members
    result = copy.copy(value)
    for key, member in members.items():
        if isinstance(value, dict):
            result[key] = member
        else:
            object.__setattr__(result, key, member)
    return result


def _is_plain_mapping(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, Mapping) and not hasattr(value, "to"))


def _map_parts(batch: Any, method: str, apply: Callable[[Any], Any]) -> Any:
    """Applies to the outermost parts that have this method. TorchRec's batches do; plain containers are opened."""
    if hasattr(batch, method):
        return apply(batch)
    members = {} if hasattr(batch, "to") else _members(batch)
    if not members:
        return batch
    return _rebuilt(batch, {key: _map_parts(member, method, apply) for key, member in members.items()})
