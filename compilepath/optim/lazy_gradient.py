"""The `.grad` of a table in an ordinary optimizer, when the user runs backward.

It acts as eager's dense gradient, but gets its memory only when something reads or writes it. If `optimizer.step()`
comes first and its rule allows, the batch's rows are updated directly.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from compilepath._compat import patches, storageless
from compilepath._compat.autograd import NO_TORCH_FUNCTION, UNSCALE, tree_map_only, version_of
from compilepath._compat.buffers import recycled
from compilepath.embedding.batch import Call
from compilepath.embedding.tables import TableSet
from compilepath.interrupts import deferred_interrupts
from compilepath.optim import rows, slots
from compilepath.optim.fused_adam import fuse_adam, trains_compiled_model
from compilepath.optim.planner import Access, RowPlan, Stage
from compilepath.optim.rules import RULES
from compilepath.optim.traced import steps_parameters_apart
from compilepath.optim.unscaling import are_finite, divided, unscaled

aten = torch.ops.aten

# Beyond this many accumulated batches, holding them could cost more than the dense gradient does.
_MAX_HELD_CALLS = 64


@dataclass(eq=False)
class _Contents:
    """Shared by a gradient and its detached aliases."""

    key: int  # the id of the parameter, which owns the gradient and so must not be referred to
    like: Tensor
    called: tuple[TableSet, ...]
    calls: tuple[Call, ...]
    dense: Tensor | None = None

    def compute(self) -> Tensor:
        if self.dense is None:
            with torch.inference_mode(False):  # whoever reads it first, later code may write to it
                if self.calls:
                    self.dense = rows.dense_gradients({self.key: self.like}, self.called, self.calls)[0]
                else:
                    self.dense = torch.zeros_like(self.like)
        return self.dense

    def can_be_added_to(self, total: Any) -> bool:
        is_plain = type(total) is Tensor and total.layout == torch.strided
        return is_plain and total.dtype == torch.float32 and _still_fits(total, self.like)

    def add_to(self, total: Tensor) -> Tensor:
        if self.calls:
            rows.add_gradients({self.key: total}, self.called, self.calls)
        return total

    def is_finite(self) -> bool:
        """False if that is not sure."""
        return self.like.dtype == torch.float32 and are_finite(self.calls)

    def norm(self) -> Tensor:
        if not self.calls:
            return self.like.new_zeros(())
        return rows.squared_norm(self.key, self.like, self.called, self.calls).sqrt().to(self.like.dtype)

    def sparse(self) -> Tensor:
        return rows.sparse_gradient(self.key, self.like, self.called, self.calls)


def _on_plain_alias(name: str) -> Callable[..., Any]:
    """For the methods that go round the dispatcher, or refuse a subclass."""
    return lambda self, *args, **kwargs: getattr(self.data, name)(*args, **kwargs)


class LazyGradient(Tensor):
    """Once it has memory, `contents` no longer says what it holds, and every operator runs on the tensor itself."""

    contents: _Contents
    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    @torch.compiler.disable  # compiled code that reads a gradient must not trace our kernels' launches
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is aten.detach.default and not storageless.has_memory(args[0]):
            return _wrap(args[0].contents)
        if func is aten.zero_.default:
            args[0].contents.called = args[0].contents.calls = ()
            if _is_untouched(args[0]):
                return args[0]
        if func in (aten.add.Tensor, aten.add_.Tensor) and not kwargs and all(map(_is_untouched, args)):
            first, second = (grad.contents for grad in args)
            if first.key == second.key and first.like.is_set_to(second.like) and len(first.calls) < _MAX_HELD_CALLS:
                both = (first.called + second.called, first.calls + second.calls)
                if func is aten.add.Tensor:
                    return _wrap(_Contents(first.key, first.like, *both))
                first.called, first.calls = both
                return args[0]
        if func in (aten.add.Tensor, aten.add_.Tensor) and not kwargs:  # as when the loss also reads the table directly
            total, held = reversed(args) if func is aten.add.Tensor and _is_untouched(args[0]) else args
            if _is_untouched(held) and held.contents.can_be_added_to(total):
                return held.contents.add_to(total if func is aten.add_.Tensor else _copy(total))
        if func is aten.isnan.default and _is_untouched(args[0]) and args[0].contents.is_finite():
            return torch.zeros_like(args[0].contents.like, dtype=torch.bool)  # anomaly detection asks at every step
        if func is aten.linalg_vector_norm.default and _is_untouched(args[0]) and args[1:] in ((), (2,)) and not kwargs:
            return args[0].contents.norm()  # this and the next are `clip_grad_norm_`
        if func is aten.mul_.Tensor and _is_untouched(args[0]) and (calls := _scaled(args[0].contents.calls, args[1])):
            args[0].contents.calls = calls
            return args[0]
        if func is aten.clone.default and _is_untouched(args[0]):
            return _wrap(replace(args[0].contents))
        if func is UNSCALE:
            args = (_unscale_untouched(args[0], args[2]), *args[1:])
            if not args[0]:
                return None
        tree_map_only(LazyGradient, _give_memory, (args, kwargs))
        with storageless.without_subclass_dispatch():
            return func(*args, **kwargs)

    @property
    @torch.compiler.disable
    def data(self) -> Tensor:
        return storageless.plain_alias(_give_memory(self))

    @data.setter
    @torch.compiler.disable
    def data(self, value: Tensor) -> None:
        storageless.take_memory(self, value.data if isinstance(value, LazyGradient) else value)
        self.contents = replace(self.contents)  # its aliases keep what they held

    __repr__ = _on_plain_alias("__repr__")  # type: ignore[assignment]
    __format__ = _on_plain_alias("__format__")
    __reduce_ex__ = _on_plain_alias("__reduce_ex__")
    __dlpack__ = _on_plain_alias("__dlpack__")
    new = _on_plain_alias("new")
    new_tensor = _on_plain_alias("new_tensor")
    numpy = _on_plain_alias("numpy")
    tolist = _on_plain_alias("tolist")
    data_ptr = _on_plain_alias("data_ptr")
    const_data_ptr = _on_plain_alias("const_data_ptr")
    untyped_storage = _on_plain_alias("untyped_storage")
    apply_ = _on_plain_alias("apply_")
    map_ = _on_plain_alias("map_")
    map2_ = _on_plain_alias("map2_")

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.data.clone()


_last_scaled: list[tuple[Any, ...]] = [((), None, 0, ())]


def _scaled(calls: tuple[Call, ...], factor: Any) -> tuple[Call, ...]:
    """Empty unless it is one finite number. Tables that shared their calls go on sharing them, and so one update."""
    before, known, version, scaled = _last_scaled[0]
    if type(factor) is not Tensor or factor.dim() or factor.is_inference():
        return ()
    if known is not factor or version != version_of(factor) or list(map(id, before)) != list(map(id, calls)):
        scaled = tuple(call._replace(grad=call.grad * factor) for call in calls) if factor.isfinite() else ()
        _last_scaled[0] = calls, factor, version_of(factor), scaled
    return scaled


def _copy(tensor: Tensor) -> Tensor:
    return recycled(torch.empty_like(tensor)).copy_(tensor)


def _give_memory(grad: LazyGradient) -> LazyGradient:
    if not storageless.has_memory(grad):
        storageless.take_memory(grad, grad.contents.compute())
    return grad


def _wrap(contents: _Contents) -> LazyGradient:
    grad = storageless.storageless_like(LazyGradient, contents.like)
    grad.contents = contents
    return grad


def _is_untouched(grad: object) -> bool:
    return type(grad) is LazyGradient and grad.contents.dense is None and not storageless.has_memory(grad)


def _unscale_untouched(grads: list[Any], inverse_scale: Tensor) -> list[Tensor]:
    """Returns the gradients that `GradScaler`'s own operator must still check and unscale."""
    held = [grad.contents for grad in grads if _is_untouched(grad) and grad.dtype == torch.float32]
    copies = unscaled([call for contents in held for call in contents.calls], inverse_scale)
    if copies is None or len(set(held)) < len(held):
        return grads
    for contents in held:
        contents.calls = tuple(copies[id(call)] for call in contents.calls)
    return [grad for grad in grads if not (_is_untouched(grad) and grad.dtype == torch.float32)]


def _as_sparse(grad: LazyGradient) -> Tensor:
    """The batch's rows, and any others that were written to."""
    contents = grad.contents
    if _is_untouched(grad) and contents.calls:
        return contents.sparse()
    dense = grad.data
    present = dense.any(1)
    if contents.calls and len(dense) == len(contents.like):
        present[contents.sparse().coalesce().indices()[0]] = True
    return torch.sparse_coo_tensor(present.nonzero().t(), dense[present], dense.shape, check_invariants=False)


def lazy_gradients(tables: Sequence[Tensor], called: Sequence[TableSet], calls: Sequence[Call]) -> list[Tensor]:
    patches.once(
        "Tensor.data", lambda: storageless.install(_give_memory), "a lazy gradient is computed when it is taken"
    )
    watch_optimizers()
    both = tuple(each.without_parameters for each in called), tuple(calls)
    return [_wrap(_Contents(id(table), table.detach(), *both)) for table in tables]


def watch_optimizers() -> None:
    patches.once("Optimizer.step", _hook_optimizers, "tables with a lazy gradient are updated by row")


def _hook_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)
    register_optimizer_step_pre_hook(_before_step)
    slots.OWN_STEP_HOOKS.update((_before_step, _after_step))


def _new_plan(optimizer: Optimizer, gradients: Sequence[tuple[Tensor, _Contents]]) -> RowPlan:
    changed = "a table changed its shape, type or device after the backward pass"
    accesses = [
        Access(table, needs_gradient="" if _still_fits(table, each.like) else changed) for table, each in gradients
    ]
    plan = RowPlan(Stage.OPTIMIZER, [optimizer], accesses)
    for table in plan.updater.tables:
        plan.guard.memory(table)
    if plan.eager_tables and optimizer not in _explained:
        _explained.add(optimizer)
        plan.log_dense_gradients(lambda access: True)
    return plan


def _still_fits(table: Tensor, like: Tensor) -> bool:
    return table.is_contiguous() and (table.shape, table.dtype, table.device) == (like.shape, like.dtype, like.device)


class _RowUpdate(NamedTuple):
    plan: RowPlan
    called: tuple[TableSet, ...]
    calls: tuple[Call, ...]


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
    held = [] if overflowed else [(p, g.contents) for p, g in lazy if _is_untouched(g) and g.contents.key == id(p)]
    updates = _plan_row_updates(optimizer, held)
    if scale is not None:
        updates = [each._replace(calls=divided(each.calls, scale)) for each in updates]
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


def _plan_row_updates(optimizer: Optimizer, gradients: list[tuple[Tensor, _Contents]]) -> list[_RowUpdate]:
    by_calls: dict[tuple[int, ...], list[tuple[Tensor, _Contents]]] = defaultdict(list)
    for table, contents in gradients:
        if contents.calls:
            by_calls[tuple(map(id, contents.calls))].append((table, contents))
    updates = []
    for together in by_calls.values():
        first = together[0][1]
        # Kept with the tables, because a plan refers to its optimizer and so could not be keyed by it weakly.
        home, key = first.called[0].origin(), (Stage.OPTIMIZER, id(optimizer), *(id(table) for table, _ in together))
        plan = home.plans.get(key) if home else None
        if plan is None or not plan.holds():
            plan = _new_plan(optimizer, together)
            if home:
                home.remember(key, plan)
        updates.append(_RowUpdate(plan, first.called, first.calls))
    return updates


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    for table, sparse, grad in _made_sparse.pop(optimizer, ()):
        if table.grad is sparse:  # otherwise the entry is from a step that raised
            table.grad = grad
    if updates := vars(args[0]).get(_ROW_UPDATES):
        with deferred_interrupts():
            for plan, called, calls in updates:
                plan.step(called, calls)
