"""Lets a sweep skip the rows that have come to rest.

With no gradient, a row under Adam or momentum moves less at every step, until eager's own step rounds to nothing. From
then on only its state decays, and that can wait: until the row's next gradient, or until anything uses the state.
Weights never wait.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from compilepath._compat.memory import is_alone
from compilepath._compat.tripwire import Tripwire, memory_of
from compilepath.embedding.launch import cpp
from compilepath.embedding.targets import Sweep, Target
from compilepath.errors import log
from compilepath.interrupts import deferred_interrupts
from compilepath.kernels import clock, transfers
from compilepath.kernels.formula import MAX_STATES, Formula
from compilepath.kernels.variant import Action
from compilepath.optim.rules import Rest
from compilepath.optim.slots import Slot

_MAX_STEPS = 4096  # between catching up. The clock has a row for each, and every step multiplies them all.
_CAUGHT_UP_AT_ONCE = 1 << 22  # lines, on a GPU
_RATE_GROWTH = 4  # a warm-up wakes every row once for each such factor

# A step's graphs share them, so that a change of graph wakes no row.
_known: "WeakValueDictionary[tuple[Any, ...], RestingRows]" = WeakValueDictionary()
lock = threading.RLock()  # a thread that reads state must not catch up in the middle of a sweep


def resting_rows(slots: Sequence[Slot], formula: Formula, language: str) -> "RestingRows":
    """For slots of one parameter group."""
    key = (formula, language, *((id(tensor), memory_of(tensor)) for slot in slots for tensor in slot.tensors))
    return _known.get(key) or _known.setdefault(key, RestingRows(slots, formula, language))


class RestingRows:
    """The host's part is in `prepare`. A CUDA graph may replay the rest of a step: the sweep, then `count_step`."""

    def __init__(self, slots: Sequence[Slot], formula: Formula, language: str) -> None:
        self._formula, self._states, self._in_cpp = formula, [slot.tensors for slot in slots], language == cpp.LANGUAGE
        with torch.inference_mode(False), slots[0].parameter.device:
            self._clock = torch.zeros(clock.DECAYS + (_MAX_STEPS + 1) * MAX_STATES, dtype=torch.float64)
            self._decays = self._clock[clock.DECAYS :].view(-1, MAX_STATES)
            self._given, self._steps = self._clock[: clock.STEPS], self._clock[clock.STEPS : clock.DECAYS]
            self.records = [self._new_records(slot.parameter.numel()) for slot in slots]
        self._wires: list[list[Tripwire]] = []
        self._prepared, self._highest_rate, self._epsilon = 0, 0.0, 0.0
        self._numbers: list[float] = []
        self._stream: torch.cuda.Stream | None = None
        self._explained = False
        self._reset()

    def _new_records(self, elements: int) -> tuple[Tensor, ...]:
        """For `Sweep.resting`: the clock, and the step that last wrote each line's state. C++ also has a bit for each
        line that moves, and its packs."""
        lines, tasks = -(-elements // clock.LINE), elements // (clock.LINE * clock.TASK_LINES)
        moving = torch.empty(-(-lines // 64) if self._in_cpp else 0, dtype=torch.int64)
        packs = torch.empty(tasks if self._in_cpp else 0, clock.pack_words(self._formula.states), dtype=torch.int32)
        return self._clock, torch.empty(lines, dtype=torch.int16), moving, packs

    def _reset(self) -> None:
        self._clock[: clock.DECAYS].zero_()
        self._decays.fill_(1)
        for _, written, moving, packs in self.records:
            written.zero_()
            moving.fill_(-1)
            packs[:, 0] = 0
        self._prepared, self._numbers = 0, []

    def prepare(self, rest: Rest | None) -> None:
        """With None, the coming sweep moves every row and leaves its state current."""
        with lock:
            is_full = self._prepared == _MAX_STEPS
            if rest is None or is_full or rest.rate > self._highest_rate or rest.epsilon != self._epsilon:
                self.catch_up()
            if rest is None or not (self._wires or self._start(rest)):
                return
            self._prepared += 1
            self._stream = torch.cuda.current_stream(self._clock.device) if self._clock.is_cuda else None
            headroom = self._highest_rate / rest.rate if rest.rate else torch.inf
            numbers = [1, rest.shrink, headroom, *rest.decays, *[1] * (MAX_STATES - len(rest.decays))]
            if numbers != self._numbers:
                self._numbers, on_host = numbers, torch.tensor(numbers, dtype=torch.float64, device="cpu")
                self._given.copy_(transfers.pinned(on_host, self._clock.device), non_blocking=True)

    def count_step(self, valid: Tensor | None) -> None:
        happened = self._given[clock.IS_ON] if valid is None else self._given[clock.IS_ON] * valid
        # A replay may come at any step, but the host's own sweep needs only the steps so far.
        decays = self._decays[: self._prepared + 1] if self._in_cpp else self._decays
        decays.mul_(self._given[clock.STEP_DECAYS :] ** happened)
        decays.clamp_(min=torch.finfo(torch.float32).tiny)  # an infinite state stays so
        decays.index_fill_(0, self._steps.add_(happened).long(), 1)

    def catch_up(self) -> None:
        """Makes all state current. Its user may write to it, so every row counts as moving again."""
        with lock, deferred_interrupts():
            if not self._wires:
                return
            with self._after_the_sweeps():
                self._apply_decays([[wire.plain for wire in wires] for wires in self._wires])
                self._reset()
            for wire in (wire for wires in self._wires for wire in wires):
                wire.remove()
            self._wires = []

    @contextlib.contextmanager
    def _after_the_sweeps(self) -> Iterator[None]:
        """The state's user may be on another stream."""
        with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream), torch.no_grad():
            yield
        if self._stream is not None:
            torch.cuda.current_stream(self._clock.device).wait_stream(self._stream)

    def _apply_decays(self, states: list[list[Tensor]]) -> None:
        if self._in_cpp:
            sweeps = (Sweep(self._formula, 0, records) for records in self.records)
            targets = [Target(0, Action.COLLECT, own[0], own, how) for own, how in zip(states, sweeps)]
            cpp.catch_up(targets, self._formula)
            return
        for own, (_, written, *_) in zip(states, self.records):
            for state, decays in zip(own, self._decays.float().unbind(1)):
                parts = state.view(-1).split(_CAUGHT_UP_AT_ONCE * clock.LINE)
                for part, steps in zip(parts, written.split(_CAUGHT_UP_AT_ONCE)):
                    factors, whole = decays[(steps % clock.AT_REST).int()], len(part) // clock.LINE
                    part[: whole * clock.LINE].view(-1, clock.LINE).mul_(factors[:whole, None])
                    part[whole * clock.LINE :].mul_(factors[-1:])

    def _start(self, rest: Rest) -> bool:
        if not all(is_alone(tensor) for state in self._states for tensor in state):
            if not self._explained:
                self._explained = True
                log.warning("compilepath: every row of some tables is stepped while their optimizer state has a view.")
            return False
        if rest.rate > self._highest_rate:
            self._highest_rate = rest.rate * (_RATE_GROWTH if self._highest_rate else 1)
        self._epsilon = rest.epsilon
        self._wires = [[Tripwire(tensor, self.catch_up) for tensor in state] for state in self._states]
        return True
