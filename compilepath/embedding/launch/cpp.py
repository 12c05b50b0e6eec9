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
from compilepath.embedding.targets import PenaltyArgs, Target, TargetGroup, Targets, UpdateArgs
from compilepath.errors import InvalidBatchError
from compilepath.kernels import clock
from compilepath.kernels.cpp import build
from compilepath.kernels.cpp.calls import address, plain_kernel, run
from compilepath.kernels.formula import MAX_STATES, Formula
from compilepath.kernels.variant import Action, Pooling, Variant

LANGUAGE = "cpp"

_BAD_BATCH = 1
_ENTRY_POINTS = {
    Action.POOL: (("storage.h", "forward.cpp"), "pool", 4),
    Action.WEIGHT_GRADIENT: (("backward.cpp",), "weight_gradient", 5),
}


@functools.cache
def _kernel(variant: Variant) -> Callable[..., int]:
    templates, name, arguments = _ENTRY_POINTS.get(variant.action, (("rounding.h", "backward.cpp"), "merge", 8))
    return build.entry_point(build.load(build.render(("rows.h", *templates), variant.constants())), name, arguments)


@functools.cache
def _sweep_kernel(name: str, arguments: int, formula: Formula, table_type: torch.dtype) -> Callable[..., int]:
    assignments, (weight, *state) = formula.source("state[{}]", "coefficients[{}]")
    statements = [f"const auto {variable} = {expression};" for variable, expression in assignments]
    statements += [*(f"state[{index}] = {variable};" for index, variable in enumerate(state)), f"return {weight};"]
    constants: dict[str, int | str] = {
        **Variant(Action.COLLECT, table_type, clock.LINE, Pooling.SUM, torch.int64, False, False).constants(),
        **{"FORMULA": " ".join(statements), "COEFFICIENTS": formula.coefficients},
        **{"STATES": formula.states, "MAX_STATES": MAX_STATES, "PACK_WORDS": clock.pack_words(formula.states)},
        **{"TASK_LINES": clock.TASK_LINES, "PACKED_LINES": clock.PACKED_LINES},
    }
    source = build.render(("rows.h", "lines.h", "resting.h", "sweep.cpp"), constants)
    return build.entry_point(build.load(source), name, arguments)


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
        plain_kernel("check", 18, "check.cpp"),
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
    for group in tables.groups:
        kernel = _kernel(group.variant(action, bags, pooled))
        run(kernel, call.buffer_info()[0], group.features.data_ptr(), group.features.size(0), *extra)


def pool(tables: TableSet, bags: Bags, out: Tensor) -> None:
    _over_features(Action.POOL, tables, bags, out)


def weight_gradient(tables: TableSet, call: Call) -> Tensor:
    out = call.grad.new_zeros(call.bags.ids.shape)
    if call.grad.size(0):
        _over_features(Action.WEIGHT_GRADIENT, tables, call.bags, call.grad, out.data_ptr())
    return out


def squared_norm(targets: Targets, calls: Sequence[Call], step: UpdateArgs) -> tuple[Tensor, None]:
    total = step.coefficients.new_zeros(())
    for launch in _merge_launches(targets, calls, step, Action.SQUARED_NORM):
        launch(total.data_ptr())
    return total, None


def merge(targets: Targets, calls: Sequence[Call], step: UpdateArgs, entries: None = None) -> None:
    for launch in _merge_launches(targets, calls, step):
        launch(0)


def sweep(
    targets: Targets, calls: Sequence[Call], step: UpdateArgs, penalties: PenaltyArgs | None, entries: None = None
) -> None:
    kernels = [_sweep_kernel("sweep", 8, targets.formula_of(group), group.table_type) for group in targets.groups]
    added = (penalties.factors, penalties.addresses()) if penalties else (None, None)
    for group, collect, kernel in zip(targets.groups, _merge_launches(targets, calls, targets.as_summed), kernels):
        tables, count = _rows_for(group, targets.sweep_descriptor)
        collected = array("q", [0, 0, 0]) * count  # as `Collected` in rows.h
        collect(collected.buffer_info()[0])
        run(kernel, tables, count, collected.buffer_info()[0], *map(address, (step.coefficients, step.scale, *added)))


def catch_up(targets: Sequence[Target], formula: Formula) -> None:
    """Brings the state of lines that sweeps have skipped up to date."""
    tables = array("q", [field for target in targets for field in target.sweep_fields()])
    run(_sweep_kernel("catch_up", 3, formula, torch.float32), tables.buffer_info()[0], len(targets))


def _merge_launches(
    targets: Targets, calls: Sequence[Call], step: UpdateArgs, action: Action | None = None
) -> list[Callable[[int], None]]:
    """One for each group, which takes the kernel's `out`. `action` replaces the groups' own.

    All are built here, so that a failed build leaves no table half trained.
    """
    same_type = _same_id_type(calls)
    described = _describe(same_type)
    weighted = any(call.bags.weights is not None for call in calls)
    variable = any(call.bags.inverse is not None for call in calls)

    def launcher(group: TargetGroup) -> Callable[[int], None]:
        kind = (same_type[0].bags.ids.dtype, weighted, variable)
        kernel = _kernel(group.variant(action, *kind))

        def launch(out: int, calls: Sequence[Call] = same_type) -> None:  # which must outlive it
            tables = _rows_for(group, targets.table_descriptor)
            others = map(address, (targets.use_descriptor, step.coefficients, step.scale))  # a bad batch has raised
            run(kernel, described.buffer_info()[0], *tables, *others, out)

        return launch

    return list(map(launcher, targets.groups))


def _rows_for(group: TargetGroup, descriptor: Tensor) -> tuple[int, int]:
    """Their address and number."""
    first, end = group.tables.start, group.tables.stop
    return descriptor.data_ptr() + first * descriptor.stride(0) * descriptor.itemsize, end - first


def _same_id_type(calls: Sequence[Call]) -> Sequence[Call]:
    if all(call.bags.ids.dtype == calls[0].bags.ids.dtype for call in calls):
        return calls
    return [Call(bags._replace(ids=bags.ids.long()), grad) for bags, grad in calls]


def advance_counts(addresses: "array[int]", by: int) -> None:
    """Adds to the float32 number at each address."""
    plain_kernel("advance", 3, "check.cpp")(*addresses.buffer_info(), by)
