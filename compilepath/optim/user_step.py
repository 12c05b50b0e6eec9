"""Updates tables by row inside the user's own `optimizer.step()`, from their lazy gradients."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from compilepath._compat import patches
from compilepath._compat.modules import is_outermost_step
from compilepath.interrupts import deferred_interrupts
from compilepath.optim import slots
from compilepath.optim.fused_adam import fuse_adam, trains_compiled_model
from compilepath.optim.lazy_gradient import LazyGradient, is_untouched
from compilepath.optim.step_plan import Held, by_lookups, is_torchs, plan_for
from compilepath.optim.traced import Closure, calls_closure_first

# For the length of SparseAdam's step: each table, the sparse gradient that it was given, and its own.
_made_sparse: "WeakKeyDictionary[Optimizer, list[tuple[Tensor, Tensor, Tensor]]]" = WeakKeyDictionary()
_waiting: "WeakKeyDictionary[Optimizer, Callable[[], None]]" = WeakKeyDictionary()  # by twin, its tables' update


def watch_optimizers() -> None:
    patches.once("Optimizer.step", _hook_optimizers, "tables with a lazy gradient are updated by row")


def _hook_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)
    register_optimizer_step_pre_hook(_before_step)
    slots.OWN_STEP_HOOKS.update((_before_step, _after_step))


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_dynamo_compiling() or type(optimizer) in slots.CONTAINERS or optimizer in _waiting:
        return None
    may_trace = is_torchs(optimizer) or is_outermost_step(optimizer)
    closure = args[1] if len(args) == 2 else kwargs.get("closure")
    given = [each for each in (*args[1:], *kwargs.values()) if each is not None]
    if not given:
        twin = _plan_step(optimizer, (), may_trace)
        return twin and ((twin, *args[1:]), kwargs)
    if len(given) > 1 or not callable(closure) or not (may_trace and _may_run_closure(optimizer)):
        return None  # it may compute the gradients again
    with torch.enable_grad():  # Lightning's closure holds both passes
        losses = [closure()]
    twin = _plan_step(optimizer, (losses[0],), may_trace)
    return (twin or args[0],), {"closure": lambda: losses.pop() if losses else closure()}


def _may_run_closure(optimizer: Optimizer) -> bool:
    """Ahead of the step, which would run it first, but after any other hook."""
    if slots.has_step_hooks(optimizer):
        return False
    return is_torchs(optimizer) or (trains_compiled_model(optimizer) and calls_closure_first(optimizer))


def _plan_step(optimizer: Optimizer, closure: Closure, may_trace: bool) -> Optimizer | None:
    """Gives what the optimizer's own `step` should run on, if not itself.

    That twin lacks the tables that go by row, and they follow once it has succeeded. So a step that raises has nothing
    to undo.
    """
    lazy: list[tuple[Tensor, Any]] = [
        (p, p.grad) for group in optimizer.param_groups for p in group["params"] if type(p.grad) is LazyGradient
    ]
    if not lazy and not trains_compiled_model(optimizer):
        return None
    groups = by_lookups(_held(optimizer, lazy)) if may_trace else []
    plan = plan_for(optimizer, groups, closure) if groups else None
    by_row = plan.by_row if plan else set()
    _give_real_gradients(optimizer, [(table, grad) for table, grad in lazy if id(table) not in by_row])
    if plan and plan.trace and not is_torchs(optimizer):
        twin = plan.trace.twin_with_stand_ins(by_row)
    else:
        twin = _twin_without(optimizer, by_row)
    if plan and by_row:
        _waiting[twin] = functools.partial(plan.step, groups)
    return twin


def _held(optimizer: Optimizer, lazy: list[tuple[Tensor, Any]]) -> Held:
    # `GradScaler` leaves it to a fused optimizer to unscale, and to skip a step that overflowed.
    if getattr(optimizer, "found_inf", False):
        return []
    held = [(p, g.contents) for p, g in lazy if is_untouched(g) and g.contents.key == id(p) and g.contents.calls]
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        held, inverse = [(table, replace(contents)) for table, contents in held], scale.reciprocal()
        for _, contents in held:
            contents.scale(inverse)
    return held


def _give_real_gradients(optimizer: Optimizer, lazy: list[tuple[Tensor, Any]]) -> None:
    if isinstance(optimizer, torch.optim.SparseAdam):
        _made_sparse[optimizer] = [(table, _as_sparse(grad), grad) for table, grad in lazy]
        for table, sparse, _ in _made_sparse[optimizer]:
            table.grad = sparse
    else:
        for table, grad in lazy:
            table.grad = grad.data


def _twin_without(optimizer: Optimizer, tables: set[int]) -> Any:
    """None if the optimizer itself will do."""
    groups = [
        {**group, "params": [p for p in group["params"] if id(p) not in tables]} for group in optimizer.param_groups
    ]
    if not fuse_adam(optimizer, groups) and not tables:
        return None
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=groups)
    return twin


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    for table, sparse, grad in _made_sparse.pop(optimizer, ()):
        if table.grad is sparse:  # otherwise the entry is from a step that raised
            table.grad = grad
    # A twin's `super().step()` comes here too, as itself.
    if args[0] is not optimizer and (update_tables := _waiting.pop(args[0], None)):
        with deferred_interrupts():
            update_tables()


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
