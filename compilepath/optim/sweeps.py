"""Updates tables under rules that also move rows outside the batch, with no gradient of a table's size."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from compilepath.embedding.targets import Sweep, Target, UpdateArgs
from compilepath.kernels.formula import Formula
from compilepath.kernels.variant import Action
from compilepath.optim import resting
from compilepath.optim.rules import Rule
from compilepath.optim.schedule import Schedule
from compilepath.optim.slots import Slot

_SKIP_LINES = ("cpp", "triton")  # torch's operators would gain nothing by it


@functools.cache
def _formula(rule: Rule, coefficients: int) -> Formula:
    return Formula(rule.apply, len(rule.state_names), coefficients)


class Sweeps:
    """The targets of some slots, whose coefficients follow one another from `first_coefficient` on."""

    def __init__(self, slots: Sequence[Slot], first_coefficient: int) -> None:
        counts = [slot.coefficient_count for slot in slots]
        self._slots, self._firsts = slots, list(accumulate(counts, initial=first_coefficient))
        self._formulas = {slot: _formula(slot.rule, count) for slot, count in zip(slots, counts)}
        self._resting: list[tuple[Slot, resting.RestingRows]] = []
        self._targets: list[Target] = []

    def targets(self, language: str) -> list[Target]:
        if not self._targets:
            records = self._let_rest(language) if language in _SKIP_LINES else {}
            for slot, first in zip(self._slots, self._firsts):
                sweep = Sweep(self._formulas[slot], first, records.get(slot, ()))
                self._targets.append(Target(id(slot.parameter), Action.COLLECT, slot.parameter, slot.tensors, sweep))
        return self._targets

    def _let_rest(self, language: str) -> dict[Slot, Sequence[Tensor]]:
        by_group: dict[int, list[Slot]] = defaultdict(list)
        for slot in self._slots:
            # In half precision, state decays by how each step rounds it.
            if slot.may_rest and slot.parameter.dtype == torch.float32:
                by_group[id(slot.owner.group)].append(slot)
        records: dict[Slot, Sequence[Tensor]] = {}
        for slots in by_group.values():
            rows = resting.resting_rows(slots, self._formulas[slots[0]], language)
            self._resting.append((slots[0], rows))
            records.update(zip(slots, rows.records))
        return records

    def prepare(self, schedule: Schedule) -> None:
        for slot, rows in self._resting:
            rows.prepare(slot.rule.rest(schedule.group_of(slot)))

    @contextlib.contextmanager
    def stepping(self, step: UpdateArgs, language: str) -> Iterator[None]:
        # Clipping by a norm that is NaN turns eager's whole gradient to NaN. Triton's kernel sees to that itself.
        spoils_all = language == "cpp" and step.scale is not None and not step.scale.isfinite()
        with resting.lock if self._resting else contextlib.nullcontext():
            for _, rows in self._resting if spoils_all else ():
                rows.catch_up()
            yield
            for _, rows in self._resting:
                rows.count_step(step.valid)
