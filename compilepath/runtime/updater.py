"""Carries out an update plan for one compiled step: before the graph, inside it, and after it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compilepath.compiler.routes import Hooks, needs_hooks_called
from compilepath.compiler.updates import DenseUpdate, TensorLayout, UpdateSpec
from compilepath.embedding.batch import Call
from compilepath.embedding.tables import TableSet
from compilepath.kernels.library import new_handle, owner_if_handle
from compilepath.optim import rows
from compilepath.optim.built_in import BuiltInUpdate
from compilepath.optim.hooks import ParameterHooks
from compilepath.optim.penalties import Penalties, penalties_on
from compilepath.optim.planner import SHARED_MEMORY, Decision, Method, UpdatePlan
from compilepath.optim.schedule import Schedule, Upload
from compilepath.optim.wrappers import Clipping
from compilepath.runtime.cuda_graphs import outside
from compilepath.runtime.training import Training


class Updater:
    """In-backward optimizers are "immediate". The others are "deferred": they wait for clipping and accumulation."""

    def __init__(
        self,
        plan: UpdatePlan,
        called: list[TableSet],
        penalised: list[Tensor],
        inputs: Sequence[Any],
        training: Training,
        hooks: Hooks,
    ) -> None:
        self.plan, self.handle = plan, new_handle(self)
        self._called, self._penalised, self._training = called, penalised, training
        self._lookups = [(at, each, each.tables) for at, each in enumerate(map(owner_if_handle, inputs)) if each]
        self._built_in = [each.own_update for each in called if isinstance(each.own_update, BuiltInUpdate)]

        self._immediate, self._deferred = (rows.RowUpdater(plan.slots_for(Method.ROWS, now)) for now in (True, False))
        self._by_row = [updater for updater in (self._immediate, self._deferred) if updater.tables]
        self._dense_immediate, self._dense_deferred = (
            Schedule(plan.slots_for(Method.DENSE, now), by_row=False) for now in (True, False)
        )
        schedules = (self._dense_immediate, self._dense_deferred, self._immediate.schedule, self._deferred.schedule)
        self._schedules = [schedule for schedule in schedules if schedule.slots]
        self._stepped = [slot.parameter for slot in (*self._dense_deferred.slots, *self._deferred.slots)]
        accumulates = training.accumulation.steps > 1
        # Then the host must know at once whether the batch was valid.
        is_fresh = any(slot.fresh for each in schedules for slot in each.slots)
        counts_steps = bool(plan.traced or plan.wrappers.schedules)
        self.awaits_checks = accumulates or is_fresh or training.scaling is not None or counts_steps

        dense = [each for each in plan.decisions if each.method is not Method.ROWS]
        self.dense_parameters = [each.access.parameter for each in dense]
        self.unowned: list[int | Tensor] = []  # an input by its position, as it may differ from batch to batch
        self._dense_tables = [each.access.parameter for each in dense if each.access.looked_up]
        self._bound: list[tuple[int, Tensor]] = []
        self._added_inputs: list[Tensor] = []
        self._hooked = ParameterHooks()
        positions = {id(value): position for position, value in enumerate(inputs)}
        updates = tuple(self._add_dense(each, positions.get(id(each.access.parameter)), hooks) for each in dense)

        is_double = any(each.slot and each.access.parameter.dtype == torch.float64 for each in dense)
        self._upload = Upload(torch.float64 if is_double else torch.float32)
        device = next((each.device for each in (*self.dense_parameters, *self._written())), torch.device("cpu"))
        defers_rows, unscales = bool(self._deferred.tables), training.scaling is not None
        max_norm, max_value, _ = plan.wrappers.clipping
        max_norm = training.max_grad_norm if max_norm is None else max_norm
        self.spec = UpdateSpec(updates, defers_rows, max_norm, accumulates, device, unscales, max_value)

    def _add_dense(self, decision: Decision, position: int | None, hooks: Hooks) -> DenseUpdate:
        parameter, is_table, slot = decision.access.parameter, decision.access.looked_up, decision.slot
        is_written = slot is not None or is_table
        is_added = position is None or (hooks is not Hooks.ABSENT and is_written)
        added = [parameter] if is_added else []
        if position is not None and is_written:
            self._bound.append((position, parameter))
        if slot is None:
            self.unowned.append(parameter if position is None else position)
            self._added_inputs += added
            return DenseUpdate(position, is_table, is_added, _layouts(added))
        self.plan.guard.memory(parameter)
        added += slot.tensors
        if self._training.accumulation.steps > 1 and not slot.owner.in_backward:
            added.append(self._training.accumulation.buffer(parameter))
        self._added_inputs += added
        if calls_hooks := needs_hooks_called(decision, hooks, self.plan.guard):
            self._hooked.slots.append(slot)
        layouts = _layouts([parameter, *added])  # Dynamo's guards can miss an assignment to `.data`
        count = slot.coefficient_count
        return DenseUpdate(position, is_table, is_added, layouts, slot.rule, slot.owner.in_backward, count, calls_hooks)

    def _written(self) -> list[Tensor]:
        """The tables that kernels reach by address."""
        built_in = {id(table): table for _, _, each in self._lookups if each.own_update for table in each.weights}
        return [*self._immediate.tables, *self._deferred.tables, *self._dense_tables, *built_in.values()]

    def obstacle(self, inputs: Sequence[Any]) -> str:
        """Why the tensors cannot be trained where they are, if so."""
        if len({each.device for each in self._called}) > 1:
            return "the tables are on several devices"
        if self._training.max_grad_norm is not None and self.plan.wrappers.clipping != Clipping():
            return "both max_grad_norm and an optimizer clip the gradients"
        tables = {id(each.access.parameter) for each in self.plan.decisions if each.access.looked_up}
        plain = [each for each in inputs if type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided]
        if rows.overlap(self._written(), [each for each in plain if id(each) not in tables]):
            return SHARED_MEMORY
        dense = (*self._dense_immediate.slots, *self._dense_deferred.slots)
        is_spread = any(slot.parameter.device != self.spec.device for slot in dense)
        return "the parameters are on several devices" if is_spread else ""

    # The program calls these around each run of the graph.

    def holds(self, inputs: Sequence[Any]) -> bool:
        return (
            all(inputs[at] is lookup.handle and lookup.tables is tables for at, lookup, tables in self._lookups)
            and all(inputs[position] is parameter for position, parameter in self._bound)
            and all(id(inputs[each]) not in self.plan.owners for each in self.unowned if isinstance(each, int))
            and self.plan.guard.holds()
            and all(traced.holds() for traced in self.plan.traced)
            and all(schedule.holds() for schedule in self._schedules)
        )

    def continues_window(self) -> bool:
        return self._training.accumulation.is_served_by(self._stepped, self._deferred.tables)

    def inputs(self) -> list[Tensor]:
        """Uploads every rule's coefficients, and returns what the graph's updates take.

        The graph's coefficients are: whether deferred updates happen this time, what undoes the loss's scale, then
        each dense update's.
        """
        unknown, bad = self._training.pending_checks.unknown()
        for updater in self._by_row:
            updater.prepare(unknown, bad)
        for update in self._built_in:
            update.prepare()
        now, later, is_last = self._dense_immediate, self._dense_deferred, self._training.accumulation.is_last
        uncounted = range(unknown + 1 if now.follows_step or later.follows_step else 1)
        unscale = 1 / self._training.scaling.scaler.get_scale() if self._training.scaling else 1.0
        choices = [[is_last, unscale, *now.coefficients(each), *later.coefficients(each)] for each in uncounted]
        return [self.handle, self._upload.put(choices, bad, self.spec.device), *self._added_inputs]

    def commit(self, by: int = 1, overflowed: bool = False) -> None:
        """Counts a step that has succeeded, or with -1, takes one back."""
        accumulation = self._training.accumulation
        parts: list[rows.RowUpdater | Schedule] = [self._immediate, self._dense_immediate]
        if accumulation.is_last and not overflowed:
            parts += [self._deferred, self._dense_deferred]
        for part in parts:
            if part.slots:
                part.commit(by)
        if accumulation.is_last and not overflowed and by > 0:
            for traced in self.plan.traced:
                traced.commit()
            self.plan.wrappers.finish_step(accumulation.grad_norm)
        if accumulation.steps > 1:
            accumulation.advance(self._stepped)
        self._hooked.undo_unwanted_updates()

    # The graph calls the rest, through the operators in `optim.ops`.

    def dense_gradients(self, calls: list[Call], factors: Tensor | None) -> list[Tensor]:
        grads = rows.dense_gradients({id(table): table for table in self._dense_tables}, self._called, calls)
        penalties = self._penalties(factors)
        for grad, table in zip(grads, self._dense_tables):
            if penalty := penalties.get(id(table)):
                grad.addcmul_(penalty.weights, penalty.factor)
        return grads

    def _penalties(self, factors: Tensor | None) -> Penalties:
        return penalties_on(self._penalised, factors)

    def run_hooks(self, grads: list[Tensor]) -> list[Tensor]:
        return self._hooked.run(grads)

    # What an accumulation window holds differs from batch to batch, so that work stays outside a recording.

    def squared_norm(self, calls: list[Call], factors: Tensor | None) -> Tensor:
        if self._training.accumulation.steps == 1:
            return self._deferred.squared_norm(self._called, calls, self._penalties(factors))
        total = calls[0].grad.new_zeros(())
        outside(functools.partial(self._add_window_norm, calls, total))
        return total

    def _add_window_norm(self, calls: list[Call], total: Tensor) -> None:
        accumulation = self._training.accumulation
        if accumulation.is_last:
            total += self._deferred.squared_norm(accumulation.called + self._called, accumulation.calls + calls)

    def update(self, calls: list[Call], factors: Tensor | None, valid: Tensor | None, scale: Tensor | None) -> None:
        rows.run_own_updates(self._called, calls, valid)
        if self._immediate.tables:
            self._immediate.update(self._called, calls, None, valid, self._penalties(factors))
        if self._deferred.tables and self._training.accumulation.steps == 1 and not self.spec.unscales:
            self._deferred.update(self._called, calls, scale, valid, self._penalties(factors))
        elif self._deferred.tables:
            outside(functools.partial(self._hold_or_update, calls, factors, valid, scale))

    def _hold_or_update(
        self, calls: list[Call], factors: Tensor | None, valid: Tensor | None, scale: Tensor | None
    ) -> None:
        accumulation = self._training.accumulation
        if not accumulation.is_last:
            accumulation.hold(self._called, calls, self._deferred.tables)
        elif not (self.spec.unscales and scale is not None and scale.isnan()):
            called, calls = accumulation.called + self._called, accumulation.calls + calls
            self._deferred.update(called, calls, scale, valid, self._penalties(factors))


def _layouts(tensors: Sequence[Tensor]) -> tuple[TensorLayout, ...]:
    return tuple(TensorLayout(each.shape, each.stride(), each.dtype, each.device) for each in tensors)
