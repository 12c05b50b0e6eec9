"""Learns, without waiting for the device, whether each step's batch was valid."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from compilepath.embedding.error_flags import Report, collecting
from compilepath.errors import InvalidBatchError

# The host stays at most this many steps ahead. The device has work queued all the while.
_MAX_IN_FLIGHT = 4


@dataclass
class _InFlight:
    number: int
    reports: Sequence[Report]
    cells: Tensor  # of all the reports; on the host, once `copied`
    copied: "torch.cuda.Event | None"
    undo: Callable[[], None]


class PendingChecks:
    """The device masks a bad step's writes at once, but the host counts the step until it hears otherwise.

    So rates that follow the step count are uploaded for each possible number of bad steps, and the device picks.
    """

    def __init__(self) -> None:
        self.number = 0  # of the step that is running, from 1
        self.owner: object = None  # the plan of the steps in flight
        self._in_flight: deque[_InFlight] = deque()
        self._problems: deque[str] = deque()
        self._bad: Tensor | None = None  # of the steps in flight

    def unknown(self) -> tuple[int, Tensor | None]:
        """How many steps are pending, and on the device, how many of those were bad."""
        return len(self._in_flight), self._bad

    def add(self, reports: Sequence[Report], undo: Callable[[], None]) -> None:
        """`undo` takes back the host's count of the step."""
        cells = reports[0].cells if len(reports) == 1 else torch.cat([report.cells for report in reports])
        if self._bad is None or self._bad.device != cells.device:
            self.settle(wait=True)
            self._bad = torch.zeros(1, dtype=torch.int64, device=cells.device)
        self._bad += cells.any()
        self._in_flight.append(_InFlight(self.number, reports, *_sent_to_host(cells), undo))

    def settle(self, wait: bool) -> None:
        """Takes in the flags that have arrived, or all of them."""
        while self._in_flight and (wait or len(self._in_flight) > _MAX_IN_FLIGHT or has_arrived(self._in_flight[0])):
            if self._in_flight[0].copied is not None:
                self._in_flight[0].copied.synchronize()
            step = self._in_flight.popleft()
            if self._bad is not None and step.cells.any():
                step.undo()
                self._bad -= 1
                parts = step.cells.split([len(report.cells) for report in step.reports])
                problems = (report.describe(part.tolist()) for report, part in zip(step.reports, parts))
                self._problems.append(f"step {step.number}: {next(filter(None, problems))}")

    def raise_problem(self, wait: bool) -> None:
        self.settle(wait)
        if self._problems:
            message = "\n".join(self._problems)
            self._problems.clear()
            raise InvalidBatchError(message)


class AwaitedReports(list[Report]):
    """For a caller that must know before it returns.

    Each report starts for the host as soon as it is made. When the host comes to wait for it, the rest of the step is
    queued behind it, so the device does not run dry.
    """

    def __init__(self, made: Iterable[Report] = ()) -> None:
        super().__init__()
        self._copies: list[tuple[Tensor, torch.cuda.Event | None]] = []
        for report in made:
            self.append(report)

    def append(self, report: Report) -> None:
        super().append(report)
        self._copies.append(_sent_to_host(report.cells))

    def raise_problem(self) -> None:
        for report, (cells, copied) in zip(self, self._copies):
            if copied is not None:
                copied.synchronize()
            if cells.any():
                raise InvalidBatchError(report.describe(cells.tolist()))


@contextmanager
def awaiting_checks() -> Iterator[None]:
    """For a forward pass alone. If it fails on a bad batch, the batch is named as the cause."""
    reports = AwaitedReports()
    try:
        with collecting(reports):
            yield
    finally:
        reports.raise_problem()


def _sent_to_host(cells: Tensor) -> tuple[Tensor, "torch.cuda.Event | None"]:
    on_host = cells.to("cpu", non_blocking=True, copy=True)
    return on_host, torch.cuda.current_stream(cells.device).record_event() if cells.is_cuda else None


def has_arrived(step: _InFlight) -> bool:
    return step.copied is None or step.copied.query()
