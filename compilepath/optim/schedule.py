"""The host's share of an update: hyperparameters before it, and step counts after it."""

from array import array
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from compilepath._compat.autograd import add_to_each, version_of
from compilepath._compat.modules import note_step_taken
from compilepath.embedding.launch.cpp import advance_counts
from compilepath.kernels import transfers
from compilepath.optim.rules import Group
from compilepath.optim.slots import Slot, plain_numbers
from compilepath.stamps import Stamp


class Schedule:
    """Follows the groups of some slots. While nothing changes, a step reads none of them."""

    def __init__(self, slots: Sequence[Slot], by_row: bool) -> None:
        self.slots = slots
        self._by_row = by_row
        self._one_per_group = list({id(slot.owner.group): slot for slot in slots if not slot.owner.traced}.values())
        self._has_traced = any(slot.owner.traced for slot in slots)
        self._groups = [slot.owner.group for slot in self._one_per_group]
        self._seen: list[Group] | None = None
        self._stamp = Stamp(dict, self._groups)
        self._plain: dict[int, Group] = {}
        self.follows_step = False
        self._coefficients: list[float] | None = None
        self._first, self._made_state = True, False
        counted = [slot.state for slot in slots if slot.rule.counts_steps]
        self._count_addresses = array("q", [state["step"].data_ptr() for state in counted if _is_plain(state["step"])])
        self._other_counts = [state for state in counted if not _is_plain(state["step"])]
        self._mirrors: dict[int, tuple[int, float]] = {}
        self.holds()

    def holds(self) -> bool:
        """Takes in new hyperparameters. False when they call for another rule, such as weight decay turned on."""
        if self._made_state:  # nothing watches that state yet, and the user may have cleared it again
            return False
        if self.follows_step:
            self._coefficients = None
        if self._seen is not None and all(self._groups[at] == self._seen[at] for at in self._stamp.changed()):
            return True
        self._coefficients = None
        self._plain = {id(group): plain_numbers(group) for group in self._groups}
        # A tensor or a list can change in place, which a comparison with its copy would miss.
        self._seen = None if any(map(_can_change_in_place, self._groups)) else list(map(dict, self._groups))
        follows = (slot.rule.follows_step(self.group_of(slot)) for slot in self._one_per_group)
        self.follows_step = self._has_traced or any(follows)
        return all(slot.owner.rule(slot.parameter) == slot.rule for slot in self._one_per_group)

    def group_of(self, slot: Slot) -> Group:
        """Its hyperparameters for the coming step, as plain numbers."""
        return self._plain[id(slot.owner.group)]

    def coefficients(self, uncounted: int = 0) -> list[float]:
        """For the coming step, slot after slot, if the last `uncounted` steps did not happen.

        It is the same list as last time if nothing changed.
        """
        if self._coefficients is None:
            self._coefficients = self._compute(0)
        return self._compute(uncounted) if uncounted and self.follows_step else self._coefficients

    def _compute(self, uncounted: int) -> list[float]:
        known: dict[tuple[int, float, bool], tuple[float, ...]] = {}
        numbers: list[float] = []
        for slot in self.slots:
            if slot.owner.traced:
                numbers += slot.owner.traced.coefficients[id(slot.parameter)]
                continue
            taken = self._count(slot.state["step"]) - uncounted if slot.rule.counts_steps else float(not slot.fresh)
            key = (id(slot.owner.group), taken + 1, self._by_row and not slot.swept)
            if key not in known:
                compute = slot.rule.row_coefficients if key[2] else slot.rule.coefficients
                known[key] = compute(self._plain[key[0]], key[1])
            numbers += known[key]
        return numbers

    def _count(self, count: Tensor | int) -> float:
        if not isinstance(count, Tensor) or count.is_cpu:
            return float(count)
        # A fused optimizer counts on the device. Reading that waits, so it is read again only if others wrote to it.
        if self._mirrors.get(id(count), (None,))[0] != version_of(count):
            self._mirrors[id(count)] = (version_of(count), float(count))
        return self._mirrors[id(count)][1]

    def commit(self, by: int = 1) -> None:
        """Counts a step that has succeeded, or with -1, takes one back."""
        if self._count_addresses:
            advance_counts(self._count_addresses, by)
        on_device = []
        for state in self._other_counts:
            if isinstance(state["step"], Tensor) and not state["step"].is_cpu:
                on_device.append(state["step"])
            else:
                state["step"] += by
        if on_device:
            counts = [self._count(count) + by for count in on_device]
            add_to_each(on_device, by)
            self._mirrors = {id(tensor): (version_of(tensor), count) for tensor, count in zip(on_device, counts)}
        if self._first:
            self._first, self._coefficients = False, None
            for slot in self.slots:
                note_step_taken(slot.owner.optimizer)
                if slot.fresh:
                    slot.owner.optimizer.state[slot.parameter].update(slot.state)
                    slot.fresh, self._made_state = False, True


class Upload:
    """Coefficients on a device, always at the same address, so that a recorded graph finds them."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._numbers: list[float] | None = None
        self.tensor = torch.empty(0)

    def put(self, choices: list[list[float]], chosen: Tensor | None, device: torch.device) -> Tensor:
        """`chosen`, on the device, picks one of the lists."""
        if (
            len(choices) == 1
            and (choices[0] is self._numbers or choices[0] == self._numbers)
            and self.tensor.device == device
        ):
            return self.tensor
        self._numbers = choices[0] if len(choices) == 1 else None
        numbers = torch.frombuffer(array("d", chain(*choices, [0.0])), dtype=torch.float64)[:-1]
        if self.tensor.device != device or self.tensor.shape != (len(choices[0]),) or self.tensor.dtype != self._dtype:
            with torch.inference_mode(False):
                self.tensor = torch.empty(len(choices[0]), dtype=self._dtype, device=device)
        if chosen is not None and len(choices) > 1:
            on_device = transfers.send(numbers.to(self._dtype).view(len(choices), -1), device)
            torch.index_select(on_device, 0, chosen.to(device), out=self.tensor[None])
        elif device.type == "cpu":
            self.tensor.copy_(numbers)
        else:
            self.tensor.copy_(transfers.pinned(numbers.to(self._dtype), device), non_blocking=True)
        return self.tensor


def _is_plain(count: object) -> bool:
    return isinstance(count, Tensor) and count.is_cpu and count.dtype == torch.float32


def _can_change_in_place(group: Group) -> bool:
    values = [*(value for key, value in group.items() if not key.startswith("param")), *group.get("betas", ())]
    return any(isinstance(value, Tensor | list) for value in values)
