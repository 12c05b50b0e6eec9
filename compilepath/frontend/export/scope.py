"""What lasts for one trace: the patches on foreign code, and the checks that the program will make."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from compilepath._compat.export import assert_at_run_time, swapped, version
from compilepath.errors import InvalidBatchError
from compilepath.frontend.export.errors import ExportError


class Patch(NamedTuple):
    """`traced(original, ...)` stands in for a method."""

    cls: type
    name: str
    traced: Callable[..., Any]


@dataclass
class Trace:
    faults: dict[str, list[Tensor]] = field(default_factory=dict)
    watched: list[tuple[Tensor, int]] = field(default_factory=list)
    cache: dict[Any, Any] = field(default_factory=dict)


current: ContextVar[Trace | None] = ContextVar("export_trace", default=None)


def forbid(fault: Tensor, message: str) -> None:
    """Rejects the batch if any element is true. A program does so at its end, so the caller must also make the
    faulty values harmless. In exchange a kind of fault costs one symbol, however many lookups check for it."""
    trace, found = current.get(), fault.any()
    if trace is not None:
        trace.faults.setdefault(message, []).append(found)
    elif found:
        raise InvalidBatchError(message)


def active() -> Trace:
    trace = current.get()
    assert trace is not None
    return trace


def unchanging(tensor: Tensor) -> Tensor:
    """For a copy that stands for one of eager's views, and for its source: a write to one would miss the other."""
    active().watched.append((tensor, version(tensor)))
    return tensor


@contextmanager
def tracing(patches: Iterable[Patch]) -> Iterator[None]:
    trace = Trace()
    with ExitStack() as stack:
        stack.callback(current.reset, current.set(trace))
        for patch in patches:
            stack.enter_context(swapped(patch.cls, patch.name, _stand_in(patch)))
        yield
    if any(version(tensor) != seen for tensor, seen in trace.watched):
        raise ExportError(
            "the model changes a jagged batch in place after taking features from it. "
            "Build a new JaggedTensor or KeyedJaggedTensor from the changed values instead."
        )
    for message, found in trace.faults.items():
        assert_at_run_time(functools.reduce(operator.or_, found), message)


def _stand_in(patch: Patch) -> Any:
    original = getattr(patch.cls, patch.name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        # Other threads may be training or loading data meanwhile.
        return original(*args, **kwargs) if current.get() is None else patch.traced(original, *args, **kwargs)

    return staticmethod(method) if isinstance(inspect.getattr_static(patch.cls, patch.name), staticmethod) else method
