"""Tells a user who waits for a compilation that it is under way."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from compilepath.errors import log

_SECONDS_BETWEEN_LINES = 10.0
_TRACING = "tracing the model"
_stage = _TRACING  # compilations run one at a time


def now_at(stage: str) -> None:
    global _stage
    _stage = stage


@contextmanager
def reporting() -> Iterator[None]:
    """A terminal or a notebook gets a line now and then. Elsewhere it is logged, at `INFO`."""
    started, ended = time.monotonic(), threading.Event()

    def report() -> None:
        while not ended.wait(_SECONDS_BETWEEN_LINES):
            line = f"compilepath: compiling for {time.monotonic() - started:.0f} s, now {_stage}"
            if "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty()):
                print(line, file=sys.stderr)
            else:
                log.info(line)

    now_at(_TRACING)
    threading.Thread(target=report, name="compilepath progress", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
