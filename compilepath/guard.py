"""Notices when anything that a plan was built from has changed."""

from collections import defaultdict
from collections.abc import Callable, Sized
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor

from compilepath._compat.autograd import HOOK_ATTRIBUTES

_LAYOUT_GETTERS = [attrgetter(name) for name in ("shape", "dtype")]
_REQUIRES_GRAD = attrgetter("requires_grad")
_HOOK_GETTERS = [attrgetter(name) for name in HOOK_ATTRIBUTES]


class Guard:
    """Records facts as they are read, and later checks them all.

    The check runs every step over hundreds of tables, so each kind of fact is one `map` call with no Python loop.
    """

    def __init__(self) -> None:
        self._mappings: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._items: list[Any] = []
        self._empty: list[Sized] = []
        self._values: dict[Callable[[Any], Any], tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
        self._unhooked: list[Tensor] = []
        self._lists: list[list[Any]] = []
        self._members: list[Any] = []  # of all the lists, end to end

    def item(self, mapping: dict[Any, Any], key: Any) -> Any:
        """`mapping.get(key)`, which must stay the same object."""
        self._mappings.append(mapping)
        self._keys.append(key)
        self._items.append(mapping.get(key))
        return self._items[-1]

    def value(self, read: Callable[[Any], Any], source: Any) -> Any:
        """`read(source)`, which must stay equal."""
        sources, values = self._values[read]
        sources.append(source)
        values.append(read(source))
        return values[-1]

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

    def memory(self, tensor: Tensor) -> int:
        """The tensor's address. Its shape and type must stay too, since a freed address is soon used again."""
        for read in _LAYOUT_GETTERS:
            self.value(read, tensor)
        return self.value(Tensor.data_ptr, tensor)

    def trainable(self, tensor: Tensor) -> bool:
        return self.value(_REQUIRES_GRAD, tensor)

    def gradient_hooks(self, tensor: Tensor) -> bool:
        hooks = [hooks for read in _HOOK_GETTERS if (hooks := read(tensor))]
        if not hooks:
            self._unhooked.append(tensor)
        return any(self.size(each) for each in hooks)

    def holds(self) -> bool:
        return (
            all(map(is_, map(dict.get, self._mappings, self._keys), self._items))
            and not any(self._empty)
            and all(map(is_, chain.from_iterable(self._lists), self._members))
            and all(list(map(read, sources)) == values for read, (sources, values) in self._values.items())
            and not any(any(map(read, self._unhooked)) for read in _HOOK_GETTERS)
        )
