"""Lets a sweep on the CPU skip the rows that have come to rest.

With no gradient, a row under Adam or momentum moves less at every step, until eager's own step rounds to nothing. From
then on only its state decays, and that can wait: until the row's next gradient, or until anything uses the state.
Weights never wait.
"""

import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch

from compilepath._compat.memory import is_alone
from compilepath._compat.tripwire import Tripwire, memory_of
from compilepath.embedding.launch import cpp
from compilepath.embedding.targets import Sweep, Target
from compilepath.errors import log
from compilepath.interrupts import deferred_interrupts
from compilepath.kernels.formula import MAX_STATES, Formula
from compilepath.kernels.variant import Action
from compilepath.optim.rules import Rest
from compilepath.optim.slots import Slot

_MAX_STEPS = 4096  # between catching up. The clock has a row for each, and every step multiplies them all.
_HEADER = 3  # as `Clock` in sweep.cpp
_RATE_GROWTH = 4  # a warm-up wakes every row once for each such factor

# A step's graphs share them, so that a change of graph wakes no row.
_known: "WeakValueDictionary[tuple[Any, ...], RestingRows]" = WeakValueDictionary()
lock = threading.RLock()  # a thread that reads state must not catch up in the middle of a sweep


def resting_rows(slots: Sequence[Slot], formula: Formula) -> "RestingRows":
    """For slots of one parameter group."""
    key = (formula, *((id(tensor), memory_of(tensor)) for slot in slots for tensor in slot.tensors))
    return _known.get(key) or _known.setdefault(key, RestingRows(slots, formula))


class RestingRows:
    def __init__(self, slots: Sequence[Slot], formula: Formula) -> None:
        self._formula, self._states = formula, [slot.tensors for slot in slots]
        with torch.inference_mode(False), torch.device("cpu"):
            self._clock = torch.zeros(_HEADER + (_MAX_STEPS + 1) * MAX_STATES, dtype=torch.float64)
            counts = [-(-slot.parameter.numel() // cpp.LINE) for slot in slots]
            # For `Sweep.resting`: the clock, the step that last wrote each line's state, and a bit for each that moves.
            self.records = [
                (self._clock, torch.empty(each, dtype=torch.int16), torch.empty(-(-each // 64), dtype=torch.int64))
                for each in counts
            ]
        self._header, self._decays = (
            self._clock.numpy()[:_HEADER],
            self._clock.numpy()[_HEADER:].reshape(-1, MAX_STATES),
        )
        self._wires: list[list[Tripwire]] = []
        self._now, self._highest_rate, self._epsilon = 0, 0.0, 0.0
        self._explained = False

    def before_sweep(self, rest: Rest | None) -> None:
        """With None, the coming sweep moves every row and leaves its state current."""
        if rest is None or self._now == _MAX_STEPS or rest.rate > self._highest_rate or rest.epsilon != self._epsilon:
            self.catch_up()
        if rest is not None and (self._wires or self._start(rest)):
            self._header[:] = self._now + 1, rest.shrink, self._highest_rate / rest.rate if rest.rate else torch.inf
        else:
            self._header[0] = 0

    def after_sweep(self, rest: Rest | None) -> None:
        if rest is not None and self._wires:
            self._now += 1
            earlier = self._decays[: self._now, : len(rest.decays)]
            earlier *= rest.decays
            earlier.clip(min=torch.finfo(torch.float32).tiny, out=earlier)  # an infinite state stays so

    def catch_up(self) -> None:
        """Makes all state current. Its user may write to it, so every row counts as moving again."""
        with lock, deferred_interrupts():
            if not self._wires:
                return
            states = [[wire.plain for wire in wires] for wires in self._wires]
            sweeps = (Sweep(self._formula, 0, records) for records in self.records)
            cpp.catch_up(
                [Target(0, Action.COLLECT, own[0], own, how) for own, how in zip(states, sweeps)], self._formula
            )
            for wire in (wire for wires in self._wires for wire in wires):
                wire.remove()
            self._wires, self._now = [], 0
            self._header[0] = 0  # the first launch of a sweep reads addresses, and so comes here

    def _start(self, rest: Rest) -> bool:
        if not all(is_alone(tensor) for state in self._states for tensor in state):
            if not self._explained:
                self._explained = True
                log.warning("compilepath: every row of some tables is stepped while their optimizer state has a view.")
            return False
        if rest.rate > self._highest_rate:
            self._highest_rate = rest.rate * (_RATE_GROWTH if self._highest_rate else 1)
        self._epsilon = rest.epsilon
        self._decays.fill(1)
        for _, written, moving in self.records:
            written.zero_()
            moving.fill_(-1)
        self._wires = [[Tripwire(tensor, self.catch_up) for tensor in state] for state in self._states]
        return True
