"""What lasts for one trace: above all, the checks that the program will make."""

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from compilepath._compat.export import assert_at_run_time, version
from compilepath.errors import ExportError
from compilepath.frontend.shim import EXPORTING


@dataclass
class Trace:
    error_flags: dict[str, list[Tensor]] = field(default_factory=dict)  # by message
    failed: Tensor | None = None  # whether any check so far has
    watched: list[tuple[Tensor, int]] = field(default_factory=list)
    structures: dict[Any, Any] = field(default_factory=dict)
    quantised: dict[int, Any] = field(default_factory=dict)  # the `PackedTables` of a plain table, by its weight's id


current: ContextVar[Trace] = ContextVar("export_trace")


def forbid(wrong: Tensor, message: str) -> None:
    """Rejects the batch if any element is true. A program does so at its end, so the caller must also make the
    wrong values harmless. In exchange a kind of error costs one symbol, however many lookups check for it."""
    trace, found = current.get(), wrong.any() if wrong.dim() else wrong
    trace.error_flags.setdefault(message, []).append(found)
    trace.failed = found if trace.failed is None else trace.failed | found


def watch(*tensors: Tensor | None) -> None:
    """For a copy that stands for one of eager's views, and for its source: a write to one would miss the other."""
    current.get().watched += [(tensor, version(tensor)) for tensor in tensors if tensor is not None]


@contextmanager
def tracing(quantised: dict[int, Any]) -> Iterator[None]:
    trace = Trace(quantised=quantised)
    tokens = current.set(trace), EXPORTING.set(watch)
    try:
        yield
    finally:
        current.reset(tokens[0])
        EXPORTING.reset(tokens[1])
    if any(version(tensor) != seen for tensor, seen in trace.watched):
        raise ExportError(
            "the model changes a jagged batch in place after taking features from it. "
            "Build a new JaggedTensor or KeyedJaggedTensor from the changed values instead."
        )
    for message, found in trace.error_flags.items():
        assert_at_run_time(functools.reduce(operator.or_, found), message)
