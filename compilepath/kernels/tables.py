"""Tells kernels where the user's tables are.

Tables reach a kernel as addresses in a small descriptor tensor. They stay in the user's own parameters, and
neither the graph nor the number of launches grows with their number.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from compilepath.kernels.variant import Action, Pooling
from compilepath.sparse.batch import Bags, Call, RawBags
from compilepath.sparse.keys import KeyOrder
from compilepath.sparse.layout import Layout

# rate, epsilon, 1 - beta1, 1 - beta2, gradient sign
COEFFICIENTS = 5
_REMEMBERED = 64


def descriptor(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return torch.tensor(rows, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


class FeatureGroup(NamedTuple):
    """The features that one forward launch serves."""

    table_type: torch.dtype
    width: int
    pooling: Pooling
    features: Tensor  # per feature: index in the layout, table address, column, mean, same key as the one before


class TableSet:
    """A layout and its tables. Valid while none of them moves; its owner watches for that."""

    def __init__(self, layout: Layout, weights: Sequence[Tensor], kernels: "Kernels", sparse: Sequence[Tensor]) -> None:
        self.layout, self.weights, self.kernels = layout, list(weights), kernels
        self.sparse = set(map(id, sparse))  # the tables whose gradient is sparse in eager
        self.device = weights[0].device
        self.width = layout.width
        self.plans: dict[tuple[object, ...], Any] = {}
        members: dict[tuple[torch.dtype, int], list[int]] = defaultdict(list)
        self.uses: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
        for index, feature in enumerate(layout.features):
            self.uses[id(weights[feature.table])].append((index, feature.column, int(feature.mean)))
            members[weights[feature.table].dtype, layout.tables[feature.table].width].append(index)
        self.groups = [self._group(*kind, indices) for kind, indices in members.items()]

    def remember(self, key: tuple[object, ...], plan: Any) -> Any:
        """Keeps something that was worked out for these tables, in `plans`, for as long as they are valid."""
        if len(self.plans) >= _REMEMBERED:
            del self.plans[next(iter(self.plans))]
        self.plans[key] = plan
        return plan

    def release(self) -> None:
        """Lets go of the parameters. Their gradients may refer to this set, and Python cannot collect that cycle."""
        self.weights = []
        self.plans.clear()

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
            for index in same_key:
                feature = self.layout.features[index]
                address = self.weights[feature.table].data_ptr()
                rows.append((index, address, feature.column, int(feature.mean), int(index != same_key[0])))
        return FeatureGroup(table_type, width, Pooling(any(row[3] for row in rows)), descriptor(rows, self.device))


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
    tables: Tensor  # per table: destination, two state addresses, rows, first use, uses, index among the targets
    uses: Tensor  # per use: call, index in that call's layout, column, mean


def group_targets(called: Sequence[TableSet], targets: Sequence[Target]) -> list[TargetGroup]:
    """Gathers each table's uses over all features and calls, so that its rows get one merged update."""
    grouped: dict[tuple[Action, torch.dtype, int], tuple[list[tuple[int, ...]], list[tuple[int, ...]]]] = {}
    for index, target in enumerate(targets):
        rows, width = target.destination.shape
        described, uses = grouped.setdefault((target.action, target.destination.dtype, width), ([], []))
        state = [*(tensor.data_ptr() for tensor in target.state), 0, 0][:2]
        own = [(call, *use) for call, tables in enumerate(called) for use in tables.uses.get(target.table, ())]
        described.append((target.destination.data_ptr(), *state, rows, len(uses), len(own), index))
        uses.extend(own)
    device = called[0].device
    return [
        TargetGroup(
            *kind, Pooling(any(use[3] for use in uses)), descriptor(described, device), descriptor(uses, device)
        )
        for kind, (described, uses) in grouped.items()
    ]


class Kernels(Protocol):
    """What each language's `launch` module provides."""

    def check(self, tables: TableSet, order: KeyOrder, raw: RawBags, samples: int) -> tuple[Tensor, Tensor, Tensor]:
        """`Bags.starts`, `Bags.slots`, and whether the batch is sound."""

    def pool(self, tables: TableSet, bags: Bags, out: Tensor) -> None:
        """Fills `out`, whose rows may be apart."""

    def weight_gradient(self, tables: TableSet, call: Call) -> Tensor:
        """The gradient of the per-id weights."""

    def merge(
        self, groups: Sequence[TargetGroup], calls: Sequence[Call], coefficients: Tensor, scale: Tensor | None
    ) -> Tensor:
        """Merges each table's gradient rows and does its group's action. Returns the sum of any squared norms."""
