"""Decides how a whole-step graph trains each parameter, and holds what it needs at run time."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from compilepath.distributed import ShardedModel
from compilepath.embedding.batch import Call
from compilepath.guard import Guard
from compilepath.kernels.library import new_handle, owner_if_handle, owner_of
from compilepath.optim import rows, slots
from compilepath.optim.built_in import BuiltInUpdate
from compilepath.optim.hooks import ParameterHooks, has_accumulation_hooks
from compilepath.optim.rules import Rule
from compilepath.optim.schedule import Schedule, Upload
from compilepath.runtime.accumulation import Accumulation
from compilepath.runtime.cuda_graphs import outside
from compilepath.runtime.pending_checks import PendingChecks
from compilepath.runtime.replay import Recorder


@dataclass(frozen=True)
class Training:
    """What the user asked of a step."""

    optimizers: Sequence[Optimizer]
    max_grad_norm: float | None
    accumulation: Accumulation
    pending_checks: PendingChecks = field(default_factory=PendingChecks)
    recorder: Recorder = field(default_factory=Recorder)
    sharded: ShardedModel | None = None

    def is_replicated(self, parameter: Tensor) -> bool:
        return self.sharded is not None and self.sharded.is_replicated(parameter)


class Hooks(Enum):
    """What a graph does with the gradient hooks of parameters."""

    ABSENT = auto()  # it holds both passes, and would skip them
    TRACED = auto()  # compiled autograd has put them into it
    CALLED = auto()  # an operator in it runs their Python


class UnservedHook(slots.NeedsEager):
    """The next kind of `Hooks` would serve."""


class Update(NamedTuple):
    """A parameter with a dense gradient, as the graph sees it."""

    position: int | None  # among the forward graph's inputs; None for a table that only lookups read
    is_table: bool
    rule: Rule | None  # None: no optimizer has it, so its gradient is returned
    in_backward: bool
    coefficients: int
    layouts: tuple[Any, ...]  # of the parameter, and the inputs that it adds
    is_added: bool  # the parameter itself is the first of those inputs
    calls_hooks: bool


class Structure(NamedTuple):
    """All of a plan that is compiled in. Tables that are updated by row add nothing, however many there are."""

    updates: tuple[Update, ...]
    clips_rows: bool


class Plan:
    """Raises `NeedsEager` if the step cannot be one graph. `guard` then tells when to ask again."""

    def __init__(
        self,
        training: Training,
        inputs: Sequence[Any],
        differentiated: Sequence[int],
        lookups: Sequence[tuple[int, Sequence[int]]],
        guard: Guard,
        hooks: Hooks = Hooks.ABSENT,
    ) -> None:
        self._hooks, self._hooked = hooks, ParameterHooks()
        self.handle = new_handle(self)
        self._training, self._guard = training, guard
        self._called = [owner_of(inputs[position]).tables.select(features) for position, features in lookups]
        handles = {position: value for position, value in enumerate(inputs) if owner_if_handle(value)}
        self._lookups = [(position, owner_of(handle), owner_of(handle).tables) for position, handle in handles.items()]
        self._bound: list[tuple[int, Tensor]] = []
        self._dense_tables: list[Tensor] = []
        self.extra_inputs: list[Tensor] = []
        self.updated: list[Tensor] = []  # the parameter of each of `structure.updates`
        self.unowned: list[int | Tensor] = []
        self._stepped: list[Tensor] = []  # the parameters that the ordinary optimizers step

        slots.require_no_global_hooks(guard)
        self._owners = slots.read_owners(training.optimizers, guard)
        tables = {id(t): t for each in self._called for t in each.parameters if t.requires_grad}
        if len({each.device for each in self._called}) > 1:
            raise slots.NeedsEager("the tables are on several devices")
        positions = {id(value): position for position, value in enumerate(inputs) if isinstance(value, Tensor)}
        direct = {id(inputs[position]): inputs[position] for position in differentiated}

        updates: list[Update] = []
        dense: list[slots.Slot] = []
        by_row: dict[bool, list[slots.Slot]] = {True: [], False: []}
        for key, parameter in {**direct, **tables}.items():
            position, slot = positions.get(key), self._slot(parameter)
            hooked = self._calls_hooks(parameter, slot, key in tables)
            # A table that the graph also reads directly must be written by the graph, to keep the two in order.
            needs_gradient = hooked or training.is_replicated(parameter)
            if slot and key in tables and position is None and slot.rule.row_action and not needs_gradient:
                by_row[slot.owner.in_backward].append(slot)
                continue
            updates.append(self._dense_update(parameter, position, key in tables, slot, hooked))
            self.updated.append(parameter)
            dense += [slot] if slot else []

        self._immediate, self._deferred = rows.RowUpdater(by_row[True]), rows.RowUpdater(by_row[False])
        written = [*self._immediate.tables, *self._deferred.tables, *self._dense_tables]
        written += {id(t): t for _, _, each in self._lookups if each.own_update for t in each.weights}.values()
        others = [v for v in inputs if type(v) in (Tensor, torch.nn.Parameter) and id(v) not in tables]
        rows.require_apart(written, [other for other in others if other.layout == torch.strided])
        self._dense = {
            now: Schedule([slot for slot in dense if slot.owner.in_backward == now], by_row=False)
            for now in (True, False)
        }
        schedules = (*self._dense.values(), self._immediate.schedule, self._deferred.schedule)
        self._schedules = [schedule for schedule in schedules if schedule.slots]
        self._upload = Upload(
            torch.float64 if any(s.parameter.dtype == torch.float64 for s in dense) else torch.float32
        )
        self._updaters = [updater for updater in (self._immediate, self._deferred) if updater.tables]
        self._built_in = [each.own_update for each in self._called if isinstance(each.own_update, BuiltInUpdate)]
        # Then the host must know at once whether the batch was valid.
        self.awaits_checks = training.accumulation.steps > 1 or any(s.fresh for each in schedules for s in each.slots)
        self.device = next((t.device for t in (*direct.values(), *written)), torch.device("cpu"))
        if any(slot.parameter.device != self.device for slot in dense):
            raise slots.NeedsEager("the parameters are on several devices")
        self.structure = Structure(tuple(updates), bool(by_row[False]) and training.max_grad_norm is not None)
        self.dense_table_bytes = sum(table.nbytes for table in self._dense_tables if not training.is_replicated(table))

    def _slot(self, parameter: Tensor) -> slots.Slot | None:
        if not parameter.is_leaf and type(parameter) not in slots.VIEWS:
            raise slots.NeedsEager("the batch holds a tensor that was computed from trainable ones")
        owner = slots.attached_owner(parameter, self._guard) or self._owners.get(id(parameter))
        if owner is None:
            return None
        if not owner.in_backward:
            self._stepped.append(parameter)
        return slots.read_slot(parameter, owner, self._guard)

    def _calls_hooks(self, parameter: Tensor, slot: slots.Slot | None, is_table: bool) -> bool:
        """Autograd itself runs the hooks of a tensor that no optimizer has, when the graph has given its gradient."""
        if (slot is None and self._hooks is not Hooks.TRACED) or not self._guard.gradient_hooks(parameter):
            return False
        after_accumulation = self._guard.value(has_accumulation_hooks, parameter)
        if self._hooks is Hooks.TRACED and slot and not is_table and not after_accumulation:
            return False
        if self._hooks is not Hooks.CALLED or slot is None:
            raise UnservedHook("a parameter has a gradient hook")
        if after_accumulation and self._training.accumulation.steps > 1:
            raise slots.NeedsEager("a post-accumulate-grad hook must see gradients accumulate in .grad")
        self._hooked.slots.append(slot)
        return True

    def _dense_update(
        self, parameter: Tensor, position: int | None, is_table: bool, slot: slots.Slot | None, hooked: bool
    ) -> Update:
        is_added = position is None or (self._hooks is not Hooks.ABSENT and bool(slot or is_table))
        added = [parameter] if is_added else []
        if is_table:
            if any(id(parameter) in each.sparse for each in self._called):
                raise slots.NeedsEager("a sparse=True table has an update that needs its sparse gradient")
            self._dense_tables.append(parameter)
        if position is not None and (slot or is_table):
            self._bound.append((position, parameter))
        coefficients = 0
        if slot is None:
            self.unowned.append(parameter if position is None else position)
        else:
            if not slot.rule.has_dense_form:
                raise slots.NeedsEager(f"{type(slot.owner.optimizer).__name__} would get a dense gradient")
            self._guard.value(Tensor.data_ptr, parameter)
            added += slot.tensors
            if self._training.accumulation.steps > 1 and not slot.owner.in_backward:
                added.append(self._training.accumulation.buffer(parameter))
            coefficients = len(slot.rule.coefficients(slots.plain_numbers(slot.owner.group), 1))
        self.extra_inputs += added
        described = [parameter, *added] if slot else added  # Dynamo's guards can miss an assignment to `.data`
        layouts = tuple((tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in described)
        rule, in_backward = (slot.rule, slot.owner.in_backward) if slot else (None, False)
        return Update(position, is_table, rule, in_backward, coefficients, layouts, is_added, hooked)

    def holds(self, inputs: Sequence[Any]) -> bool:
        return (
            all(inputs[at] is lookup.handle and lookup.tables is tables for at, lookup, tables in self._lookups)
            and all(inputs[position] is parameter for position, parameter in self._bound)
            and all(id(inputs[each]) not in self._owners for each in self.unowned if isinstance(each, int))
            and self._guard.holds()
            and all(schedule.holds() for schedule in self._schedules)
        )

    def continues_window(self) -> bool:
        return self._training.accumulation.is_served_by(self._stepped, self._deferred.tables)

    def prepare(self) -> Tensor:
        """Uploads every rule's coefficients, and returns those that the graph takes.

        They are: whether the ordinary optimizers step this time, then each dense update's, in-backward ones first.
        """
        unknown, bad = self._training.pending_checks.unknown()
        for updater in self._updaters:
            updater.prepare(unknown, bad)
        for update in self._built_in:
            update.prepare()
        now, later, is_last = self._dense[True], self._dense[False], self._training.accumulation.is_last
        choices = range(unknown + 1 if now.follows_step or later.follows_step else 1)
        return self._upload.put(
            [[is_last, *now.coefficients(n), *later.coefficients(n)] for n in choices], bad, self.device
        )

    def commit(self, by: int = 1) -> None:
        """Counts a step that has succeeded, or with -1, takes one back."""
        accumulation = self._training.accumulation
        for part in (
            self._immediate,
            self._dense[True],
            *((self._deferred, self._dense[False]) * accumulation.is_last),
        ):
            if part.slots:
                part.commit(by)
        if accumulation.steps > 1:
            accumulation.advance(self._stepped)
        self._hooked.undo_unwanted_updates()

    def abandon(self) -> None:
        """After a bad batch."""
        self._training.accumulation.drop_uncounted()

    # The operators in `ops.update` call the rest.

    def dense_gradients(self, calls: list[Call]) -> list[Tensor]:
        return rows.dense_gradients({id(table): table for table in self._dense_tables}, self._called, calls)

    def run_hooks(self, grads: list[Tensor]) -> list[Tensor]:
        return self._hooked.run(grads)

    # What an accumulation window holds differs from batch to batch, so that work stays outside a recording.

    def squared_norm(self, calls: list[Call]) -> Tensor:
        if self._training.accumulation.steps == 1:
            return self._deferred.squared_norm(self._called, calls)
        total = calls[0].grad.new_zeros(())
        outside(functools.partial(self._add_window_norm, calls, total))
        return total

    def _add_window_norm(self, calls: list[Call], total: Tensor) -> None:
        accumulation = self._training.accumulation
        if accumulation.is_last:
            total += self._deferred.squared_norm(accumulation.called + self._called, accumulation.calls + calls)

    def update(self, calls: list[Call], valid: Tensor | None, scale: Tensor | None) -> None:
        rows.run_own_updates(self._called, calls, valid)
        if self._immediate.tables:
            self._immediate.update(self._called, calls, None, valid)
        if self._deferred.tables and self._training.accumulation.steps == 1:
            self._deferred.update(self._called, calls, scale, valid)
        elif self._deferred.tables:
            outside(functools.partial(self._hold_or_update, calls, valid, scale))

    def _hold_or_update(self, calls: list[Call], valid: Tensor | None, scale: Tensor | None) -> None:
        accumulation = self._training.accumulation
        if accumulation.is_last:
            self._deferred.update(accumulation.called + self._called, accumulation.calls + calls, scale, valid)
        else:
            accumulation.hold(self._called, calls, self._deferred.tables)
