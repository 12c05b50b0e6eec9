"""Calls the Triton kernels. Implements `tables.Kernels`. Nothing here reads a device tensor."""

import logging
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from compilepath._compat.triton import run_kernel
from compilepath.kernels import transfers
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
_MOST_PROGRAMS, _MOST_CHECKERS = 4096, 64  # for one feature; each then loops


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
        # A block's product, or a wide row, would spill out of the registers of four warps.
        warps = taken.get("LANES", 0) * taken.get("BLOCK", 2) // 256
        run_kernel(kernel, grid, arguments, taken, warps=min(max(warps, 4), 16))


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
    located = transfers.keep(tables.locate(order, inverse is not None))
    features, keys, bags = located.size(0), len(order.keys), lengths.numel()
    starts = located.new_zeros(bags + 1)
    torch.cumsum(lengths, 0, dtype=torch.int64, out=starts[1:])
    if bags_per_key is None:
        first_bags = torch.arange(keys + 1, device=ids.device) * (bags // keys)
    else:
        sizes = transfers.send(bags_per_key, ids.device)
        if sizes.size(1) != 1:  # one rank's negative size must not hide in the sum
            sizes = torch.where((sizes < 0).any(1), -1, sizes.sum(1))
        first_bags = torch.nn.functional.pad(sizes.flatten().cumsum(0), (1, 0))
    slots, report = located.new_empty((features, 3)), located.new_zeros((features + 1, len(faults.Column)))
    parts = min(_MOST_CHECKERS, _ceil_div(max(ids.numel(), bags, 1), features * _CHECKED_AT_ONCE))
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
    faults.submit(faults.Report(report, tables.layout, order.keys))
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
    norms = [each for group in groups for each in _merge_group(group, calls, arguments, step)]
    return torch.cat(norms).sum() if norms else step.coefficients.new_zeros(())


def _merge_group(
    group: TargetGroup, calls: Sequence[Call], arguments: list[tuple[Any, ...]], step: Step
) -> list[Tensor]:
    """Returns the squared norms of each kernel's blocks, if that is the action."""
    # A call has an entry for each id, and a staged row for each bag, once for each feature that reads one key.
    sized = [(copies, call.bags) for copies, call in zip(group.copies, calls)]
    first_entries = [0, *accumulate(copies * bags.ids.numel() for copies, bags in sized)]
    first_staged = [0, *accumulate(copies * (bags.starts.numel() - 1) for copies, bags in sized)]
    count, floats, weighted = first_entries[-1], step.coefficients, any(bags.weights is not None for _, bags in sized)
    if not count:
        return []
    # Narrow keys halve the sort. Entries that no id takes sort last.
    keys = floats.new_full((count,), group.rows, dtype=torch.int32 if group.rows < 2**31 else torch.int64)
    sources, owners = floats.new_empty(count, dtype=torch.int64), floats.new_empty(count, dtype=torch.int32)
    factors, staged = floats.new_ones(count) if weighted else None, floats.new_empty((first_staged[-1], group.width))
    for index, (bags, grad) in enumerate(calls):
        if group.copies[index]:
            variant = _variant(group.action, group, bags)
            grid, constants = _over_bags(variant, _typical_bags(bags, grad), group.uses.size(0), grad.dim() == 1)
            place = (group.uses, group.tables, index, first_entries[index], first_staged[index])
            _launch(
                backward.stage, grid, *arguments[index], *place, staged, keys, sources, owners, factors, **constants
            )

    keys, order = torch.sort(keys, stable=True)
    lanes = max(16, _lanes(group.width))  # the least that `tl.dot` takes
    block = 32 if lanes == 16 else 16 if lanes <= 256 else 4 if lanes <= 1024 else 2
    blocks = _ceil_div(count, block)
    # Not slices of one tensor: Triton would build a kernel again whenever a slice's alignment changed.
    heads, carries = (floats.new_empty((blocks, group.width)) for _ in range(2))
    norms = [floats.new_zeros(blocks) if group.action == Action.SQUARED_NORM else floats for _ in range(2)]
    constants = _variant(group.action, group, calls[0].bags).constants()
    constants.update(WEIGHTED=weighted, LANES=lanes, BLOCK=block, JOINED=max(2, min(32, _TILE // lanes)))
    shared = (count, group.rows, heads, carries, group.tables, *step)
    _launch(
        backward.merge_blocks, (blocks,), keys, order, sources, owners, factors, staged, *shared, norms[0], **constants
    )
    _launch(backward.merge_runs, (blocks - 1,), keys, order, owners, *shared, norms[1], **constants)
    return norms if group.action == Action.SQUARED_NORM else []
