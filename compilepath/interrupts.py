"""Holds signals back while a step writes, so that Ctrl-C, or a handler that saves a checkpoint, meets whole steps."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, which takes 100 µs a step
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

# What terminals, job schedulers and timers send.
_SIGNALS = [getattr(signal, f"SIG{name}") for name in ("INT", "TERM", "HUP", "USR1", "USR2", "ALRM")]
# A signal that comes again after this long gets through: the step may be waiting for a rank that has hung.
_PATIENCE_SECONDS = 2.0


class _Deferral:
    """Stands in for the Python handlers. When it is not holding, it passes each signal on at once."""

    def __init__(self) -> None:
        self.holding = False
        self.handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._arrivals: dict[int, float] = {}

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if not self.holding or now - self._arrivals.setdefault(number, now) > _PATIENCE_SECONDS:
            self._arrivals.pop(number, None)
            self.handlers[number](number, frame)

    def release(self) -> None:
        self.holding = False
        if self._arrivals:
            try:
                signal.raise_signal(self._arrivals.popitem()[0])
            finally:
                self.release()


_deferral = _Deferral()


def _is_main_thread() -> bool:
    """Python runs signal handlers nowhere else."""
    return threading.current_thread() is threading.main_thread()


@contextmanager
def deferred_interrupts() -> Iterator[None]:
    """Signal handlers run when the outermost such block ends."""
    if _deferral.holding or not _is_main_thread():
        yield
        return
    replaced = []
    try:
        _deferral.holding = True
        for number in _SIGNALS:
            if callable(handler := _signal.getsignal(number)) and handler is not _deferral:
                _deferral.handlers[number] = handler
                replaced.append(number)
                _signal.signal(number, _deferral)
        yield
    finally:
        try:
            for number in replaced:
                original = _deferral.handlers[number]
                if _signal.getsignal(number) is _deferral:  # else the block has set its own
                    _signal.signal(number, original)
        finally:
            _deferral.release()
