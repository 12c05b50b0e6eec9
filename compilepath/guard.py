"""Notices when anything that a plan was built from has changed."""

from collections import defaultdict
from collections.abc import Callable, Sized
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor

from compilepath._compat.autograd import HOOK_ATTRIBUTES
from compilepath._compat.stamps import TensorStamp, dict_version
from compilepath._compat.tripwire import memory_of

_REQUIRES_GRAD = attrgetter("requires_grad")
_HOOK_GETTERS = [attrgetter(name) for name in HOOK_ATTRIBUTES]


class Guard:
    """Records facts as they are read, and later checks them all.

    The check runs every step over hundreds of tables, so each kind of fact is one `map` call with no Python loop.
    Facts about dicts and tensors are read again only after a write to one of them.
    """

    def __init__(self) -> None:
        self._items, self._tensors, self._values = _Items(), _TensorValues(), _Values()
        self._empty: list[Sized] = []
        self._unhooked: list[Tensor] = []
        self._lists: list[list[Any]] = []
        self._members: list[Any] = []  # of all the lists, end to end

    def item(self, mapping: dict[Any, Any], key: Any) -> Any:
        """`mapping.get(key)`, which must stay the same object."""
        if mapping:
            return self._items.add(mapping, key)
        self._empty.append(mapping)
        return None

    def value(self, read: Callable[[Any], Any], source: Any) -> Any:
        """`read(source)`, which must stay equal."""
        return self._values.add(read, source)

    def size(self, container: Sized) -> int:
        if len(container):
            return self.value(len, container)
        self._empty.append(container)
        return 0

    def members(self, container: list[Any]) -> list[Any]:
        """The list, which must keep the same objects in the same order."""
        self.size(container)
        self._lists.append(container)
        self._members += container
        return container

    def memory(self, tensor: Tensor, uses_it: bool = True) -> int:
        """The tensor's address. Its shape and type must stay too, since a freed address is soon used again.

        If the check `uses_it`, that sets off any tripwire.
        """
        return self._tensors.add(_memory if uses_it else memory_of, tensor)[0]

    def trainable(self, tensor: Tensor) -> bool:
        return self._tensors.add(_REQUIRES_GRAD, tensor)

    def gradient_hooks(self, tensor: Tensor) -> bool:
        hooks = [hooks for read in _HOOK_GETTERS if (hooks := read(tensor))]
        if not hooks:
            self._unhooked.append(tensor)
        return any(self.size(each) for each in hooks)

    def holds(self) -> bool:
        return (
            self._items.hold()
            and not any(self._empty)
            and all(map(is_, chain.from_iterable(self._lists), self._members))
            and self._tensors.hold()
            and self._values.hold()
            and not any(any(map(read, self._unhooked)) for read in _HOOK_GETTERS)
        )


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.dtype


class _Values:
    def __init__(self) -> None:
        self._by_reader: dict[Callable[[Any], Any], tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))

    def add(self, read: Callable[[Any], Any], source: Any) -> Any:
        sources, values = self._by_reader[read]
        sources.append(source)
        values.append(read(source))
        return values[-1]

    def hold(self) -> bool:
        return all(list(map(read, sources)) == values for read, (sources, values) in self._by_reader.items())


class _TensorValues(_Values):
    """For what a `TensorStamp` covers."""

    def __init__(self) -> None:
        super().__init__()
        self._by_id: dict[int, Tensor] = {}
        self._stamp: TensorStamp | None = None

    def add(self, read: Callable[[Any], Any], source: Any) -> Any:
        self._by_id[id(source)], self._stamp = source, None
        return super().add(read, source)

    def hold(self) -> bool:
        if self._stamp is None or not self._stamp.matches():
            self._stamp = TensorStamp(self._by_id.values()) if super().hold() else None
        return self._stamp is not None


class _Items:
    """Of dicts that are not empty."""

    def __init__(self) -> None:
        self._mappings: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._items: list[Any] = []
        self._by_id: dict[int, dict[Any, Any]] = {}
        self._versions: list[int] | None = None

    def add(self, mapping: dict[Any, Any], key: Any) -> Any:
        self._by_id[id(mapping)], self._versions = mapping, None
        self._mappings.append(mapping)
        self._keys.append(key)
        self._items.append(mapping.get(key))
        return self._items[-1]

    def hold(self) -> bool:
        versions = list(map(dict_version, self._by_id.values()))
        if versions != self._versions:
            is_same = all(self._mappings) and all(map(is_, map(dict.get, self._mappings, self._keys), self._items))
            self._versions = versions if is_same else None
        return self._versions is not None
