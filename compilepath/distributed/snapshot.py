"""Remembers what objects hold, to tell whether a trace changed them and to put them back."""

from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from compilepath.batches import has_attributes, members

_DEEPEST = 8
_LARGEST_COPY = 2**26  # bytes; a larger buffer is a table, which a forward pass only reads
_ALL_COPIES = 2**29  # a function may close over a whole data set


class Snapshot:
    def __init__(self) -> None:
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self._bytes = 0
        self._members: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self._containers: dict[int, tuple[Any, Any]] = {}

    def add_data(self, value: Any, depth: int = _DEEPEST) -> None:
        """A batch, with everything in it."""
        if isinstance(value, Tensor):
            self._add_tensor(value)
        elif depth and id(value) not in self._members and (found := members(value)):
            self._members[id(value)] = (value, found)
            for member in found.values():
                self.add_data(member, depth - 1)

    def add_state(self, value: Any, depth: int = _DEEPEST) -> None:
        """Tensors, plain containers and what functions close over. Other objects may belong to other threads."""
        if isinstance(value, Tensor):
            if not isinstance(value, nn.Parameter):
                self._add_tensor(value)
        elif not depth or id(value) in self._containers:
            return
        elif isinstance(value, FunctionType | tuple):
            for member in value if isinstance(value, tuple) else value.__closure__ or ():
                self.add_state(member, depth - 1)
        elif isinstance(value, dict | list | set | CellType):
            self._containers[id(value)] = (value, contents := _contents(value))
            for member in contents:
                self.add_state(member[1] if isinstance(value, dict) else member, depth - 1)

    def _add_tensor(self, tensor: Tensor) -> None:
        plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_meta
        if not plain or tensor.is_nested or id(tensor) in self._tensors:
            return
        if tensor.nbytes <= min(_LARGEST_COPY, _ALL_COPIES - self._bytes):
            self._bytes += tensor.nbytes
            self._tensors[id(tensor)] = (tensor, tensor.detach().clone())

    def is_unchanged(self, value: Any, depth: int = _DEEPEST) -> bool:
        """A member that was None may have been filled in: batches cache what they compute."""
        if id(value) in self._tensors:
            return _is_equal(*self._tensors[id(value)])
        if not depth or id(value) not in self._members:
            return True
        now = members(value)
        return all(
            member is None or (now.get(key) is member and self.is_unchanged(member, depth - 1))
            for key, member in self._members[id(value)][1].items()
        )

    def restore(self) -> None:
        for tensor, copy in self._tensors.values():
            if not _is_equal(tensor, copy):
                with torch.inference_mode(tensor.is_inference()):
                    if tensor.shape == copy.shape:
                        tensor.data.copy_(copy)
                    else:
                        tensor.data = copy
        for value, before in self._members.values():
            _restore_members(value, before)
        for container, before in self._containers.values():
            _restore_contents(container, before)


def _is_equal(tensor: Tensor, copy: Tensor) -> bool:
    return tensor.shape == copy.shape and bool(((tensor == copy) | ((tensor != tensor) & (copy != copy))).all())


def _contents(container: Any) -> list[Any]:
    if isinstance(container, CellType):
        try:
            return [container.cell_contents]
        except ValueError:
            return []
    return list(container.items() if isinstance(container, dict) else container)


def _restore_contents(container: Any, before: list[Any]) -> None:
    now = _contents(container)
    values = [[item[1] for item in each] if isinstance(container, dict) else each for each in (now, before)]
    if list(map(id, values[0])) == list(map(id, values[1])):
        return
    if isinstance(container, CellType):
        container.cell_contents = before[0] if before else None
    elif isinstance(container, list):
        container[:] = before
    else:
        container.clear()
        container.update(dict(before) if isinstance(container, dict) else before)


def _restore_members(value: Any, before: dict[Any, Any]) -> None:
    if isinstance(value, dict):
        _restore_contents(value, list(before.items()))
    elif isinstance(value, list):
        _restore_contents(value, list(before.values()))
    elif has_attributes(value):
        now = members(value)
        for name in now.keys() - before.keys():
            object.__delattr__(value, name)
        for name, member in before.items():
            if name not in now or now[name] is not member:
                object.__setattr__(value, name, member)
