"""Notices when anything that a plan was built from has changed."""

from collections import defaultdict
from collections.abc import Callable, Sized
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor

from compilepath._compat.autograd import gradient_hooks
from compilepath._compat.layouts import INLINE_DIMS
from compilepath._compat.tripwire import memory_of
from compilepath.stamps import Stamp

_REQUIRES_GRAD = attrgetter("requires_grad")


class Guard:
    """Records facts as they are read, and later checks them all.

    The check runs every step over hundreds of tables, so a fact about an object is read again only after a write to it.
    """

    def __init__(self) -> None:
        self._stamped: dict[type, _StampedFacts] = {}
        self._values: dict[Callable[[Any], Any], tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
        self._lists: list[list[Any]] = []
        self._members: list[Any] = []  # of all those lists, end to end

    def item(self, mapping: dict[Any, Any], key: Any) -> Any:
        """`mapping.get(key)`, which must stay the same object."""
        found = mapping.get(key)
        self._add(dict, mapping, lambda: mapping.get(key) is found)
        return found

    def values(self, mapping: dict[Any, Any]) -> list[Any]:
        """They must stay the same objects in the same order."""
        found = list(mapping.values())
        self._add(dict, mapping, lambda: _are_same(mapping.values(), found))
        return found

    def value(self, read: Callable[[Any], Any], source: Any) -> Any:
        """`read(source)`, which must stay equal. It is read in every check."""
        sources, values = self._values[read]
        sources.append(source)
        values.append(read(source))
        return values[-1]

    def size(self, container: Sized) -> int:
        return self._read(dict, len, container)

    def members(self, container: list[Any]) -> list[Any]:
        """The list, which must keep the same objects in the same order."""
        found = list(container)
        if type(container) is list and len(found) <= 1:
            self._add(list, container, lambda: _are_same(container, found))
        else:
            self.size(container)
            self._lists.append(container)
            self._members += found
        return container

    def class_of(self, source: object) -> type:
        return self._read(object, type, source)

    def memory(self, tensor: Tensor, uses_it: bool = True) -> int:
        """The tensor's address. Its shape and type must stay too, since a freed address is soon used again.

        If the check `uses_it`, that sets off any tripwire.
        """
        read = _memory if uses_it else memory_of
        is_covered = len(memory_of(tensor)[1]) <= INLINE_DIMS
        return (self._read(Tensor, read, tensor) if is_covered else self.value(read, tensor))[0]

    def trainable(self, tensor: Tensor) -> bool:
        return self._read(Tensor, _REQUIRES_GRAD, tensor)

    def gradient_hooks(self, tensor: Tensor) -> bool:
        return any(self._read(Tensor, _count_hooks, tensor))

    def holds(self) -> bool:
        return (
            all(map(_StampedFacts.hold, self._stamped.values()))
            and all(list(map(read, sources)) == values for read, (sources, values) in self._values.items())
            and all(map(is_, chain.from_iterable(self._lists), self._members))
        )

    def _read(self, kind: type, read: Callable[[Any], Any], source: Any) -> Any:
        found = read(source)
        self._add(kind, source, lambda: read(source) == found)
        return found

    def _add(self, kind: type, source: Any, fact: Callable[[], bool]) -> None:
        if not issubclass(type(source), kind):
            self.value(_check, fact)
            return
        if kind not in self._stamped:
            self._stamped[kind] = _StampedFacts(kind)
        self._stamped[kind].add(source, fact)


def _check(fact: Callable[[], bool]) -> bool:
    return fact()


def _are_same(members: Any, found: list[Any]) -> bool:
    return len(members) == len(found) and all(map(is_, members, found))


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.dtype


def _count_hooks(tensor: Tensor) -> list[int]:
    return list(map(len, gradient_hooks(tensor)))


class _StampedFacts:
    """About objects of one kind."""

    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._places: dict[int, int] = {}
        self._sources: list[Any] = []
        self._facts: list[list[Callable[[], bool]]] = []
        self._stamp: Stamp | None = None
        self._doubted: set[int] = set()

    def add(self, source: Any, fact: Callable[[], bool]) -> None:
        place, self._stamp = self._places.setdefault(id(source), len(self._sources)), None
        if place == len(self._sources):
            self._sources.append(source)
            self._facts.append([])
        self._facts[place].append(fact)

    def hold(self) -> bool:
        stamp = self._stamp = self._stamp or Stamp(self._kind, self._sources)
        self._doubted.update(stamp.changed())
        if not self._doubted:
            return True
        if not all(fact() for place in self._doubted for fact in self._facts[place]):
            return False
        # Reading a tensor may have removed its tripwire, and the next one could look exactly like it.
        self._doubted = set(stamp.changed()) if self._kind is Tensor else set()
        return True
