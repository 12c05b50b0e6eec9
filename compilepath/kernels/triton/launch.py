"""Calls the Triton kernels. Implements `tables.Kernels`. Nothing here reads a device tensor."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compilepath._compat.triton import run_kernel
from compilepath.kernels.tables import FeatureGroup, Step, TableSet, TargetGroup
from compilepath.kernels.triton import backward, forward
from compilepath.kernels.triton import check as checking
from compilepath.kernels.variant import Action, Variant
from compilepath.sparse import faults
from compilepath.sparse.batch import Bags, Call, RawBags
from compilepath.sparse.keys import KeyOrder

code_log = logging.getLogger("compilepath.code")

# Chosen so that a tile fits the registers of four warps. They have not been tuned on a GPU.
_TILE = 4096
_AT_ONCE = 4
_CHECKED_AT_ONCE = 1024
_MOST_PROGRAMS = 4096  # for one feature; each then loops


def _ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def _lanes(width: int) -> int:
    return 1 << (width - 1).bit_length()


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Passes on those constants that the kernel takes."""
    taken = {name: value for name, value in constants.items() if name in kernel.arg_names}
    if code_log.isEnabledFor(logging.DEBUG):
        code_log.debug("Triton kernel %s.%s with %s", kernel.fn.__module__, kernel.fn.__name__, taken)
    if all(grid):
        run_kernel(kernel, grid, arguments, taken)


def _over_bags(variant: Variant, bags: int, features: int, flat: bool) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and constants for features with about `bags` bags each."""
    lanes = _lanes(variant.width)
    at_a_time = max(1, min(32, _TILE // (_AT_ONCE * lanes)))
    grid = (min(_ceil_div(bags, at_a_time), _MOST_PROGRAMS), features)
    return grid, {**variant.constants(), "FLAT": flat, "LANES": lanes, "BAGS": at_a_time, "AT_ONCE": _AT_ONCE}


def _typical_bags(bags: Bags, pooled: Tensor) -> int:
    return pooled.size(0) if pooled.dim() == 2 else _ceil_div(bags.starts.numel() - 1, bags.slots.size(0))


def _variant(action: Action, group: FeatureGroup | TargetGroup, bags: Bags) -> Variant:
    kind = (bags.ids.dtype, bags.weights is not None, bags.inverse is not None)
    return Variant(action, group.table_type, group.width, group.pooling, *kind)


def check(
    tables: TableSet, order: KeyOrder, raw: RawBags, samples: int, counts: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    ids, lengths, _, bags_per_key, inverse = raw
    located = tables.locate(order, inverse is not None)
    features, keys, bags = located.size(0), len(order.keys), lengths.numel()
    starts = located.new_zeros(bags + 1)
    torch.cumsum(lengths, 0, dtype=torch.int64, out=starts[1:])
    if bags_per_key is None:
        first_bags = torch.arange(keys + 1, device=ids.device) * (bags // keys)
    else:
        first_bags = torch.nn.functional.pad(bags_per_key.to(ids.device, non_blocking=True).sum(1).cumsum(0), (1, 0))
    slots, report = located.new_empty((features, 3)), located.new_zeros((features + 1, len(faults.Column)))
    parts = min(64, _ceil_div(max(ids.numel(), bags, 1), features * _CHECKED_AT_ONCE))
    _launch(
        checking.check,
        (parts, features + 1),
        *(ids, starts, first_bags, inverse, located, counts, slots, report, ids.numel(), bags, samples, keys),
        EXPANDED=inverse is not None,
        ALIGNED=tables.layout.aligned,
        PADDED=counts is not None,
        BLOCK=_CHECKED_AT_ONCE,
    )
    sound = ~report.any()
    faults.submit(faults.Report(report, sound, tables.layout, order.keys, located))
    # With no bags, the kernels that follow read and write no table.
    return starts * sound, slots * sound, sound


def pool(tables: TableSet, bags: Bags, out: Tensor) -> None:
    for group in tables.groups:
        variant = _variant(Action.POOL, group, bags)
        grid, constants = _over_bags(variant, _typical_bags(bags, out), group.features.size(0), out.dim() == 1)
        _launch(
            forward.pool,
            grid,
            *bags,
            out,
            out.stride(0),
            out.size(0),
            group.features,
            **constants,
            ALIGNMENT=group.alignment,
        )


def _stage_arguments(call: Call) -> tuple[Any, ...]:
    (ids, starts, slots, weights, inverse), grad = call
    by_bag = (None, None) if inverse is None else torch.sort(inverse, dim=1, stable=True)
    return ids, starts, slots, weights, *by_bag, grad, grad.stride(0), grad.size(0), ids.numel(), starts.numel() - 1


def weight_gradient(tables: TableSet, call: Call) -> Tensor:
    bags, grad = call
    arguments, total = _stage_arguments(call), grad.new_zeros(bags.ids.shape)
    for group in tables.groups:
        variant = _variant(Action.WEIGHT_GRADIENT, group, bags)
        grid, constants = _over_bags(variant, _typical_bags(bags, grad), group.features.size(0), grad.dim() == 1)
        per_copy = grad.new_zeros((group.copies, bags.ids.numel()))
        _launch(backward.stage, grid, *arguments, group.features, None, 0, 0, 0, *[None] * 4, per_copy, **constants)
        total += per_copy.sum(0)
    return total


def merge(groups: Sequence[TargetGroup], calls: Sequence[Call], step: Step) -> Tensor:
    arguments = [_stage_arguments(call) for call in calls]
    squared_norm = step.coefficients.new_zeros(())
    for group in groups:
        norms = _merge_group(group, calls, arguments, step)
        if group.action == Action.SQUARED_NORM:
            squared_norm += norms.sum()
    return squared_norm


def _places(group: TargetGroup, calls: Sequence[Call]) -> tuple[list[tuple[int, int]], int, int]:
    """Each call's first entry and first staged bag, then the totals.

    An id's entry is at its own position, once for each feature that reads its key. So calls that read different
    keys of the same ids, as the features of a sequence collection do, can share one stretch of entries.
    """
    places, entries, staged = [], 0, 0
    shared: dict[tuple[int, int, int], tuple[int, set[str]]] = {}
    for (bags, _), (keys, copies) in zip(calls, group.readers):
        stretch = (bags.ids.data_ptr(), bags.ids.numel(), copies)
        if stretch not in shared or not keys.isdisjoint(shared[stretch][1]):
            shared[stretch] = (entries, set())
            entries += copies * bags.ids.numel()
        shared[stretch][1].update(keys)
        places.append((shared[stretch][0], staged))
        staged += copies * (bags.starts.numel() - 1)
    return places, entries, staged


def _merge_group(group: TargetGroup, calls: Sequence[Call], arguments: list[tuple[Any, ...]], step: Step) -> Tensor:
    places, count, bag_count = _places(group, calls)
    floats, weighted = step.coefficients, any(call.bags.weights is not None for call in calls)
    # Narrow keys halve the sort. Entries that no id takes sort last.
    keys = floats.new_full((count,), group.rows, dtype=torch.int32 if group.rows < 2**31 else torch.int64)
    sources, owners = floats.new_empty(count, dtype=torch.int64), floats.new_empty(count, dtype=torch.int32)
    factors, staged = floats.new_ones(count) if weighted else None, floats.new_empty((bag_count, group.width))
    for index, (bags, grad) in enumerate(calls):
        if group.readers[index][0]:
            variant = _variant(group.action, group, bags)
            grid, constants = _over_bags(
                variant, max(_typical_bags(bags, grad), 1), group.uses.size(0), grad.dim() == 1
            )
            entries = (staged, keys, sources, owners, factors)
            _launch(
                backward.stage,
                grid,
                *arguments[index],
                group.uses,
                group.tables,
                index,
                *places[index],
                *entries,
                **constants,
            )

    keys, order = torch.sort(keys, stable=True)
    lanes = max(16, _lanes(group.width))  # the least that `tl.dot` takes
    block = 32 if lanes <= 128 else 16
    blocks = _ceil_div(count, block)
    spare, norms = floats.new_empty((2, blocks, group.width)), floats.new_zeros((2, blocks))
    constants = {
        **_variant(group.action, group, calls[0].bags).constants(),
        "WEIGHTED": weighted,
        "LANES": lanes,
        "BLOCK": block,
    }
    shared = (count, group.rows, *spare, group.tables, *step)
    _launch(
        backward.merge_blocks, (blocks,), keys, order, sources, owners, factors, staged, *shared, norms[0], **constants
    )
    _launch(backward.merge_runs, (max(blocks - 1, 0),), keys, order, owners, *shared, norms[1], **constants)
    return norms
