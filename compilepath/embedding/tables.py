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
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from compilepath.embedding.batch import Bags, Call
from compilepath.embedding.keys import KeyOrder
from compilepath.embedding.spec import Feature, Layout
from compilepath.kernels import transfers
from compilepath.kernels.storage import Storage
from compilepath.kernels.variant import Action, Pooling, Variant

if TYPE_CHECKING:
    from compilepath.embedding.launch import Kernels

_REMEMBERED = 64
_RowKind = tuple[torch.dtype, int, Storage | None, torch.dtype | None]  # value type, dim, storage and output type


def descriptor(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return transfers.constant(rows, torch.int64, device)


def address_in(tensor: Tensor, offset: int) -> int:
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
    storage: Storage | None
    output_type: torch.dtype | None

    def variant(self, action: Action, bags: Bags, pooled: Tensor) -> Variant:
        kind = (bags.ids.dtype, bags.weights is not None, bags.inverse is not None)
        variant = Variant(action, self.table_type, self.dim, self.pooling, *kind)
        return variant._replace(storage=self.storage, output_type=self.output_type, pooled_type=pooled.dtype)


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
        members: dict[_RowKind, list[int]] = defaultdict(list)
        for index, feature in enumerate(layout.features):
            self.uses[id(weights[feature.table])].append((index, feature))
            table = layout.tables[feature.table]
            members[table.value_type(weights[feature.table]), table.dim, table.storage, table.output_type].append(index)
        self.groups = [self._group(kind, indices) for kind, indices in members.items()]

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

    def clipped(self, call: Call) -> Call:
        limit = self.layout.max_gradient
        return call if limit is None else call._replace(grad=call.grad.clamp(-limit, limit))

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

    def _group(self, kind: _RowKind, indices: list[int]) -> FeatureGroup:
        table_type, dim, storage, output_type = kind
        # Features of one key stand together, so that one worker sums their weights' gradients.
        by_key: dict[str, list[int]] = defaultdict(list)
        for index in indices:
            by_key[self.layout.features[index].key].append(index)
        rows = []
        for same_key in by_key.values():
            for place, index in enumerate(same_key):
                feature = self.layout.features[index]
                address = address_in(self.weights[feature.table], self.layout.tables[feature.table].offset)
                rows.append((index, address, feature.column, int(feature.mean), place))
        pooling, copies = Pooling(any(row[3] for row in rows)), max(map(len, by_key.values()))
        alignment = math.gcd(16, (storage or Storage.unpadded(table_type, dim)).row_bytes, *(row[1] for row in rows))
        features = descriptor(rows, self.device)
        return FeatureGroup(table_type, dim, pooling, features, copies, alignment, storage, output_type)


def _with_keys_apart(layout: Layout, indices: list[int]) -> Layout:
    """Selects these features, and gives each repetition of one a key of its own."""
    selected, seen, features = layout.select(tuple(indices)), Counter[int](), []
    for index, feature in zip(indices, selected.features):
        features.append(feature._replace(key=f"{feature.key}#{seen[index]}") if seen[index] else feature)
        seen[index] += 1
    return replace(selected, features=tuple(features))
