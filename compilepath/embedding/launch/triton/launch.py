"""Calls the Triton kernels. Implements `launch.Kernels`. Nothing here reads a device tensor.

`builds` has one for each group of tables. Without it, the kernels run with their untuned tiles.
"""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilepath._compat.triton import run_kernel
from compilepath.embedding import error_flags
from compilepath.embedding.batch import Bags, Call, Checked, RawBags
from compilepath.embedding.keys import KeyOrder
from compilepath.embedding.launch.aten_check import bag_and_key_offsets, conclude
from compilepath.embedding.launch.triton import scratch
from compilepath.embedding.tables import TableSet
from compilepath.embedding.targets import PenaltyArgs, Target, Targets, UpdateArgs, group_targets
from compilepath.kernels import transfers
from compilepath.kernels.triton import backward, forward
from compilepath.kernels.triton import check as checking
from compilepath.kernels.triton import entries as listing
from compilepath.kernels.triton import sweep as sweeping
from compilepath.kernels.triton.tiles import Build, untuned
from compilepath.kernels.variant import TABLE_TYPES, Action, Variant

code_log = logging.getLogger("compilepath.code")

Builds = Sequence[Build] | None

_CHECKED_AT_ONCE, _LISTED_AT_ONCE, _SWEPT_AT_ONCE = 1024, 512, 512
_MAX_CHECKERS = 64  # for one feature; each then loops
_MAX_PROGRAMS = 32768  # likewise, for one launch. It fills the largest GPU more than ten times.


def _ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, build: Build | None = None, **constants: Any) -> None:
    """Passes on those of the build's constants that the kernel takes."""
    if build is not None:
        constants = {name: value for name, value in build.constants().items() if name in kernel.arg_names} | constants
    if code_log.isEnabledFor(logging.DEBUG):
        code_log.debug("Triton kernel %s.%s with %s", kernel.fn.__module__, kernel.fn.__name__, constants)
    if all(grid):
        run_kernel(kernel, grid, arguments, constants, warps=4 if build is None else build.warps)


def _parts(max_rows: int, at_a_time: int, features: int = 1) -> int:
    """The programs for each feature, if one may have `max_rows` rows. Those that find nothing to do end at once."""
    return min(_ceil_div(max_rows, at_a_time), _ceil_div(_MAX_PROGRAMS, features))


def _large_share(total: int, features: int) -> int:
    """The host does not know how a total divides among features. The programs of one that has more than this loop."""
    return min(total, _ceil_div(4 * total, features))


def check(tables: TableSet, order: KeyOrder, raw: RawBags, samples: int, counts: Tensor | None) -> Checked:
    ids, lengths, _, _, inverse = raw
    located = transfers.keep(tables.locate(order, inverse is not None))
    features, keys, bags = located.size(0), len(order.keys), lengths.numel()
    offsets, first_bags = bag_and_key_offsets(raw, keys)
    extents, report = located.new_empty((features, 3)), located.new_zeros((features + 1, len(error_flags.Column)))
    parts = min(_MAX_CHECKERS, _ceil_div(max(ids.numel(), bags, 1), features * _CHECKED_AT_ONCE))
    _launch(
        checking.check,
        (parts, features + 1),
        *(ids, offsets, first_bags, inverse, located, counts, extents, report, ids.numel(), bags, samples, keys),
        EXPANDED=inverse is not None,
        ALIGNED=tables.layout.aligned,
        PADDED=counts is not None,
        BLOCK=_CHECKED_AT_ONCE,
    )
    return conclude(tables, order, report, offsets, extents)


def pool_variants(tables: TableSet, bags: Bags, out: Tensor) -> list[Variant]:
    places = tables.plans.get((pool,)) or tables.remember((pool,), scratch.place_alignments(tables.layout))
    of_out = scratch.pooled_alignment(out, places)
    return [
        group.variant(Action.POOL, bags, out)._replace(
            flat=out.dim() == 1, alignment=group.alignment, pooled_alignment=math.gcd(of_out, out.itemsize * group.dim)
        )
        for group in tables.groups
    ]


def pool(tables: TableSet, bags: Bags, out: Tensor, builds: Builds = None) -> None:
    ids, offsets, extents, weights, inverse = bags
    bag_count = offsets.numel() - 1
    for group, build in zip(tables.groups, builds or map(untuned, pool_variants(tables, bags, out))):
        features = group.features.size(0)
        # A bag that samples share is pooled once, into a row of its own.
        pooled = out if inverse is None else out.new_empty((group.copies * bag_count, group.dim))
        by_sample = inverse is None and out.dim() == 2
        stride, rows = (out.stride(0), len(out)) if by_sample else (group.dim, bag_count)
        parts = _parts(rows if by_sample else _large_share(rows, len(extents)), build.rows, features)
        arguments = (ids, offsets, extents, weights, group.features, pooled, stride, rows, parts)
        _launch(forward.pool, (features * parts,), *arguments, build=build)
        if inverse is not None:
            parts = _parts(len(out), build.rows, features)
            expanded = (pooled, extents, inverse, group.features, out, bag_count, out.stride(0), len(out), parts)
            _launch(forward.expand, (features * parts,), *expanded, build=build)


class Entries(NamedTuple):
    """Sorted by key. Each tensor has room for all of them, and only its beginning is in use."""

    bounds: Tensor  # the first entry of each group's tables, then of each group's bags, then the first unused one
    runs: Tensor  # each entry's run of equal keys
    sources: Tensor  # the address of each entry's gradient row
    factors: Tensor
    run_starts: Tensor
    run_keys: Tensor
    run_tables: Tensor
    bag_sums: Tensor  # the gradient of each bag of a variable batch


class _Listed(NamedTuple):
    room: scratch.Room
    keys: Tensor
    records: Tensor
    bag_sums: Tensor


def _list_entries(targets: Targets, calls: Sequence[Call], long_keys: bool) -> _Listed:
    plan, room = scratch.plan_of(targets), scratch.room_for(targets, calls)
    # Narrow keys halve the sort. Entries that nothing takes sort last.
    keys = plan.key_bounds.new_full((room.entries,), room.unused_key, dtype=torch.int64 if long_keys else torch.int32)
    records = plan.key_bounds.new_empty((room.entries, 2))
    bag_sums = records.new_zeros((room.bag_rows, plan.bag_stride), dtype=torch.float32)  # a bag may have no sample
    for (bags, grad), uses, count, place in zip(calls, plan.uses, plan.use_counts, room.places):
        if count:
            samples = 0 if bags.inverse is None else len(grad)
            parts = _parts(max(_large_share(bags.ids.numel(), count), samples), _LISTED_AT_ONCE, count)
            _launch(
                listing.list_entries,
                (count * parts,),
                *(*bags, grad, uses, keys, records, None if bags.inverse is None else bag_sums),
                *(grad.stride(0), samples, bags.ids.numel(), bags.offsets.numel() - 1, *place),
                *(plan.bag_stride, targets.rows, room.bag_rows, parts),
                WEIGHTED=bags.weights is not None,
                VARIABLE=bags.inverse is not None,
                FLAT=grad.dim() == 1,
                BLOCK=_LISTED_AT_ONCE,
            )
    return _Listed(room, keys, records, bag_sums)


def _sort(targets: Targets, listed: _Listed, builds: Sequence[Build], first: int = 0) -> Entries:
    """Sorts the entries from `first` on, and sums the bags' gradients."""
    plan, room = scratch.plan_of(targets), listed.room
    keys, order = torch.sort(listed.keys[first:], stable=True)
    count, runs = len(keys), torch.zeros_like(keys, dtype=torch.int32)
    torch.cumsum(keys[1:] != keys[:-1], 0, dtype=torch.int32, out=runs[1:])
    first_keys = torch.add(*plan.key_bounds, alpha=room.bag_rows).to(keys.dtype)
    types = (torch.int64, torch.float32, torch.int32, torch.int64, torch.int32)
    found = [torch.empty_like(keys, dtype=each) for each in types]
    arguments = (keys, order, listed.records[first:], runs, *found, count, room.unused_key)
    _launch(listing.find_runs, (_ceil_div(count, _LISTED_AT_ONCE),), *arguments, BLOCK=_LISTED_AT_ONCE)
    entries = Entries._make((torch.searchsorted(keys, first_keys, out_int32=True), runs, *found, listed.bag_sums))
    for index, build in enumerate(builds if room.bag_rows else ()):
        summed = _sum_blocks(entries, len(builds) + index, build, torch.float32)
        place = (listed.bag_sums, targets.rows + index * room.bag_rows, plan.bag_stride)
        _launch(backward.sum_bags, (_parts(room.bag_rows, build.rows),), *summed, *place, build=build)
        del summed
    return entries


def _sum_blocks(entries: Entries, group: int, build: Build, rounding: torch.dtype) -> tuple[Any, ...]:
    """Returns the arguments that the kernels which sum whole runs begin with."""
    count = len(entries.runs)
    blocks = [count >> backward.BITS.value * level for level in range(1, backward.LEVELS.value + 1)]
    block_sums = entries.factors.new_empty((sum(blocks), build.variant.dim))
    shared = (entries.bounds[group:], entries.runs, entries.sources, entries.factors, block_sums)
    for below, here in enumerate(blocks):
        place = (below + 1, sum(blocks[: max(below - 1, 0)]), sum(blocks[:below]))
        grid = (_parts(here, build.rows),)
        _launch(backward.sum_blocks, grid, *shared, *place, build=build, OUTPUT_TYPE=TABLE_TYPES.index(rounding))
    return *shared, entries.run_starts, entries.run_keys, count


def _untuned(
    targets: Targets, calls: Sequence[Call], step: UpdateArgs | None, action: Action | None = None
) -> list[Build]:
    return [untuned(variants[0]) for variants in scratch.backward_variants(targets, calls, step, action)]


def sorted_entries(targets: Targets, calls: Sequence[Call], builds: Sequence[Build]) -> Entries:
    """The step's one sort."""
    return _sort(targets, _list_entries(targets, calls, builds[0].variant.long_keys), builds)


def act_on_runs(
    targets: Targets, entries: Entries, step: UpdateArgs, builds: Sequence[Build], norms: Tensor | None
) -> list[Tensor | None]:
    """`norms` gets an element for each run, if that is the builds' action. Returns what each group has collected."""
    first_keys, outs = scratch.plan_of(targets).first_keys, []
    for index, build in enumerate(builds):
        summed = _sum_blocks(entries, index, build, build.variant.output_type or build.variant.table_type)
        runs, collects = (
            min(len(entries.runs) - 1, first_keys[index + 1] - first_keys[index]),
            build.variant.action == Action.COLLECT,
        )
        outs.append(entries.factors.new_empty((runs + 1, build.variant.dim)) if collects else norms)
        arguments = (*summed, entries.run_tables, targets.table_descriptor, *step, outs[-1])
        _launch(backward.merge, (_parts(runs, build.rows),), *arguments, build=build)
        del summed, arguments  # the next group's sums take its memory
    return outs


def squared_norm(
    targets: Targets, calls: Sequence[Call], step: UpdateArgs, builds: Builds = None
) -> tuple[Tensor, Entries | None]:
    if not targets.groups:
        return step.coefficients.new_zeros(()), None
    builds = builds or _untuned(targets, calls, step, Action.SQUARED_NORM)
    entries = sorted_entries(targets, calls, builds)
    norms = torch.zeros_like(entries.factors)
    act_on_runs(targets, entries, step, builds, norms)
    return norms.sum(), entries


def merge(
    targets: Targets, calls: Sequence[Call], step: UpdateArgs, entries: Entries | None = None, builds: Builds = None
) -> None:
    if targets.groups:
        builds = builds or _untuned(targets, calls, step)
        act_on_runs(targets, entries or sorted_entries(targets, calls, builds), step, builds, None)


def sweep(
    targets: Targets,
    calls: Sequence[Call],
    step: UpdateArgs,
    penalties: PenaltyArgs | None,
    entries: Entries | None = None,
    builds: Builds = None,
) -> None:
    builds = builds or _untuned(targets, calls, step)
    entries = entries or sorted_entries(targets, calls, builds)
    collected = act_on_runs(targets, entries, transfers.keep(targets.as_summed), builds, None)
    added = (penalties.factors, penalties.addresses()) if penalties else (None, None)
    for index, (group, sums) in enumerate(zip(targets.groups, collected)):
        formula, tables = targets.formula_of(group), transfers.keep(targets.sweep_descriptor)[group.tables]
        elements = max(each.table.rows for each in targets.tables[group.tables]) * group.dim
        _launch(
            sweeping.sweep,
            (_parts(elements, _SWEPT_AT_ONCE, len(tables)), len(tables)),
            *(entries.bounds[index:], entries.runs, entries.run_keys, sums, tables, *step, *added),
            FORMULA=sweeping.jit_formula(formula),
            STATES=formula.states,
            TABLE_TYPE=TABLE_TYPES.index(group.table_type),
            DIM=group.dim,
            BLOCK=_SWEPT_AT_ONCE,
        )


def read_tables(tables: TableSet) -> Targets:
    """The tables that the gradient of the per-id weights is computed from."""
    targets = tables.plans.get((read_tables,))
    if targets is None:
        weights = {id(weight): weight for weight in tables.weights}
        each = [Target(key, Action.WEIGHT_GRADIENT, weight) for key, weight in weights.items()]
        targets = tables.remember((read_tables,), group_targets([tables], each))
    return targets


def weight_gradient(tables: TableSet, call: Call, builds: Builds = None) -> Tensor:
    targets, calls = read_tables(tables), [Call(call.bags._replace(weights=None), call.grad)]
    plan, builds = scratch.plan_of(targets), builds or _untuned(targets, [call], None)
    listed = _list_entries(targets, calls, builds[0].variant.long_keys)
    if listed.room.bag_rows:
        _sort(targets, listed, builds, listed.room.id_entries)
    per_copy = call.grad.new_zeros((plan.copies[0], call.bags.ids.numel()))
    for build, *keys in zip(builds, plan.first_keys, plan.first_keys[1:]):
        arguments = (listed.keys, listed.records, targets.table_descriptor, per_copy, per_copy.numel(), *keys)
        _launch(backward.dot_rows, (_parts(per_copy.numel(), build.rows),), *arguments, build=build)
    return per_copy.sum(0)
