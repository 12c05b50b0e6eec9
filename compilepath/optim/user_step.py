"""Updates tables by row inside the user's own `optimizer.step()`, from their lazy gradients."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from compilepath._compat import patches
from compilepath.embedding.batch import Call
from compilepath.embedding.tables import TableSet
from compilepath.interrupts import deferred_interrupts
from compilepath.optim import slots
from compilepath.optim.fused_adam import fuse_adam, trains_compiled_model
from compilepath.optim.lazy_gradient import Contents, LazyGradient, is_untouched, still_fits
from compilepath.optim.penalties import Penalties
from compilepath.optim.planner import Access, RowPlan, Stage
from compilepath.optim.rules import RULES
from compilepath.optim.traced import steps_parameters_apart


def watch_optimizers() -> None:
    patches.once("Optimizer.step", _hook_optimizers, "tables with a lazy gradient are updated by row")


def _hook_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)
    register_optimizer_step_pre_hook(_before_step)
    slots.OWN_STEP_HOOKS.update((_before_step, _after_step))


def _new_plan(optimizer: Optimizer, gradients: Sequence[tuple[Tensor, Contents]]) -> RowPlan:
    changed = "a table changed its shape, type or device after the backward pass"
    accesses = [
        Access(table, needs_gradient="" if still_fits(table, each.like) else changed, penalised=bool(each.penalty))
        for table, each in gradients
    ]
    plan = RowPlan(Stage.OPTIMIZER, [optimizer], accesses)
    for table in plan.updater.tables:
        plan.guard.memory(table)
    if plan.eager_tables and optimizer not in _explained:
        _explained.add(optimizer)
        plan.log_dense_gradients(lambda access: True)
    return plan


class _RowUpdate(NamedTuple):
    plan: RowPlan
    called: tuple[TableSet, ...]
    calls: tuple[Call, ...]
    penalties: Penalties


_explained: "WeakSet[Optimizer]" = WeakSet()
# For the length of SparseAdam's step: each table, the sparse gradient that it was given, and its own.
_made_sparse: "WeakKeyDictionary[Optimizer, list[tuple[Tensor, Tensor, Tensor]]]" = WeakKeyDictionary()
_ROW_UPDATES = "_compilepath_row_updates"


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_dynamo_compiling() or type(optimizer) in slots.CONTAINERS:
        return None
    closure = args[1] if len(args) == 2 else kwargs.get("closure")
    # Lightning's closure holds both passes. These optimizers call it first and once, but after any other hook.
    is_known = type(optimizer) in RULES or steps_parameters_apart(optimizer)
    if closure is not None and is_known and not slots.has_step_hooks(optimizer):
        with torch.enable_grad():
            loss = closure()
        return (_plan_step(optimizer) or args[0],), {"closure": lambda: loss}
    # Any other closure computes the gradients again.
    if any(argument is not None for argument in (*args[1:], *kwargs.values())):
        return None
    twin = _plan_step(optimizer)
    return twin and ((twin, *args[1:]), kwargs)


def _plan_step(optimizer: Optimizer) -> Optimizer | None:
    """Gives what torch's own `step` should run on, if not the optimizer itself."""
    lazy: list[tuple[Tensor, Any]] = [
        (p, p.grad) for group in optimizer.param_groups for p in group["params"] if type(p.grad) is LazyGradient
    ]
    if not lazy and not trains_compiled_model(optimizer):
        return None
    # `GradScaler` leaves it to a fused optimizer to unscale, and to skip a step that overflowed.
    scale, overflowed = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", False)
    held = [] if overflowed else [(p, g.contents) for p, g in lazy if is_untouched(g) and g.contents.key == id(p)]
    if scale is not None:
        held, inverse = [(table, replace(contents)) for table, contents in held], scale.reciprocal()
        for _, contents in held:
            contents.scale(inverse)
    updates = _plan_row_updates(optimizer, held)
    by_row = {id(table) for update in updates for table in update.plan.updater.tables}
    others = [(table, grad) for table, grad in lazy if id(table) not in by_row]
    if isinstance(optimizer, torch.optim.SparseAdam):
        _made_sparse[optimizer] = [(table, _as_sparse(grad), grad) for table, grad in others]
        for table, sparse, _ in _made_sparse[optimizer]:
            table.grad = sparse
    else:
        for table, grad in others:
            table.grad = grad.data
    # torch's own `step` runs on a twin that lacks these tables, and they follow once it has succeeded. So a step that
    # raises has nothing to undo.
    groups = [
        {**group, "params": [p for p in group["params"] if id(p) not in by_row]} for group in optimizer.param_groups
    ]
    if not fuse_adam(optimizer, groups) and not by_row:
        return None
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=groups, **{_ROW_UPDATES: updates})
    return twin


def _plan_row_updates(optimizer: Optimizer, gradients: list[tuple[Tensor, Contents]]) -> list[_RowUpdate]:
    by_calls: dict[tuple[int, ...], list[tuple[Tensor, Contents]]] = defaultdict(list)
    for table, contents in gradients:
        if contents.calls:
            by_calls[tuple(map(id, contents.calls))].append((table, contents))
    updates = []
    for together in by_calls.values():
        first = together[0][1]
        # Kept with the tables, because a plan refers to its optimizer and so could not be keyed by it weakly.
        home, key = (
            first.called[0].origin(),
            (Stage.OPTIMIZER, id(optimizer), *((id(table), bool(each.penalty)) for table, each in together)),
        )
        plan = home.plans.get(key) if home else None
        if plan is None or not plan.holds():
            plan = _new_plan(optimizer, together)
            if home:
                home.remember(key, plan)
        updates.append(
            _RowUpdate(
                plan, first.called, first.calls, {id(table): each.penalty for table, each in together if each.penalty}
            )
        )
    return updates


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    for table, sparse, grad in _made_sparse.pop(optimizer, ()):
        if table.grad is sparse:  # otherwise the entry is from a step that raised
            table.grad = grad
    if updates := vars(args[0]).get(_ROW_UPDATES):
        with deferred_interrupts():
            for plan, called, calls, penalties in updates:
                plan.step(called, calls, penalties)


def _as_sparse(grad: LazyGradient) -> Tensor:
    """The batch's rows, and any others that were written to."""
    contents = grad.contents
    if is_untouched(grad) and contents.calls and not contents.penalty:
        return contents.sparse()
    dense = grad.data
    present = dense.any(1)
    if contents.calls and len(dense) == len(contents.like):
        present[contents.sparse().coalesce().indices()[0]] = True
    return torch.sparse_coo_tensor(present.nonzero().t(), dense[present], dense.shape, check_invariants=False)
