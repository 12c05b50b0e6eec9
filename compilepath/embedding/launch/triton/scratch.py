"""Works out on the host where a backward pass puts its entries, and which variants of the kernels it needs."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilepath.embedding.batch import Call
from compilepath.embedding.spec import Layout
from compilepath.embedding.tables import descriptor
from compilepath.embedding.targets import Targets, UpdateArgs
from compilepath.kernels import transfers
from compilepath.kernels.variant import STATES, Action, Variant


class ListedUse(NamedTuple):
    """A use, as `list_entries` reads it."""

    feature: int
    column: int
    mean: int
    table: int
    copy: int
    first_key: int
    group: int
    dim: int


class BackwardPlan:
    """What stays the same from step to step."""

    def __init__(self, targets: Targets) -> None:
        by_call: list[list[ListedUse]] = [[] for _ in targets.layouts]
        self.alignments = []
        for index, group in enumerate(targets.groups):
            tables = targets.tables[group.tables]
            for table in tables:
                for call, *use in targets.uses[table.uses]:
                    by_call[call].append(ListedUse._make((*use, table.first_key, index, group.dim)))
            whole_states = STATES.get(group.action, (False, False)).count(False)  # they come before a row-wise one
            addresses = (table.addresses()[: 1 + whole_states] for table in tables)
            row_bytes = group.dim * group.table_type.itemsize
            self.alignments.append(math.gcd(16, row_bytes, *(each for own in addresses for each in own)))
        self.use_counts = list(map(len, by_call))
        self.uses = descriptor([use for own in by_call for use in own], targets.device).split(self.use_counts)
        self.copies = [max(readers.values(), default=0) for readers in targets.readers]
        self.first_keys = [*(targets.tables[group.tables.start].first_key for group in targets.groups), targets.rows]
        # A group's first key is the first row plus the second times the number of bag rows. Bags follow the tables.
        groups = len(targets.groups)
        bounds = [self.first_keys + [targets.rows] * groups, [0] * groups + list(range(groups + 1))]
        self.key_bounds = descriptor(bounds, targets.device)
        self.bag_stride = -(-max(group.dim for group in targets.groups) // 4) * 4
        self.place_alignments = list(map(place_alignments, targets.layouts))


def plan_of(targets: Targets) -> BackwardPlan:
    if targets.plan is None:
        targets.plan = BackwardPlan(targets)
    for each in (targets.table_descriptor, targets.plan.key_bounds, targets.plan.uses[0]):
        transfers.keep(each)
    return targets.plan


class Place(NamedTuple):
    """Of one call."""

    first_entry: int
    first_sample_entry: int
    first_bag_row: int


class Room(NamedTuple):
    """The entries of ids come first, then those of a variable batch's samples, then one that stays unused."""

    places: list[Place]
    id_entries: int
    entries: int
    bag_rows: int
    unused_key: int


def room_for(targets: Targets, calls: Sequence[Call]) -> Room:
    """The host does not know how a call's ids divide among its keys, so an id's entry has the id's own position.

    A call takes that room once more for each further feature that reads one of its keys.
    """
    plan, first_entries, id_entries = plan_of(targets), [], 0
    shared: dict[tuple[Any, ...], tuple[int, set[str]]] = {}  # where a batch's entries start, and the keys there
    for (bags, _), batch, copies, keys in zip(calls, targets.batches, plan.copies, targets.readers):
        same = (batch, copies, bags.ids.data_ptr(), bags.ids.numel())
        if batch is None or same not in shared or not shared[same][1].isdisjoint(keys):
            shared[same] = id_entries, set()
            id_entries += copies * bags.ids.numel()
        first_entries.append(shared[same][0])
        shared[same][1].update(keys)
    variable = [call.bags.inverse is not None for call in calls]
    samples = (own * uses * call.grad.size(0) for own, uses, call in zip(variable, plan.use_counts, calls))
    bag_counts = (
        own * copies * (call.bags.offsets.numel() - 1) for own, copies, call in zip(variable, plan.copies, calls)
    )
    *first_samples, entries = accumulate(samples, initial=id_entries)
    *first_bags, bag_rows = accumulate(bag_counts, initial=0)
    places = list(map(Place, first_entries, first_samples, first_bags))
    return Room(places, id_entries, entries + 1, bag_rows, targets.rows + len(targets.groups) * bag_rows)


def place_alignments(layout: Layout) -> tuple[int, int]:
    """In elements: of where a feature's pooled rows begin in a sample's row, and in a flat output."""
    columns, dims = (each.column for each in layout.features), (each.dim for each in layout.tables)
    return math.gcd(8, *columns), math.gcd(8, *dims)


def pooled_alignment(pooled: Tensor, places: tuple[int, int]) -> int:
    elements = places[1] if pooled.dim() == 1 else math.gcd(places[0], pooled.stride(0))
    return math.gcd(16, pooled.data_ptr(), pooled.itemsize * elements)


class CallKind(NamedTuple):
    """The fields of a `Variant` that a call decides."""

    id_type: torch.dtype
    weighted: bool
    variable: bool
    flat: bool


def kind_of(call: Call) -> CallKind:
    (ids, _, _, weights, inverse), pooled = call
    return CallKind(ids.dtype, weights is not None, inverse is not None, pooled.dim() == 1)


def backward_variants(
    targets: Targets, calls: Sequence[Call], step: UpdateArgs | None, action: Action | None = None
) -> list[list[Variant]]:
    """For each group, one for each kind of call. `action` replaces the groups' own."""
    plan, long_keys = plan_of(targets), room_for(targets, calls).unused_key >= 2**31
    used = [index for index, uses in enumerate(plan.use_counts) if uses]
    kinds = dict.fromkeys(kind_of(calls[index]) for index in used)
    of_grads = math.gcd(*(pooled_alignment(calls[index].grad, plan.place_alignments[index]) for index in used))
    flags = (long_keys, step is not None and step.scale is not None, step is not None and step.valid is not None)
    return [
        [group.variant(action, *kind, alignment, math.gcd(of_grads, 4 * group.dim), *flags) for kind in kinds]
        for group, alignment in zip(targets.groups, plan.alignments)
    ]
