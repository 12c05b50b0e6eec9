"""The `.grad` of a table in an ordinary optimizer, when the user runs backward.

It acts as eager's dense gradient, but is only computed if something reads it. If `optimizer.step()` comes first
and its rule allows, the batch's rows are updated directly.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from compilepath._compat.autograd import NO_TORCH_FUNCTION, storageless_like, tree_map_only
from compilepath._compat.watch import Watch
from compilepath.errors import log
from compilepath.kernels.tables import TableSet
from compilepath.optim import rows, slots
from compilepath.sparse.batch import Call

aten = torch.ops.aten

# Beyond this many accumulated batches, holding them could cost more than the dense gradient does.
_MOST_HELD_CALLS = 64


@dataclass(eq=False)
class _Contents:
    """Shared by a gradient and its detached aliases."""

    key: int  # the id of the parameter, which owns the gradient and so must not be referred to
    like: Tensor
    called: tuple[TableSet, ...]
    calls: tuple[Call, ...]
    dense: Tensor | None = None

    def compute(self) -> Tensor:
        if self.dense is None and self.calls:
            self.dense = rows.dense_gradients({self.key: self.like}, self.called, self.calls)[0]
        elif self.dense is None:
            self.dense = torch.zeros_like(self.like)
        return self.dense

    def sparse(self) -> Tensor:
        if not self.calls:
            return self.compute().to_sparse(1)
        grad = rows.sparse_gradient(self.key, self.like, self.called, self.calls)
        return grad if self.dense is None else self.dense.sparse_mask(grad.coalesce())


class LazyGradient(Tensor):
    contents: _Contents
    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    @torch.compiler.disable  # compiled code that reads a gradient must not trace our kernels' launches
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is aten.detach.default:
            return _wrap(args[0].contents)
        if func is aten.zero_.default:
            args[0].contents.called = args[0].contents.calls = ()
            if args[0].contents.dense is None:
                return args[0]
        if func in (aten.add.Tensor, aten.add_.Tensor) and not kwargs and all(map(_is_untouched, args)):
            first, second = (grad.contents for grad in args)
            if first.key == second.key and len(first.calls) < _MOST_HELD_CALLS:
                both = (first.called + second.called, first.calls + second.calls)
                if func is aten.add.Tensor:
                    return _wrap(_Contents(first.key, first.like, *both))
                first.called, first.calls = both
                return args[0]
        if func is aten.clone.default and _is_untouched(args[0]):
            return _wrap(replace(args[0].contents))
        dense_args, dense_kwargs = tree_map_only(LazyGradient, lambda grad: grad.contents.compute(), (args, kwargs))
        if func is aten.add_.Tensor and isinstance(args[0], LazyGradient):
            args[0].contents.called = args[0].contents.calls = ()  # they no longer name every row it touches
        return func(*dense_args, **dense_kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.contents.compute())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.contents.compute().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.contents.compute().clone()

    def numpy(self, *, force: bool = False) -> Any:
        return self.contents.compute().numpy(force=force)

    def tolist(self) -> Any:
        return self.contents.compute().tolist()

    def data_ptr(self) -> int:
        return self.contents.compute().data_ptr()


def _wrap(contents: _Contents) -> LazyGradient:
    grad = storageless_like(LazyGradient, contents.like)
    grad.contents = contents
    return grad


def _is_untouched(grad: object) -> bool:
    return type(grad) is LazyGradient and grad.contents.dense is None


def lazy_gradients(tables: Sequence[Tensor], called: Sequence[TableSet], calls: Sequence[Call]) -> list[Tensor]:
    _hook_optimizers()
    both = tuple(each.without_parameters for each in called), tuple(calls)
    return [_wrap(_Contents(id(table), table.detach(), *both)) for table in tables]


@functools.cache
def _hook_optimizers() -> None:
    slots.OWN_STEP_HOOKS.update((_before_step, _after_step))
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


class _Plan:
    """Which of some tables one optimizer can update by row."""

    def __init__(self, optimizer: Optimizer, tables: Sequence[Tensor]) -> None:
        self.watch = Watch()
        self.updater = rows.RowUpdater([])
        try:
            slots.require_no_global_hooks(self.watch)
            owners = slots.read_owners([optimizer], self.watch)
            by_row = [table for table in tables if (rule := owners[id(table)].rule()) and rule.row_action]
            for table in by_row:
                self.watch.memory(table)
            self.updater = rows.RowUpdater([slots.read_slot(t, owners[id(t)], self.watch) for t in by_row])
            reason = "it moves rows that the batch did not touch"
        except slots.NeedsEager as obstacle:
            reason = str(obstacle)
        if len(self.updater.tables) < len(tables) and optimizer not in _explained:
            _explained[optimizer] = True
            log.warning("compilepath: %s gets dense table gradients: %s", type(optimizer).__name__, reason)

    def holds(self) -> bool:
        return self.watch.holds() and self.updater.schedule.holds()


_explained: "WeakKeyDictionary[Optimizer, bool]" = WeakKeyDictionary()
_hidden: "WeakKeyDictionary[Optimizer, list[tuple[Tensor, Tensor]]]" = WeakKeyDictionary()


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling() or type(optimizer) in slots.CONTAINERS:
        return
    lazy: list[tuple[Tensor, Any]] = [
        (p, p.grad) for group in optimizer.param_groups for p in group["params"] if type(p.grad) is LazyGradient
    ]
    # A closure computes the gradients again.
    if not lazy or any(argument is not None for argument in (*args[1:], *kwargs.values())):
        return
    updated = _update_rows(
        optimizer, [(p, g.contents) for p, g in lazy if _is_untouched(g) and g.contents.key == id(p)]
    )
    hidden = _hidden[optimizer] = []
    for table, grad in lazy:
        if id(table) in updated or isinstance(optimizer, torch.optim.SparseAdam):
            hidden.append((table, grad))
            table.grad = None if id(table) in updated else grad.contents.sparse()
        else:
            table.grad = grad.contents.compute()


def _update_rows(optimizer: Optimizer, gradients: list[tuple[Tensor, _Contents]]) -> set[int]:
    """Returns the ids of the tables that it updated."""
    by_calls: dict[tuple[int, ...], list[tuple[Tensor, _Contents]]] = defaultdict(list)
    for table, contents in gradients:
        if contents.calls:
            by_calls[tuple(map(id, contents.calls))].append((table, contents))
    updated: set[int] = set()
    for together in by_calls.values():
        first, tables = together[0][1], [table for table, _ in together]
        # Kept with the tables, because a plan refers to its optimizer and so could not be keyed by it weakly.
        home, key = first.called[0].origin(), (_Plan, id(optimizer), *map(id, tables))
        plan = home.plans.get(key) if home else None
        if plan is None or not plan.holds():
            plan = _Plan(optimizer, tables)
            if home:
                home.remember(key, plan)
        plan.updater.step(first.called, first.calls)
        updated.update(map(id, plan.updater.tables))
    return updated


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():
        for table, grad in _hidden.pop(optimizer, ()):
            table.grad = grad
