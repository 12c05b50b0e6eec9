"""Every change that we make to another library's classes, functions and hooks. Importing compilepath makes none."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# Held while a permanent patch is made. Hold it only briefly: training threads take it too.
lock = threading.RLock()
# The permanent patches so far, each with its reason. docs/adapters.md lists all that there can be.
APPLIED: dict[str, str] = {}

_ABSENT = object()


def once(name: str, apply: Callable[[], object], why: str) -> None:
    """Makes a permanent change, unless one of this name has been made."""
    with lock:
        if name not in APPLIED:
            apply()
            APPLIED[name] = why


def patch(owner: type, name: str, replacement: Any, why: str) -> None:
    """Sets an attribute of a foreign class for good."""
    with lock:  # not `once`: a class that is defined again, as in a notebook, has the same name
        setattr(owner, name, replacement)
        APPLIED[f"{owner.__module__}.{owner.__qualname__}.{name}"] = why


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for the length of a block. The caller keeps other threads out, as with the compile lock."""
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
