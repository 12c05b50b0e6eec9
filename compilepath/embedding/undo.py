"""Takes back what operators changed before a later check found the batch to be bad.

A graph's own writes wait for its checks. An eviction cannot: the same batch is looked up with its result.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from compilepath.errors import InvalidBatchError

Undo = Callable[[], None]

_noted: ContextVar[list[Undo] | None] = ContextVar("noted_undos", default=None)


def note(undo: Undo) -> None:
    if (noted := _noted.get()) is not None:
        noted.append(undo)


@contextmanager
def on_bad_batch() -> Iterator[list[Undo]]:
    """Around all the graphs of one batch. While the list holds anything, the caller must wait for a device's checks."""
    if (outer := _noted.get()) is not None:
        yield outer
        return
    noted: list[Undo] = []
    token = _noted.set(noted)
    try:
        yield noted
    except InvalidBatchError:
        for undo in reversed(noted):
            undo()
        raise
    finally:
        _noted.reset(token)
