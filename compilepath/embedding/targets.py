"""Tells the kernels of a backward pass what to do to each table, and which features of which calls read it."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilepath.embedding.spec import Feature, TableSpec
from compilepath.embedding.tables import TableSet, address_in, descriptor
from compilepath.kernels import transfers
from compilepath.kernels.formula import MAX_STATES, Formula
from compilepath.kernels.variant import STATES, Action, Decay, Options, Pooling, Variant


class Sweep(NamedTuple):
    """How all rows of a table are stepped, once `Action.COLLECT` has listed those that have a gradient."""

    formula: Formula
    first_coefficient: int  # of the formula's, in `UpdateArgs.coefficients`
    resting: Sequence[Tensor] = ()  # a clock and what it keeps for each line, with which a kernel skips some


class Target(NamedTuple):
    """What to do with the merged gradient of one table."""

    table: int  # the id of its parameter
    action: Action
    destination: Tensor  # the table, or a buffer of its shape
    state: Sequence[Tensor] = ()
    sweep: Sweep | None = None
    options: Options = Options()  # a target that has any is the only one of its update; see `UpdateArgs`
    undecayed: frozenset[int] = frozenset()  # the offsets of its tables that `options.decay` leaves out

    def sweep_fields(self, index: int = 0, first_key: int = 0) -> tuple[int, ...]:
        """A row of `Targets.sweep_descriptor`."""
        assert self.sweep is not None
        state, resting = _addresses(self.state, MAX_STATES), _addresses(self.sweep.resting, 4)
        table = self.destination
        return table.data_ptr(), *state, *table.shape, self.sweep.first_coefficient, index, first_key, *resting


def _addresses(tensors: Sequence[Tensor], count: int) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors] + [0] * (count - len(tensors))


class Use(NamedTuple):
    """One feature of one call, as a row of `Targets.use_descriptor`."""

    call: int
    feature: int  # its index in that call's layout
    column: int
    mean: int
    table: int  # its index in `Targets.tables`
    copy: int  # numbers the features of that call that read one key


class TargetTable(NamedTuple):
    """One table of a target. A flat parameter holds several."""

    target: Target
    target_index: int
    table: TableSpec
    uses: slice  # of `Targets.uses`
    first_key: int  # the rows of all tables are numbered end to end, so that one sort serves them all

    def states(self) -> list[tuple[Tensor, int, int]]:
        """Each state tensor, with where this table's part begins and its elements per row."""
        by_row, table = STATES.get(self.target.action, repeat(False)), self.table
        return [
            (tensor, table.rows_before, 1) if is_by_row else (tensor, table.offset, table.dim)
            for tensor, is_by_row in zip(self.target.state, by_row)
        ]

    def addresses(self) -> tuple[int, ...]:
        """Of the destination and of two state tensors; 0 for one that is absent."""
        state = [address_in(tensor, offset) for tensor, offset, _ in self.states()]
        return (address_in(self.target.destination, self.table.offset), *state, 0, 0)[:3]


class TargetGroup(NamedTuple):
    """The tables that one backward launch serves. All but `tables` are as in `Variant`."""

    action: Action
    table_type: torch.dtype
    dim: int
    output_type: torch.dtype | None
    state_type: torch.dtype | None
    options: Options
    pooling: Pooling = Pooling.SUM
    tables: slice = slice(0)  # of `Targets.tables`

    @classmethod
    def of(cls, target: Target, table: TableSpec) -> "TargetGroup":
        table_type, options = target.destination.dtype, target.options
        state_type = next((each.dtype for each in target.state if each.dtype != table_type), None)
        options = options._replace(decay=Decay.NONE) if table.offset in target.undecayed else options
        return cls(target.action, table_type, table.dim, table.output_type, state_type, options)

    def variant(self, action: Action | None, *of_call: Any) -> Variant:
        """`action` replaces its own. `of_call` has the fields of `Variant` from `id_type` on."""
        variant = Variant(action or self.action, self.table_type, self.dim, self.pooling, *of_call)
        return variant._replace(output_type=self.output_type, state_type=self.state_type, options=self.options)


class Targets:
    """All that one backward pass acts on, with each table's uses over all features and calls."""

    def __init__(self, called: Sequence[TableSet]) -> None:
        self.device = called[0].device
        self.layouts = [tables.layout for tables in called]
        self.batches = [tables.batch for tables in called]
        self.groups: list[TargetGroup] = []
        self.tables: list[TargetTable] = []
        self.uses: list[Use] = []
        self.rows = 0
        self.readers = [Counter[str]() for _ in called]  # per call, the number of uses of each key
        self.plan: Any = None  # what the kernels have worked out from the rest

    @functools.cached_property
    def table_descriptor(self) -> Tensor:
        """Per table: destination, two state addresses, rows, first use, uses, target's index, first key."""
        rows = [
            (*each.addresses(), each.table.rows, first, each.uses.stop - first, each.target_index, each.first_key)
            for each in self.tables
            for first in [each.uses.start]
        ]
        return descriptor(rows, self.device)

    @functools.cached_property
    def use_descriptor(self) -> Tensor:
        return descriptor(self.uses, self.device)

    @functools.cached_property
    def sweep_descriptor(self) -> Tensor:
        """Per table: destination, three state addresses, rows, dim, first coefficient, target's index, first key, and
        the four addresses of `Sweep.resting`."""
        return descriptor(
            [each.target.sweep_fields(each.target_index, each.first_key) for each in self.tables], self.device
        )

    @functools.cached_property
    def as_summed(self) -> "UpdateArgs":
        """With these, an action gets each gradient as it was summed."""
        count = max((each.target_index + 1 for each in self.tables), default=0)
        return UpdateArgs(transfers.constant((0, 0, 0, 0, 1) * count, torch.float32, self.device))

    def formula_of(self, group: TargetGroup) -> Formula:
        sweep = self.tables[group.tables.start].target.sweep
        assert sweep is not None
        return sweep.formula

    def add_group(self, group: TargetGroup, members: "list[_Member]") -> None:
        first_table, first_use = len(self.tables), len(self.uses)
        for target, index, table, readings in members:
            uses = slice(len(self.uses), len(self.uses) + len(readings))
            for call, position, (key, _, column, mean) in readings:
                self.uses.append(Use(call, position, column, int(mean), len(self.tables), self.readers[call][key]))
                self.readers[call][key] += 1
            self.tables.append(TargetTable(target, index, table, uses, self.rows))
            self.rows += table.rows
        pooling = Pooling(any(use.mean for use in self.uses[first_use:]))
        self.groups.append(group._replace(pooling=pooling, tables=slice(first_table, len(self.tables))))


_Reading = tuple[int, int, Feature]  # a call, and a feature with its index in that call's layout
_Member = tuple[Target, int, TableSpec, list[_Reading]]


class UpdateArgs(NamedTuple):
    """The numbers of one update, on the tables' device.

    For each target, `coefficients` has: rate, epsilon, 1 - beta1, 1 - beta2, gradient sign. For a target with
    `Options`, there follow: the share that decays, the largest norm, and the seed and the count for rounding.
    """

    coefficients: Tensor  # float32
    scale: Tensor | None = None  # multiplies every gradient
    valid: Tensor | None = None  # when false, nothing is written


class PenaltyArgs(NamedTuple):
    """For each target of a sweep, its gradient also has its factor times its weights."""

    factors: Tensor
    weights: Sequence[Tensor]  # the table itself, or a copy of it

    def addresses(self) -> Tensor:
        return descriptor([[each.data_ptr()] for each in self.weights], self.factors.device)


def group_targets(called: Sequence[TableSet], targets: Sequence[Target]) -> Targets:
    """Gathers each table's uses over all features and calls, so that its rows get one merged update."""
    readings: dict[int, dict[TableSpec, list[_Reading]]] = defaultdict(lambda: defaultdict(list))
    wanted = {target.table for target in targets}
    for call, tables in enumerate(called):
        for parameter in wanted & tables.uses.keys():
            for position, feature in tables.uses[parameter]:
                table = tables.layout.tables[feature.table]._replace(name="")  # one table may go by several names
                readings[parameter][table].append((call, position, feature))
    members: dict[tuple[Any, ...], list[_Member]] = defaultdict(list)
    for index, target in enumerate(targets):
        for table, own in readings[target.table].items():
            formula = None if target.sweep is None else target.sweep.formula
            members[(*TargetGroup.of(target, table)[:-2], formula)].append((target, index, table, own))
    grouped = Targets(called)
    for (*kind, _), own_members in members.items():
        grouped.add_group(TargetGroup(*kind), own_members)
    return grouped
