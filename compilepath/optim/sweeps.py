"""Updates tables under rules that also move rows outside the batch, with no gradient of a table's size."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from compilepath.embedding.batch import Call
from compilepath.embedding.tables import TableSet
from compilepath.embedding.targets import Sweep, Target
from compilepath.kernels.formula import Formula
from compilepath.kernels.variant import Action
from compilepath.optim import resting
from compilepath.optim.rules import Rule
from compilepath.optim.schedule import Schedule
from compilepath.optim.slots import Slot

_SUMMED_AT_ONCE = 1 << 20  # a longer dot product gathers visible rounding


class Penalties(NamedTuple):
    """What penalties on whole tables add to a step's gradients: each table times a factor."""

    tables: Sequence[Tensor]
    factors: Tensor

    def of(self, tables: Sequence[Tensor]) -> Tensor:
        """The whole factor of each."""
        factors: dict[int, Tensor] = {}
        for table, factor in zip(self.tables, self.factors.unbind()):
            factors[id(table)] = factors[id(table)] + factor if id(table) in factors else factor
        zero = self.factors.new_zeros(())
        return torch.stack([factors.get(id(table), zero) for table in tables])


def sum_of_squares(table: Tensor) -> Tensor:
    return torch.stack([part.dot(part) for part in table.detach().view(-1).split(_SUMMED_AT_ONCE)]).sum()


def penalties_squared_norm(
    penalties: Penalties, tables: Sequence[Tensor], called: Sequence[TableSet], calls: Sequence[Call]
) -> Tensor:
    """What they add to the squared norm of these tables' gradients: |g + cW|² - |g|² = 2c<g, W> + c²|W|²."""
    total, penalised = penalties.factors.new_zeros(()), set(map(id, penalties.tables))
    products: dict[int, Tensor] = {}  # by call and column. A lookup is linear, so they add up to <g, W>.
    for table, factor in zip(tables, penalties.of(tables)):
        if id(table) not in penalised:
            continue
        total += factor * factor * sum_of_squares(table)
        for index, (each, (bags, grad)) in enumerate(zip(called, calls)):
            for _, feature in each.uses.get(id(table), ()):
                if index not in products:
                    each.kernels.pool(each, bags, pooled := grad.new_empty(grad.shape))
                    products[index] = (pooled * grad).sum(0)
                total += 2 * factor * products[index].narrow(0, feature.column, table.size(1)).sum()
    return total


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
            records = self._let_rest() if language == "cpp" else {}
            for slot, first in zip(self._slots, self._firsts):
                sweep = Sweep(self._formulas[slot], first, records.get(slot, ()))
                self._targets.append(Target(id(slot.parameter), Action.COLLECT, slot.parameter, slot.tensors, sweep))
        return self._targets

    def _let_rest(self) -> dict[Slot, Sequence[Tensor]]:
        by_group: dict[int, list[Slot]] = defaultdict(list)
        for slot in self._slots:
            # In half precision, state decays by how each step rounds it.
            if slot.may_rest and slot.parameter.dtype == torch.float32:
                by_group[id(slot.owner.group)].append(slot)
        records: dict[Slot, Sequence[Tensor]] = {}
        for slots in by_group.values():
            rows = resting.resting_rows(slots, self._formulas[slots[0]])
            self._resting.append((slots[0], rows))
            records.update(zip(slots, rows.records))
        return records

    @contextlib.contextmanager
    def stepping(self, schedule: Schedule, scale: Tensor | None) -> Iterator[None]:
        # Clipping by a norm that is NaN turns eager's whole gradient to NaN.
        spoils_all = bool(self._resting) and scale is not None and not scale.isfinite()
        rests = [
            (rows, None if spoils_all else slot.rule.rest(schedule.group_of(slot))) for slot, rows in self._resting
        ]
        with resting.lock if rests else contextlib.nullcontext():
            for rows, rest in rests:
                rows.before_sweep(rest)
            yield
            for rows, rest in rests:
                rows.after_sweep(rest)
