"""Tells kernels where the user's tables are.

Tables reach a kernel as addresses in a small descriptor tensor. They stay in the user's own parameters, and
neither the graph nor the number of launches grows with their number.
"""

import copy
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol
from weakref import ref

import torch
from torch import Tensor

from compilepath.kernels import transfers
from compilepath.kernels.variant import Action, Pooling
from compilepath.sparse.batch import Bags, Call, RawBags
from compilepath.sparse.keys import KeyOrder
from compilepath.sparse.layout import Feature, Layout, Table

_REMEMBERED = 64


def descriptor(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return transfers.constant(rows, torch.int64, device)


def _address(tensor: Tensor, offset: int) -> int:
    return tensor.data_ptr() + offset * tensor.element_size()


class FeatureGroup(NamedTuple):
    """The features that one forward launch serves."""

    table_type: torch.dtype
    width: int
    pooling: Pooling
    features: Tensor  # per feature: index in the layout, table address, column, mean, copy
    copies: int  # the most features that read one key; `copy` numbers them
    alignment: int  # of every table's address, in bytes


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
        self.width = layout.width
        self.plans: dict[tuple[object, ...], Any] = {}
        self.origin = ref(self)
        self._selections: dict[tuple[int, ...], TableSet] = {}
        # By the id of a parameter, the features that read it.
        self.uses: dict[int, list[tuple[int, Feature]]] = defaultdict(list)
        members: dict[tuple[torch.dtype, int], list[int]] = defaultdict(list)
        for index, feature in enumerate(layout.features):
            self.uses[id(weights[feature.table])].append((index, feature))
            members[weights[feature.table].dtype, layout.tables[feature.table].width].append(index)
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
        """For a lookup of some features only. None at all stands for every one."""
        if not features:
            return self
        key = tuple(features)
        if key not in self._selections:
            sparse = [weight for weight in self.weights if id(weight) in self.sparse]
            self._selections[key] = TableSet(
                self.layout.select(key), self.weights, self.kernels, sparse, self.own_update
            )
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

    def _group(self, table_type: torch.dtype, width: int, indices: list[int]) -> FeatureGroup:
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
        alignment = math.gcd(16, *(row[1] for row in rows))
        return FeatureGroup(table_type, width, pooling, descriptor(rows, self.device), copies, alignment)


class Target(NamedTuple):
    """What to do with the merged gradient of one table."""

    table: int  # the id of its parameter
    action: Action
    destination: Tensor  # the table, or a buffer of its shape
    state: Sequence[Tensor] = ()


class TargetGroup(NamedTuple):
    """The tables that one backward launch serves."""

    action: Action
    table_type: torch.dtype
    width: int
    pooling: Pooling
    tables: Tensor  # per table: destination, two state addresses, rows, first use, uses, target's index, rows before
    uses: Tensor  # per use: call, index in that call's layout, column, mean, table, copy
    rows: int  # of all the tables
    copies: list[int]  # per call: the most features of these tables that read one key


@dataclass
class _Gathered:
    tables: list[tuple[int, ...]] = field(default_factory=list)
    uses: list[tuple[int, ...]] = field(default_factory=list)
    rows: int = 0
    readers: dict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))


class Step(NamedTuple):
    """The numbers of one update, on the tables' device."""

    coefficients: Tensor  # float32; for each target: rate, epsilon, 1 - beta1, 1 - beta2, gradient sign
    scale: Tensor | None = None  # multiplies every gradient
    sound: Tensor | None = None  # when false, nothing is written


def group_targets(called: Sequence[TableSet], targets: Sequence[Target]) -> list[TargetGroup]:
    """Gathers each table's uses over all features and calls, so that its rows get one merged update."""
    uses_by_parameter: dict[int, dict[Table, list[tuple[int, int, Feature]]]] = defaultdict(lambda: defaultdict(list))
    wanted = {target.table for target in targets}
    for call, tables in enumerate(called):
        for parameter in wanted & tables.uses.keys():
            for position, feature in tables.uses[parameter]:
                table = tables.layout.tables[feature.table]._replace(name="")  # one table may go by several names
                uses_by_parameter[parameter][table].append((call, position, feature))
    grouped: dict[tuple[Action, torch.dtype, int], _Gathered] = defaultdict(_Gathered)
    for index, target in enumerate(targets):
        for table, own in uses_by_parameter[target.table].items():
            group = grouped[target.action, target.destination.dtype, table.width]
            offset = table.rows_before if target.action == Action.ROWWISE_ADAGRAD else table.offset
            state = [*(_address(tensor, offset) for tensor in target.state), 0, 0][:2]
            destination = _address(target.destination, table.offset)
            row = (destination, *state, table.rows, len(group.uses), len(own), index, group.rows)
            for call, position, (key, _, column, mean) in own:
                group.uses.append((call, position, column, int(mean), len(group.tables), group.readers[call][key]))
                group.readers[call][key] += 1
            group.tables.append(row)
            group.rows += table.rows
    return [
        TargetGroup(
            *kind,
            Pooling(any(use[3] for use in group.uses)),
            descriptor(group.tables, called[0].device),
            descriptor(group.uses, called[0].device),
            group.rows,
            [max(group.readers[call].values(), default=0) for call in range(len(called))],
        )
        for kind, group in grouped.items()
    ]


class Kernels(Protocol):
    """What each language's `launch` module provides."""

    def check(
        self, tables: TableSet, order: KeyOrder, raw: RawBags, samples: int, counts: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`Bags.starts`, `Bags.slots`, and whether the batch is sound.

        If the batch is padded, `counts` has its true numbers of ids and of bags; -1 is all of them.
        """

    def pool(self, tables: TableSet, bags: Bags, out: Tensor) -> None:
        """Fills `out`, whose rows may be apart. If it is flat, each feature's rows go where its slot says."""

    def weight_gradient(self, tables: TableSet, call: Call) -> Tensor:
        """The gradient of the per-id weights."""

    def merge(self, groups: Sequence[TargetGroup], calls: Sequence[Call], step: Step) -> Tensor:
        """Merges each table's gradient rows and does its group's action. Returns the sum of any squared norms."""
