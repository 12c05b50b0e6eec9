"""Turns the gradients of lookups into row updates, norms, or whole gradients."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilepath._compat.buffers import recycled
from compilepath.embedding.batch import Call
from compilepath.embedding.tables import TableSet
from compilepath.embedding.targets import Target, Targets, UpdateArgs, group_targets
from compilepath.kernels import transfers
from compilepath.kernels.variant import Action
from compilepath.optim.built_in import BuiltInUpdate
from compilepath.optim.penalties import Penalties, added_squared_norm, for_sweep
from compilepath.optim.rules import RowCoefficients
from compilepath.optim.schedule import Schedule, Upload
from compilepath.optim.slots import Slot
from compilepath.optim.sweeps import Sweeps

_REMEMBERED_CALL_PATTERNS = 64


class _Measured(NamedTuple):
    """What a norm leaves for the update that it clips, which then need not sort again."""

    targets: Targets
    grads: list[Tensor]  # the entries point into these, so their memory must not be given out
    entries: Any

    def serves(self, targets: Targets, calls: Sequence[Call]) -> bool:
        """A compiler is free to give the update other copies of the gradients."""
        places = [list(map(_place, grads)) for grads in (self.grads, [call.grad for call in calls])]
        return targets is self.targets and places[0] == places[1]


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


class _Part:
    """The tables of an updater that one call of the kernels serves."""

    def __init__(self, slots: Sequence[Slot], targets: Callable[[str], list[Target]]) -> None:
        self.tables, self._targets = [slot.parameter for slot in slots], targets
        self._grouped: dict[tuple[TableSet, ...], Targets] = {}
        self._measured: _Measured | None = None

    def targets_of(self, called: Sequence[TableSet]) -> Targets:
        targets = self._grouped.get(tuple(called))
        if targets is None:
            if len(self._grouped) >= _REMEMBERED_CALL_PATTERNS:
                self._grouped.clear()
            targets = self._grouped[tuple(called)] = group_targets(called, self._targets(called[0].kernels.LANGUAGE))
        return targets

    def squared_norm(self, called: Sequence[TableSet], calls: Sequence[Call]) -> Tensor:
        targets, self._measured = self.targets_of(called), None
        total, entries = called[0].kernels.squared_norm(targets, calls, transfers.keep(targets.as_summed))
        if entries is not None:
            self._measured = _Measured(targets, [call.grad for call in calls], entries)
        return total

    def take_entries(self, targets: Targets, calls: Sequence[Call], scale: Tensor | None) -> Any:
        """A `scale` comes from this step's `squared_norm`, so whatever that has left is of this batch."""
        measured, self._measured = self._measured, None
        return measured.entries if measured and scale is not None and measured.serves(targets, calls) else None


def _merged_targets(slots: Sequence[Slot], language: str) -> list[Target]:
    actions = ((slot, slot.rule.row_action) for slot in slots)
    return [Target(id(slot.parameter), action, slot.parameter, slot.tensors) for slot, action in actions if action]


class RowUpdater:
    """Applies slots to their tables, in place."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        merged, swept = ([slot for slot in slots if slot.swept == each] for each in (False, True))
        self.slots = merged + swept
        self.tables = [slot.parameter for slot in self.slots]
        self.schedule = Schedule(self.slots, by_row=True)
        self._upload, self._merged_coefficients = Upload(torch.float32), len(merged) * len(RowCoefficients._fields)
        self._sweeps = Sweeps(swept, self._merged_coefficients)
        self._merged = _Part(merged, functools.partial(_merged_targets, merged))
        self._swept = _Part(swept, self._sweeps.targets)

    def prepare(self, unknown: int = 0, bad: Tensor | None = None) -> None:
        """Uploads the coefficients for `update`. Of the last `unknown` steps, `bad` did not happen."""
        choices = range(unknown + 1 if self.schedule.follows_step else 1)
        self._upload.put([self.schedule.coefficients(each) for each in choices], bad, self.tables[0].device)
        self._sweeps.prepare(self.schedule)

    def step(self, called: Sequence[TableSet], calls: Sequence[Call], penalties: Penalties | None = None) -> None:
        """A whole update, for a batch that is known to be valid."""
        if self.tables:
            self.prepare()
            self.update(called, calls, penalties=penalties)
            self.commit()

    def commit(self, by: int = 1) -> None:
        self.schedule.commit(by)
        torch.autograd.graph.increment_version(self.tables)

    def update(
        self,
        called: Sequence[TableSet],
        calls: Sequence[Call],
        scale: Tensor | None = None,
        valid: Tensor | None = None,
        penalties: Penalties | None = None,
    ) -> None:
        kernels, step = called[0].kernels, UpdateArgs(self._upload.tensor, scale, valid)
        if self._swept.tables:
            targets, added = self._swept.targets_of(called), for_sweep(penalties or {}, self._swept.tables)
            with self._sweeps.stepping(step, kernels.LANGUAGE):
                kernels.sweep(targets, calls, step, added, self._swept.take_entries(targets, calls, scale))
            step = step._replace(coefficients=step.coefficients[: self._merged_coefficients])
        if self._merged.tables:
            targets = self._merged.targets_of(called)
            kernels.merge(targets, calls, step, self._merged.take_entries(targets, calls, scale))

    def squared_norm(
        self, called: Sequence[TableSet], calls: Sequence[Call], penalties: Penalties | None = None
    ) -> Tensor:
        parts = [part.squared_norm(called, calls) for part in (self._merged, self._swept) if part.tables]
        total = functools.reduce(torch.add, parts)
        if penalties and self._swept.tables:
            return (total + added_squared_norm(penalties, self._swept.tables, called, calls)).clamp(min=0)
        return total


class CallKeeper:
    """Clones the calls of one backward pass. Those that share a batch go on sharing its ids, and so their entries."""

    def __init__(self) -> None:
        self._ids: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}  # the original keeps its address taken

    def keep(self, tables: TableSet, call: Call) -> Call:
        if tables.batch is None:
            return call.clone()
        ids = call.bags.ids
        key = (tables.batch, *_place(ids))
        if key not in self._ids:
            self._ids[key] = ids, ids.clone()
        kept = call._replace(bags=call.bags._replace(ids=ids[:0])).clone()
        return kept._replace(bags=kept.bags._replace(ids=self._ids[key][1]))


def run_own_updates(called: Sequence[TableSet], calls: Sequence[Call], valid: Tensor | None = None) -> None:
    """A module with a built-in optimizer updates once per call, unmerged, as it does in eager."""
    for update, count in Counter(tables.own_update for tables in called).items():
        if isinstance(update, BuiltInUpdate):
            update.begin(count, valid)
    for tables, call in zip(called, calls):
        if tables.own_update is not None:
            tables.own_update(tables, call, valid)


def dense_gradients(tables: Mapping[int, Tensor], called: Sequence[TableSet], calls: Sequence[Call]) -> list[Tensor]:
    """`tables` gives each one's shape and type, by the id of its parameter."""
    grads = [recycled(table.new_empty(table.shape)).zero_() for table in tables.values()]
    add_gradients(dict(zip(tables, grads)), called, calls)
    return grads


def add_gradients(sums: Mapping[int, Tensor], called: Sequence[TableSet], calls: Sequence[Call]) -> None:
    """`sums` has a contiguous tensor for each table, by the id of its parameter."""
    targets = [Target(table, Action.SGD, total) for table, total in sums.items()]
    ascend = transfers.constant(RowCoefficients(rate=-1.0) * len(sums), torch.float32, called[0].device)
    called[0].kernels.merge(group_targets(called, targets), calls, UpdateArgs(ascend))


def squared_norm(key: int, table: Tensor, called: Sequence[TableSet], calls: Sequence[Call]) -> Tensor:
    """Of one table's gradient."""
    targets = group_targets(called, [Target(key, Action.SGD, table)])
    return called[0].kernels.squared_norm(targets, calls, targets.as_summed)[0]


def sparse_gradient(key: int, table: Tensor, called: Sequence[TableSet], calls: Sequence[Call]) -> Tensor:
    """One row per id, unmerged, as a `sparse=True` module gives it."""
    ids, rows = [], []
    for tables, (bags, grad) in zip(called, calls):
        for index, (_, _, column, mean) in tables.uses.get(key, ()):
            first, count, inverse_row = bags.extents[index].tolist()
            per_bag = grad[:, column : column + table.size(1)]
            if bags.inverse is not None:
                per_bag = per_bag.new_zeros(count, table.size(1)).index_add_(0, bags.inverse[inverse_row], per_bag)
            offsets = bags.offsets[first : first + count + 1]
            lengths, own = offsets.diff(), slice(int(offsets[0]), int(offsets[-1]))
            per_id = (per_bag / lengths.clamp(min=1)[:, None] if mean else per_bag).repeat_interleave(lengths, 0)
            ids.append(bags.ids[own].long())
            rows.append(per_id if bags.weights is None else per_id * bags.weights[own, None])
    values = torch.cat(rows).to(table.dtype)
    return torch.sparse_coo_tensor(torch.cat(ids)[None], values, table.shape, check_invariants=False)


def overlap(tables: Sequence[Tensor], others: Sequence[Tensor] = ()) -> bool:
    """Kernels write to tables by address, so nothing else may be a view of one."""
    spans = sorted((*_span(t), is_table) for ts, is_table in ((tables, True), (others, False)) for t in ts if t.numel())
    for (device, _, end, first_is_table), (next_device, begin, _, second_is_table) in pairwise(spans):
        if device == next_device and begin < end and (first_is_table or second_is_table):
            return True
    return False


def _span(tensor: Tensor) -> tuple[str, int, int]:
    elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return str(tensor.device), tensor.data_ptr(), tensor.data_ptr() + elements * tensor.element_size()
