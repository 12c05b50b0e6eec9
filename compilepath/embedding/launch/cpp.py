"""Calls the CPU kernels. Implements `launch.Kernels`."""

import functools
from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from compilepath.embedding.batch import Bags, Call, Checked, RawBags
from compilepath.embedding.checks import check_contents
from compilepath.embedding.keys import KeyOrder
from compilepath.embedding.tables import TableSet
from compilepath.embedding.targets import Targets, UpdateArgs
from compilepath.errors import InvalidBatchError
from compilepath.kernels.cpp import build
from compilepath.kernels.cpp.calls import address, plain_kernel, run
from compilepath.kernels.variant import Action, Variant

LANGUAGE = "cpp"

_BAD_BATCH = 1
_ENTRY_POINTS = {
    Action.POOL: ("forward.cpp", "pool", 4),
    Action.WEIGHT_GRADIENT: ("backward.cpp", "weight_gradient", 5),
}


@functools.cache
def _kernel(variant: Variant) -> Callable[..., int]:
    template, name, arguments = _ENTRY_POINTS.get(variant.action, ("backward.cpp", "merge", 8))
    return build.entry_point(build.load(build.render(("rows.h", template), variant.constants())), name, arguments)


def _describe(calls: Sequence[tuple[Bags, Tensor]]) -> "array[int]":
    """As `Call` in rows.h. The tensors must outlive the launch."""
    described = array("q")
    for bags, pooled in calls:
        described.extend((*map(address, bags), pooled.data_ptr(), pooled.stride(0), pooled.size(0), pooled.dim() == 1))
    return described


def check(tables: TableSet, order: KeyOrder, raw: RawBags, samples: int, counts: Tensor | None) -> Checked:
    located = tables.locate(order, raw.inverse is not None)
    features, bags = located.size(0), raw.lengths.numel()
    offsets, extents = located.new_empty(bags + 1), located.new_empty((features, 3))
    if counts is not None:
        id_count, bag_count = counts.tolist()
        bags = bags if bag_count < 0 else bag_count
        raw = raw._replace(ids=raw.ids[:id_count], lengths=raw.lengths[:bags])
    ids, lengths, _, bags_per_key, inverse = raw
    status = run(
        plain_kernel("check.cpp", "check", 18),
        *(ids.data_ptr(), ids.element_size(), ids.numel()),
        *(lengths.data_ptr(), lengths.element_size(), bags),
        *(address(bags_per_key), 0 if bags_per_key is None else bags_per_key.size(1), len(order.keys)),
        *(address(inverse), inverse is not None, tables.layout.aligned, samples),
        *(located.data_ptr(), features, offsets.data_ptr(), extents.data_ptr()),
    )
    if status == _BAD_BATCH:
        check_contents(tables.layout, order, raw, samples)
        raise InvalidBatchError("the batch changed while it was being checked")
    return offsets, extents, located.new_ones((), dtype=torch.bool)


def _over_features(action: Action, tables: TableSet, bags: Bags, pooled: Tensor, *extra: int) -> None:
    call = _describe([(bags, pooled)])
    kind = (bags.ids.dtype, bags.weights is not None, bags.inverse is not None)
    for table_type, dim, pooling, features, _, _ in tables.groups:
        kernel = _kernel(Variant(action, table_type, dim, pooling, *kind))
        run(kernel, call.buffer_info()[0], features.data_ptr(), features.size(0), *extra)


def pool(tables: TableSet, bags: Bags, out: Tensor) -> None:
    _over_features(Action.POOL, tables, bags, out)


def weight_gradient(tables: TableSet, call: Call) -> Tensor:
    out = call.grad.new_zeros(call.bags.ids.shape)
    if call.grad.size(0):
        _over_features(Action.WEIGHT_GRADIENT, tables, call.bags, call.grad, out.data_ptr())
    return out


def squared_norm(targets: Targets, calls: Sequence[Call], step: UpdateArgs) -> tuple[Tensor, None]:
    total = step.coefficients.new_zeros(())
    _merge(targets, calls, step, total)
    return total, None


def merge(targets: Targets, calls: Sequence[Call], step: UpdateArgs, entries: None = None) -> None:
    _merge(targets, calls, step, None)


def _merge(targets: Targets, calls: Sequence[Call], step: UpdateArgs, norm: Tensor | None) -> None:
    """Given `norm`, it only adds to that."""
    if not targets.groups:
        return
    coefficients, scale, _ = step  # a bad batch has already raised
    calls = _same_id_type(calls)
    described = _describe(calls)
    weighted = any(call.bags.weights is not None for call in calls)
    variable = any(call.bags.inverse is not None for call in calls)
    kind = (calls[0].bags.ids.dtype, weighted, variable)
    # All are built first, so that a failed build leaves no table half trained.
    kernels = [
        _kernel(Variant(action if norm is None else Action.SQUARED_NORM, table_type, dim, pooling, *kind))
        for action, table_type, dim, pooling, _ in targets.groups
    ]
    tables, uses = targets.table_descriptor, targets.use_descriptor
    for kernel, group in zip(kernels, targets.groups):
        first, end = group.tables.start, group.tables.stop
        run(
            kernel,
            *(described.buffer_info()[0], tables.data_ptr() + first * tables.stride(0) * tables.itemsize, end - first),
            *(uses.data_ptr(), coefficients.data_ptr(), address(scale), address(norm)),
        )


def _same_id_type(calls: Sequence[Call]) -> Sequence[Call]:
    if all(call.bags.ids.dtype == calls[0].bags.ids.dtype for call in calls):
        return calls
    return [Call(bags._replace(ids=bags.ids.long()), grad) for bags, grad in calls]


def advance_counts(addresses: "array[int]", by: int) -> None:
    """Adds to the float32 number at each address."""
    plain_kernel("check.cpp", "advance", 3)(*addresses.buffer_info(), by)
