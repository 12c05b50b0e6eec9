"""Tells kernels where the user's tables are.

Tables reach a kernel as addresses in a small descriptor tensor. They stay in the user's own parameters, and
neither the graph nor the number of launches grows with their number.
"""

import copy
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol
from weakref import ref

import torch
from torch import Tensor

from compilepath.embedding.batch import Bags, Call, RawBags
from compilepath.embedding.keys import KeyOrder
from compilepath.embedding.spec import Feature, Layout, TableSpec
from compilepath.kernels import transfers
from compilepath.kernels.variant import Action, Pooling

_REMEMBERED = 64


def descriptor(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return transfers.constant(rows, torch.int64, device)


def _address(tensor: Tensor, offset: int) -> int:
    return tensor.data_ptr() + offset * tensor.element_size()


def of_batch(features: Sequence[int], batch: int) -> list[int]:
    """A selection for one of several lookups that share a checked batch, each for keys of its own.

    `batch` tells that batch from the graph's others. The backward pass then lists its ids once for all the lookups.
    """
    return [*features, ~batch]


class FeatureGroup(NamedTuple):
    """The features that one forward launch serves."""

    table_type: torch.dtype
    dim: int
    pooling: Pooling
    features: Tensor  # per feature: index in the layout, table address, column, mean, copy
    copies: int  # the most features that read one key; `copy` numbers them
    alignment: int  # of every row, in bytes


class TableSet:
    """A layout and its tables. Valid while none of them moves; its owner watches for that.

    `weights` has the parameter of each table, and `sparse` those whose gradient is sparse in eager. `own_update`
    is for a module that has its optimizer built in; it is called for each lookup, with a flag that masks it.
    """

    def __init__(
        self,
        layout: Layout,
        weights: Sequence[Tensor],
        kernels: "Kernels",
        sparse: Sequence[Tensor] = (),
        own_update: "Callable[[TableSet, Call, Tensor | None], None] | None" = None,
    ) -> None:
        self.layout, self.weights, self.kernels, self.own_update = layout, list(weights), kernels, own_update
        self.sparse = set(map(id, sparse))
        self.device = weights[0].device
        self.dim = layout.dim
        self.plans: dict[tuple[object, ...], Any] = {}
        self.origin = ref(self)
        self.batch: tuple[int, int] | None = None  # equal for selections that share a batch; see `of_batch`
        self._selections: dict[tuple[int, ...], TableSet] = {}
        # By the id of a parameter, the features that read it.
        self.uses: dict[int, list[tuple[int, Feature]]] = defaultdict(list)
        members: dict[tuple[torch.dtype, int], list[int]] = defaultdict(list)
        for index, feature in enumerate(layout.features):
            self.uses[id(weights[feature.table])].append((index, feature))
            members[weights[feature.table].dtype, layout.tables[feature.table].dim].append(index)
        self.groups = [self._group(*kind, indices) for kind, indices in members.items()]

    @property
    def parameters(self) -> list[Tensor]:
        """The parameters that these features read and that torch's optimizers would train."""
        if self.own_update is not None:
            return []
        return list({id(weight): weight for weight in self.weights if id(weight) in self.uses}.values())

    @functools.cached_property
    def without_parameters(self) -> "TableSet":
        """For a `.grad` to hold. Python cannot collect a parameter that its own gradient refers to."""
        twin = copy.copy(self)
        twin.weights, twin.plans, twin._selections = [], {}, {}
        return twin

    def select(self, features: Sequence[int]) -> "TableSet":
        """For a lookup of some features only. None at all stands for every one.

        A feature that is named again stands for other bags, such as another rank's, and so for other ids.
        """
        if not features:
            return self
        key = tuple(features)
        if key not in self._selections:
            sparse = [weight for weight in self.weights if id(weight) in self.sparse]
            layout = _with_keys_apart(self.layout, [index for index in key if index >= 0])
            selection = self._selections[key] = TableSet(layout, self.weights, self.kernels, sparse, self.own_update)
            selection.batch = (id(self), key[-1]) if key[-1] < 0 else None
        return self._selections[key]

    def remember(self, key: tuple[object, ...], plan: Any) -> Any:
        """Keeps something that was worked out for these tables, in `plans`, for as long as they are valid."""
        if len(self.plans) >= _REMEMBERED:
            del self.plans[next(iter(self.plans))]
        self.plans[key] = plan
        return plan

    def locate(self, order: KeyOrder, expanded: bool) -> Tensor:
        """`KeyOrder.locate` as a descriptor."""
        located = self.plans.get((order, expanded))
        if located is None:
            located = self.remember((order, expanded), descriptor(order.locate(self.layout, expanded), self.device))
        return located

    def _group(self, table_type: torch.dtype, dim: int, indices: list[int]) -> FeatureGroup:
        # Features of one key stand together, so that one worker sums their weights' gradients.
        by_key: dict[str, list[int]] = defaultdict(list)
        for index in indices:
            by_key[self.layout.features[index].key].append(index)
        rows = []
        for same_key in by_key.values():
            for place, index in enumerate(same_key):
                feature = self.layout.features[index]
                address = _address(self.weights[feature.table], self.layout.tables[feature.table].offset)
                rows.append((index, address, feature.column, int(feature.mean), place))
        pooling, copies = Pooling(any(row[3] for row in rows)), max(map(len, by_key.values()))
        alignment = math.gcd(16, dim * table_type.itemsize, *(row[1] for row in rows))
        return FeatureGroup(table_type, dim, pooling, descriptor(rows, self.device), copies, alignment)


def _with_keys_apart(layout: Layout, indices: list[int]) -> Layout:
    """Selects these features, and gives each repetition of one a key of its own."""
    selected, seen, features = layout.select(tuple(indices)), Counter[int](), []
    for index, feature in zip(indices, selected.features):
        features.append(feature._replace(key=f"{feature.key}#{seen[index]}") if seen[index] else feature)
        seen[index] += 1
    return replace(selected, features=tuple(features))


class Target(NamedTuple):
    """What to do with the merged gradient of one table."""

    table: int  # the id of its parameter
    action: Action
    destination: Tensor  # the table, or a buffer of its shape
    state: Sequence[Tensor] = ()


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

    @property
    def state_offset(self) -> int:
        return self.table.rows_before if self.target.action == Action.ROWWISE_ADAGRAD else self.table.offset

    def addresses(self) -> tuple[int, ...]:
        """Of the destination and of two state tensors; 0 for one that is absent."""
        state = [_address(tensor, self.state_offset) for tensor in self.target.state]
        return (_address(self.target.destination, self.table.offset), *state, 0, 0)[:3]


class TargetGroup(NamedTuple):
    """The tables that one backward launch serves."""

    action: Action
    table_type: torch.dtype
    dim: int
    pooling: Pooling
    tables: slice  # of `Targets.tables`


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

    def add_group(self, action: Action, table_type: torch.dtype, dim: int, members: "list[_Member]") -> None:
        first_table, first_use = len(self.tables), len(self.uses)
        for target, index, table, readings in members:
            uses = slice(len(self.uses), len(self.uses) + len(readings))
            for call, position, (key, _, column, mean) in readings:
                self.uses.append(Use(call, position, column, int(mean), len(self.tables), self.readers[call][key]))
                self.readers[call][key] += 1
            self.tables.append(TargetTable(target, index, table, uses, self.rows))
            self.rows += table.rows
        pooling = Pooling(any(use.mean for use in self.uses[first_use:]))
        self.groups.append(TargetGroup(action, table_type, dim, pooling, slice(first_table, len(self.tables))))


_Reading = tuple[int, int, Feature]  # a call, and a feature with its index in that call's layout
_Member = tuple[Target, int, TableSpec, list[_Reading]]


class UpdateArgs(NamedTuple):
    """The numbers of one update, on the tables' device."""

    coefficients: Tensor  # float32; for each target: rate, epsilon, 1 - beta1, 1 - beta2, gradient sign
    scale: Tensor | None = None  # multiplies every gradient
    valid: Tensor | None = None  # when false, nothing is written


def group_targets(called: Sequence[TableSet], targets: Sequence[Target]) -> Targets:
    """Gathers each table's uses over all features and calls, so that its rows get one merged update."""
    readings: dict[int, dict[TableSpec, list[_Reading]]] = defaultdict(lambda: defaultdict(list))
    wanted = {target.table for target in targets}
    for call, tables in enumerate(called):
        for parameter in wanted & tables.uses.keys():
            for position, feature in tables.uses[parameter]:
                table = tables.layout.tables[feature.table]._replace(name="")  # one table may go by several names
                readings[parameter][table].append((call, position, feature))
    members: dict[tuple[Action, torch.dtype, int], list[_Member]] = defaultdict(list)
    for index, target in enumerate(targets):
        for table, own in readings[target.table].items():
            members[target.action, target.destination.dtype, table.dim].append((target, index, table, own))
    grouped = Targets(called)
    for kind, own_members in members.items():
        grouped.add_group(*kind, own_members)
    return grouped


class Kernels(Protocol):
    """What each language's `launch` module provides."""

    LANGUAGE: str

    def check(
        self, tables: TableSet, order: KeyOrder, raw: RawBags, samples: int, counts: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`Bags.offsets`, `Bags.extents`, and whether the batch is valid.

        If the batch is padded, `counts` has its true numbers of ids and of bags; -1 is all of them.
        """

    def pool(self, tables: TableSet, bags: Bags, out: Tensor) -> None:
        """Fills `out`, whose rows may be apart. If it is flat, each feature's rows go where its extent says."""

    def weight_gradient(self, tables: TableSet, call: Call) -> Tensor:
        """The gradient of the per-id weights."""

    def squared_norm(self, targets: Targets, calls: Sequence[Call], step: UpdateArgs) -> tuple[Tensor, Any]:
        """That of the merged gradients, and their sorted entries if these kernels can use them again."""

    def merge(self, targets: Targets, calls: Sequence[Call], step: UpdateArgs, entries: Any = None) -> None:
        """Merges each table's gradient rows and does its target's action.

        `entries` are from `squared_norm` of the same targets and calls, and point into the calls' gradients.
        """
