"""The host's share of an update: hyperparameters before it, and step counts after it."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from compilepath._compat.modules import note_step_taken
from compilepath.kernels.cpp.launch import advance_counts
from compilepath.optim.rules import Group
from compilepath.optim.slots import Slot, plain_numbers


class Schedule:
    """Follows the groups of some slots. While nothing changes, a step costs one list comparison."""

    def __init__(self, slots: Sequence[Slot], by_row: bool) -> None:
        self.slots = slots
        self._by_row = by_row
        self._one_per_group = list({id(slot.owner.group): slot for slot in slots}.values())
        self._groups = [slot.owner.group for slot in self._one_per_group]
        self._seen: list[Group] | None = None
        self._plain: dict[int, Group] = {}
        self._follows_step = False
        self._coefficients: list[float] | None = None
        self._first = True
        counted = [slot.state for slot in slots if slot.rule.counts_steps]
        self._count_addresses = array("q", [state["step"].data_ptr() for state in counted if _is_plain(state["step"])])
        self._other_counts = [state for state in counted if not _is_plain(state["step"])]

    def holds(self) -> bool:
        """Takes in new hyperparameters. False when they call for another rule, such as weight decay turned on."""
        if self._groups == self._seen:
            return True
        self._coefficients = None
        self._plain = {id(group): plain_numbers(group) for group in self._groups}
        # A tensor or a list can change in place, which a comparison with its copy would miss.
        self._seen = None if any(map(_can_change_in_place, self._groups)) else list(map(dict, self._groups))
        self._follows_step = any(s.rule.follows_step(self._plain[id(s.owner.group)]) for s in self._one_per_group)
        return all(slot.owner.rule() == slot.rule for slot in self._one_per_group)

    def coefficients(self) -> list[float]:
        """For the coming step, slot after slot. It is the same list as last time if nothing changed."""
        if self._coefficients is None or self._follows_step:
            known: dict[tuple[int, float], tuple[float, ...]] = {}
            self._coefficients = []
            for slot in self.slots:
                key = (id(slot.owner.group), _steps_taken(slot) + 1)
                if key not in known:
                    compute = slot.rule.row_coefficients if self._by_row else slot.rule.coefficients
                    known[key] = compute(self._plain[key[0]], key[1])
                self._coefficients += known[key]
        return self._coefficients

    def commit(self) -> None:
        """Counts a step that has succeeded."""
        if self._count_addresses:
            advance_counts(self._count_addresses, 1)
        for state in self._other_counts:
            state["step"] += 1
        if self._first:
            self._first, self._coefficients = False, None
            for slot in self.slots:
                note_step_taken(slot.owner.optimizer)
                if slot.fresh:
                    slot.owner.optimizer.state[slot.parameter].update(slot.state)
                    slot.fresh = False


def _is_plain(count: object) -> bool:
    return isinstance(count, Tensor) and count.is_cpu and count.dtype == torch.float32


def _can_change_in_place(group: Group) -> bool:
    values = [*(value for key, value in group.items() if not key.startswith("param")), *group.get("betas", ())]
    return any(isinstance(value, Tensor | list) for value in values)


def _steps_taken(slot: Slot) -> float:
    return float(slot.state["step"]) if slot.rule.counts_steps else float(not slot.fresh)
