"""Learns, without waiting for the device, whether each step's batch was sound."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from compilepath.errors import InvalidBatchError
from compilepath.sparse.faults import Report

# The host stays at most this many steps ahead. The device has work queued all the while.
_MOST_IN_FLIGHT = 4


@dataclass
class _InFlight:
    number: int
    reports: Sequence[Report]
    cells: list[Tensor]  # on the host, once `copied`
    copied: "torch.cuda.Event | None"
    undo: Callable[[], None]


class Verdicts:
    """The device masks a bad step's writes at once, but the host counts the step until it hears otherwise.

    So rates that follow the step count are uploaded for each possible number of bad steps, and the device picks.
    """

    def __init__(self) -> None:
        self.number = 0  # of the step that is running, from 1
        self.owner: object = None  # the plan of the steps in flight
        self._in_flight: deque[_InFlight] = deque()
        self._problems: deque[str] = deque()
        self._bad_on_device: Tensor | None = None
        self._bad_on_host = 0

    def unknown(self) -> tuple[int, Tensor | None]:
        """How many steps have no verdict yet, and on the device, how many of those were bad."""
        if not self._in_flight or self._bad_on_device is None:
            return 0, None
        return len(self._in_flight), self._bad_on_device - self._bad_on_host

    def add(self, reports: Sequence[Report], undo: Callable[[], None]) -> None:
        """`undo` takes back the host's count of the step."""
        device, sound = reports[0].sound.device, reports[0].sound
        for report in reports[1:]:
            sound = sound & report.sound
        if self._bad_on_device is None or self._bad_on_device.device != device:
            self._bad_on_device = torch.full((1,), self._bad_on_host, device=device)
        self._bad_on_device += ~sound
        cells, copied = [report.cells.to("cpu", non_blocking=True, copy=True) for report in reports], None
        if device.type == "cuda":
            copied = torch.cuda.Event()
            copied.record(torch.cuda.current_stream(device))
        self._in_flight.append(_InFlight(self.number, reports, cells, copied, undo))

    def settle(self, wait: bool) -> None:
        """Takes in the verdicts that have arrived, or all of them."""
        while self._in_flight and (wait or len(self._in_flight) > _MOST_IN_FLIGHT or has_arrived(self._in_flight[0])):
            step = self._in_flight.popleft()
            if step.copied is not None:
                step.copied.synchronize()
            problems = [
                report.describe(cells.tolist()) for report, cells in zip(step.reports, step.cells) if cells.any()
            ]
            if problems:
                step.undo()
                self._bad_on_host += 1
                self._problems.append(f"step {step.number}: {problems[0]}")

    def raise_problem(self, wait: bool) -> None:
        self.settle(wait)
        if self._problems:
            message = "\n".join(self._problems)
            self._problems.clear()
            raise InvalidBatchError(message)


def has_arrived(step: _InFlight) -> bool:
    return step.copied is None or step.copied.query()
