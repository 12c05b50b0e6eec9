"""Puts a model back as it was.

A deep copy would not do to work on: it loses in-backward optimizers, gradient hooks and views of a flat buffer.
"""

import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_NOT_THE_MODELS = {"torch", "compilepath", *sys.stdlib_module_names}


@contextmanager
def restored(*roots: Any, optimizer_state: bool = True) -> Iterator[None]:
    """Inside the block no tensor has a gradient. Afterwards the roots and the random generators are as before."""
    snapshot = _Snapshot(optimizer_state)
    snapshot.visit(roots, True)
    python, numpy = random.getstate(), sys.modules.get("numpy")
    numbers = numpy.random.get_state() if numpy else None
    with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
        try:
            snapshot.hide_gradients()
            yield
        finally:
            snapshot.restore()
            random.setstate(python)
            if numpy:
                numpy.random.set_state(numbers)


class _Snapshot:
    def __init__(self, optimizer_state: bool) -> None:
        self._optimizer_state = optimizer_state
        self._seen: dict[int, Any] = {}
        self._containers: list[tuple[Any, list[Any]]] = []
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []  # each with an alias of its memory
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._memory: dict[tuple[torch.device, int], tuple[Tensor, Tensor]] = {}

    def visit(self, value: Any, near: bool) -> None:
        """Other objects are entered only if `near` a module: one that leads to a trainer must not undo its loader."""
        if value is None or isinstance(value, int | float | str) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self._keep(value)
        elif isinstance(value, torch.Generator):
            self._generators.append((value, value.get_state()))
        elif isinstance(value, dict | list | set | deque | tuple):
            if not isinstance(value, tuple):
                self._containers.append((value, _contents(value)))
            for member in list(value.values() if isinstance(value, dict) else value):
                self.visit(member, near)
        elif isinstance(value, Optimizer) and not self._optimizer_state:
            self._containers.append((vars(value), _contents(vars(value))))
        elif isinstance(value, nn.Module | Optimizer):
            self.visit(vars(value), True)
        elif near and _is_plain_object(value):
            self.visit(vars(value), False)

    def _keep(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            raise ValueError("the model has parameters with no shape yet: call it once first")
        self.visit(vars(tensor), False)
        if tensor.is_leaf:
            self._gradients.append((tensor, tensor.grad))
        with suppress(RuntimeError, NotImplementedError):  # sparse, or a wrapper around other tensors
            storage = tensor.untyped_storage()
            place = (tensor.device, storage.data_ptr())
            if place[1]:
                self._tensors.append((tensor, tensor.detach()))
            if place[1] and place not in self._memory:
                raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
                self._memory[place] = raw, raw.to("cpu", copy=True)

    def hide_gradients(self) -> None:
        for tensor, _ in self._gradients:
            tensor.grad = None

    def restore(self) -> None:
        changed = {place for place, (raw, before) in self._memory.items() if not torch.equal(raw.cpu(), before)}
        for raw, before in map(self._memory.__getitem__, changed):
            raw.copy_(before)
        for tensor, alias in self._tensors:
            if (tensor.data_ptr(), tensor.shape) != (alias.data_ptr(), alias.shape):
                tensor.data = alias
            if (alias.device, alias.untyped_storage().data_ptr()) in changed and not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)
        for tensor, grad in self._gradients:
            tensor.grad = grad
        for generator, state in self._generators:
            generator.set_state(state)
        for container, contents in self._containers:
            _refill(container, contents)


def _is_plain_object(value: Any) -> bool:
    if isinstance(value, type | FunctionType | MethodType | ModuleType) or not hasattr(value, "__dict__"):
        return False
    return isinstance(value, SimpleNamespace) or type(value).__module__.partition(".")[0] not in _NOT_THE_MODELS


def _contents(container: Any) -> list[Any]:
    return [each for pair in container.items() for each in pair] if isinstance(container, dict) else list(container)


def _refill(container: Any, before: list[Any]) -> None:
    if list(map(id, _contents(container))) == list(map(id, before)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(before[::2], before[1::2]):
            container[key] = value
    elif isinstance(container, set):
        container.update(before)
    else:
        container.extend(before)
