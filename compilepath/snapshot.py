"""Remembers what objects hold, to tell whether a trial run changed them and to put them back.

A deep copy would not do to run on: it loses in-backward optimizers, gradient hooks and views of a flat buffer.
"""

import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from compilepath import batches

_LARGEST_COPY = 2**26  # bytes; a larger buffer is a table, which a forward pass only reads
_ALL_COPIES = 2**29  # a function may close over a whole data set
_NOT_THE_MODELS = {"torch", "compilepath", *sys.stdlib_module_names}


class Snapshot:
    """Of what a forward pass may change: containers, closures, and small tensors other than parameters."""

    def __init__(self) -> None:
        self._holders: dict[int, tuple[Any, dict[Any, Any]]] = {}  # each with its contents
        self._tensors: dict[int, tuple[Tensor, Tensor, object]] = {}  # each with an alias, and its key in `_memory`
        self._memory: dict[object, tuple[Tensor, Tensor]] = {}  # a view of each region, and a copy
        self._bytes = 0

    def add(self, value: Any, reach: int = 0) -> None:
        """Opens `reach` objects, one inside the other. Those further off may belong to a loader or another thread."""
        if id(value) in self._holders or id(value) in self._tensors:
            return
        if isinstance(value, Tensor):
            self._add_tensor(value)
        elif isinstance(value, FunctionType):
            self.add(value.__closure__)
        elif batches.has_members(value) or isinstance(value, set | deque | CellType):
            reach -= batches.has_attributes(value) and not isinstance(value, set | deque)
            for member in self.add_shallow(value).values() if reach >= 0 else ():
                self.add(member, reach)

    def add_shallow(self, holder: Any) -> dict[Any, Any]:
        self._holders[id(holder)] = holder, (contents := _contents(holder))
        return contents

    def _add_tensor(self, tensor: Tensor) -> None:
        plain = type(tensor) is Tensor and tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
        if plain and tensor.nbytes <= min(_LARGEST_COPY, _ALL_COPIES - self._bytes):
            self._bytes += tensor.nbytes
            self._copy(tensor, id(tensor), tensor.detach(), tensor.device)

    def _copy(self, tensor: Tensor, key: object, region: Tensor, device: torch.device) -> None:
        self._tensors[id(tensor)] = tensor, tensor.detach(), key
        if key not in self._memory:
            self._memory[key] = region, region.to(device, copy=True)

    def is_unchanged(self, value: Any, outer: tuple[int, ...] = ()) -> bool:
        """A member that was None may have been filled in: batches cache what they compute."""
        if id(value) in self._tensors:
            tensor, alias, key = self._tensors[id(value)]
            return _is_at(tensor, alias) and _is_equal(*self._memory[key])
        if id(value) not in self._holders or id(value) in outer:
            return True
        (_, before), now = self._holders[id(value)], _contents(value)
        return all(
            member is None or (now.get(key) is member and self.is_unchanged(member, (*outer, id(value))))
            for key, member in before.items()
        )

    def restore(self) -> None:
        changed = {key: pair for key, pair in self._memory.items() if not _is_equal(*pair)}
        for region, copy in changed.values():
            with torch.inference_mode(region.is_inference()):
                region.copy_(copy)
        for tensor, alias, key in self._tensors.values():
            if not _is_at(tensor, alias):
                tensor.data = alias
            if key in changed and not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)
        for holder, before in self._holders.values():
            _refill(holder, before)


class _ModelSnapshot(Snapshot):
    """Of what training may change. It copies whole storages to the host, since many tables may view one."""

    def __init__(self, optimizer_state: bool) -> None:
        super().__init__()
        self._optimizer_state = optimizer_state
        self.generators: dict[torch.Generator, Tensor] = {}
        self.gradients: dict[Tensor, Tensor | None] = {}

    def add(self, value: Any, reach: int = 0) -> None:
        is_foreign = type(value).__module__.partition(".")[0] in _NOT_THE_MODELS and type(value) is not SimpleNamespace
        if isinstance(value, torch.Generator):
            self.generators[value] = value.get_state()
        elif isinstance(value, Optimizer) and not self._optimizer_state:
            self.add_shallow(vars(value))
        elif isinstance(value, nn.Module | Optimizer):
            super().add(vars(value), reach=1)
        elif not isinstance(value, FunctionType) and not (is_foreign and batches.has_attributes(value)):
            super().add(value, reach)

    def _add_tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            raise ValueError("the model has parameters with no shape yet: call it once first")
        if tensor.is_leaf and not hasattr(tensor, "local_shards"):  # a `ShardedTensor` has no gradient to set
            self.gradients[tensor] = tensor.grad
        with suppress(RuntimeError, NotImplementedError):  # sparse, or a wrapper around other tensors
            if (storage := tensor.untyped_storage()).data_ptr():
                raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
                self._copy(tensor, (tensor.device, storage.data_ptr()), raw, torch.device("cpu"))
        self.add(vars(tensor))


class RandomState:
    """Of Python's, NumPy's and torch's generators on the host."""

    def __init__(self) -> None:
        self._python, self._numpy, self._torch = random.getstate(), np.random.get_state(), torch.get_rng_state()

    def is_current(self) -> bool:
        now = RandomState()
        is_same = now._python == self._python and all(map(np.array_equal, now._numpy, self._numpy))
        return is_same and torch.equal(now._torch, self._torch)

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)


@contextmanager
def restored(*roots: Any, optimizer_state: bool = True) -> Iterator[None]:
    """Inside the block no tensor has a gradient. Afterwards the roots and the random generators are as before."""
    snapshot = _ModelSnapshot(optimizer_state)
    snapshot.add(roots, reach=1)
    on_host = RandomState()
    with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
        try:
            for tensor in snapshot.gradients:
                tensor.grad = None
            yield
        finally:
            snapshot.restore()
            for tensor, grad in snapshot.gradients.items():
                tensor.grad = grad
            for generator, state in snapshot.generators.items():
                generator.set_state(state)
            on_host.restore()


def _is_at(tensor: Tensor, alias: Tensor) -> bool:
    return (tensor.data_ptr(), tensor.shape) == (alias.data_ptr(), alias.shape)


def _is_equal(region: Tensor, copy: Tensor) -> bool:
    now = region.to(copy.device)
    if now.is_floating_point() or now.is_complex():
        return bool(((now == copy) | (now.isnan() & copy.isnan())).all())
    return torch.equal(now, copy)


def _contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, CellType):
        with suppress(ValueError):  # it is empty
            return {"cell_contents": holder.cell_contents}
    return dict(enumerate(holder)) if isinstance(holder, set | deque) else batches.members(holder)


def _refill(holder: Any, before: dict[Any, Any]) -> None:
    now = _contents(holder)
    if now.keys() == before.keys() and list(map(id, now.values())) == list(map(id, before.values())):
        return
    if isinstance(holder, dict):
        holder.clear()
        for key, member in before.items():
            holder[key] = member
    elif isinstance(holder, list | deque | set):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(before.values())
    elif isinstance(holder, CellType) or batches.has_attributes(holder):
        for name in now.keys() - before.keys():
            object.__delattr__(holder, name)
        for name, member in before.items():
            if name not in now or now[name] is not member:
                object.__setattr__(holder, name, member)
