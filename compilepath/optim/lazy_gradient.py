"""The `.grad` of a table in an ordinary optimizer, when the user runs backward.

It acts as eager's dense gradient, but gets its memory only when something reads or writes it. If `optimizer.step()`
comes first and its rule allows, the batch's rows are updated directly.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from compilepath._compat import patches, storageless
from compilepath._compat.autograd import NO_TORCH_FUNCTION, UNSCALE, ZERO_EACH, current_backward_id, tree_map_only
from compilepath._compat.buffers import recycled
from compilepath.embedding.batch import Call
from compilepath.embedding.tables import TableSet
from compilepath.optim import rows
from compilepath.optim.penalties import Penalty, sum_of_squares
from compilepath.optim.scaling import are_finite, scaled

aten = torch.ops.aten

# Beyond this many accumulated batches, holding them could cost more than the dense gradient does.
_MAX_HELD_CALLS = 64


@dataclass(eq=False)
class Contents:
    """Shared by a gradient and its detached aliases."""

    key: int  # the id of the parameter, which owns the gradient and so must not be referred to
    like: Tensor
    called: tuple[TableSet, ...] = ()
    calls: tuple[Call, ...] = ()
    penalty: Penalty | None = None
    dense: Tensor | None = None

    def compute(self) -> Tensor:
        if self.dense is None:
            with torch.inference_mode(False):  # whoever reads it first, later code may write to it
                if self.penalty:
                    self.dense, self.penalty = self._add_rows(self.penalty.gradient()), None
                elif self.calls:
                    self.dense = rows.dense_gradients({self.key: self.like}, self.called, self.calls)[0]
                else:
                    self.dense = torch.zeros_like(self.like)
        return self.dense

    def can_take(self, other: "Contents") -> bool:
        return self.key == other.key and self.like.is_set_to(other.like) and len(self.calls) < _MAX_HELD_CALLS

    def take(self, other: "Contents") -> None:
        self.called, self.calls = self.called + other.called, self.calls + other.calls
        if other.penalty:
            self.penalty = self.penalty.plus(other.penalty) if self.penalty else other.penalty

    def can_be_added_to(self, total: Any) -> bool:
        is_plain = type(total) is Tensor and total.layout == torch.strided
        return is_plain and total.dtype == torch.float32 and still_fits(total, self.like)

    def add_to(self, total: Tensor) -> Tensor:
        return self._add_rows(total.addcmul_(self.penalty.weights, self.penalty.factor) if self.penalty else total)

    def _add_rows(self, total: Tensor) -> Tensor:
        if self.calls:
            rows.add_gradients({self.key: total}, self.called, self.calls)
        return total

    def scale(self, factor: Tensor) -> None:
        self.calls = scaled(self.calls, factor)
        if self.penalty:
            self.penalty = self.penalty._replace(factor=self.penalty.factor * factor.to(self.penalty.factor))

    def norm(self) -> Tensor:
        total = self.like.new_zeros(())
        if self.calls:
            total = rows.squared_norm(self.key, self.like, self.called, self.calls)
        if self.penalty:
            total = total + self.penalty.squared_norm()
        if self.penalty and self.calls:
            looked_up = self.sparse().coalesce()
            product = (looked_up.values() * self.penalty.weights[looked_up.indices()[0]]).sum()
            total = (total + 2 * self.penalty.factor * product).clamp(min=0)
        return total.sqrt().to(self.like.dtype)

    def sparse(self) -> Tensor:
        """Of the lookups alone."""
        return rows.sparse_gradient(self.key, self.like, self.called, self.calls)


def _surely_finite(held: Sequence[Contents]) -> bool:
    calls = {id(call): call for each in held for call in each.calls}
    of_penalties = (each.penalty.squared_norm().isfinite() for each in held if each.penalty)
    return all(each.like.dtype == torch.float32 for each in held) and are_finite(calls.values()) and all(of_penalties)


def _on_plain_alias(name: str) -> Callable[..., Any]:
    """For the methods that go round the dispatcher, or refuse a subclass."""
    return lambda self, *args, **kwargs: getattr(self.data, name)(*args, **kwargs)


class LazyGradient(Tensor):
    """Once it has memory, `contents` no longer says what it holds, and every operator runs on the tensor itself."""

    contents: Contents
    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    @torch.compiler.disable  # compiled code that reads a gradient must not trace our kernels' launches
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is aten.detach.default and not storageless.has_memory(args[0]):
            return _wrap(args[0].contents)
        if func is ZERO_EACH:  # `zero_grad(set_to_none=False)` of a fused optimizer
            for each in args[0]:
                each.zero_()
            return None
        if func is aten.zero_.default:
            args[0].contents.called = args[0].contents.calls = ()
            args[0].contents.penalty = None
            if is_untouched(args[0]):
                return args[0]
        if func in (aten.add.Tensor, aten.add_.Tensor) and not kwargs and all(map(is_untouched, args)):
            first, second = args
            if first.contents.can_take(second.contents):
                total = _wrap(replace(first.contents)) if func is aten.add.Tensor else first
                total.contents.take(second.contents)
                return total
        if func in (aten.add.Tensor, aten.add_.Tensor) and not kwargs:  # as when the loss also reads the table directly
            total, held = reversed(args) if func is aten.add.Tensor and is_untouched(args[0]) else args
            if is_untouched(held) and held.contents.can_be_added_to(total):
                return held.contents.add_to(total if func is aten.add_.Tensor else _copy(total))
        if func is aten.isnan.default and is_untouched(args[0]) and _surely_finite([args[0].contents]):
            return torch.zeros_like(args[0].contents.like, dtype=torch.bool)  # anomaly detection asks at every step
        if func is aten.linalg_vector_norm.default and is_untouched(args[0]) and args[1:] in ((), (2,)) and not kwargs:
            return args[0].contents.norm()  # this and the next are `clip_grad_norm_`
        if func is aten.mul_.Tensor and is_untouched(args[0]) and _is_finite_number(args[1]):
            args[0].contents.scale(args[1])
            return args[0]
        if func is aten.clone.default and is_untouched(args[0]):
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


def _is_finite_number(factor: Any) -> bool:
    return type(factor) is Tensor and not factor.dim() and not factor.is_inference() and bool(factor.isfinite())


def _copy(tensor: Tensor) -> Tensor:
    return recycled(torch.empty_like(tensor)).copy_(tensor)


def _give_memory(grad: LazyGradient) -> LazyGradient:
    if not storageless.has_memory(grad):
        storageless.take_memory(grad, grad.contents.compute())
    return grad


def _wrap(contents: Contents) -> LazyGradient:
    patches.once(
        "Tensor.data", lambda: storageless.install(_give_memory), "a lazy gradient is computed when it is taken"
    )
    grad = storageless.storageless_like(LazyGradient, contents.like)
    grad.contents = contents
    return grad


def is_untouched(grad: object) -> bool:
    return type(grad) is LazyGradient and grad.contents.dense is None and not storageless.has_memory(grad)


def _unscale_untouched(grads: list[Any], inverse_scale: Tensor) -> list[Tensor]:
    """Returns the gradients that `GradScaler`'s own operator must still check and unscale."""
    held = [grad.contents for grad in grads if is_untouched(grad) and grad.dtype == torch.float32]
    if not _surely_finite(held) or len(set(held)) < len(held):
        return grads
    for contents in held:
        contents.scale(inverse_scale)
    return [grad for grad in grads if not (is_untouched(grad) and grad.dtype == torch.float32)]


def lazy_gradients(tables: Sequence[Tensor], called: Sequence[TableSet], calls: Sequence[Call]) -> list[Tensor]:
    both = tuple(each.without_parameters for each in called), tuple(calls)
    return [_wrap(Contents(id(table), table.detach(), *both)) for table in tables]


class SumsOfSquares(torch.autograd.Function):
    """One for each table, for penalties in a loss. Their gradients are lazy.

    Each keeps a copy of its table: `.grad` must give the same after the table has been stepped, or written to.
    """

    @staticmethod
    def forward(ctx: Any, *tables: Tensor) -> Tensor:
        copies = [recycled(torch.empty_like(table)) for table in tables]
        sums = torch.stack(list(map(sum_of_squares, tables, copies)))
        ctx.tables = [(id(table), table.detach()) for table in tables]
        ctx.withheld = {}  # ids of tables, by backward pass
        ctx.save_for_backward(sums.clone(), *copies)
        return sums

    @classmethod
    def withhold(cls, node: Any, goes_without: Callable[[Tensor], bool]) -> None:
        """If the node is of this function, these tables get no gradient from it in the running pass."""
        if type(node).__name__ == f"{cls.__name__}Backward":
            tables = (each.variable for each, _ in node.next_functions)
            node.withheld = {current_backward_id(): set(map(id, filter(goes_without, tables)))}

    @staticmethod
    @torch.compiler.disable  # compiled autograd would trace it
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        sums, *copies = ctx.saved_tensors
        copies = [each.to(sums).contiguous() for each in copies]  # a hook on saved tensors may have changed them
        penalties, withheld = map(Penalty, 2 * grad, copies, sums), ctx.withheld.get(current_backward_id(), ())
        return tuple(
            None if key in withheld else _wrap(Contents(key, like, penalty=own))
            for (key, like), own in zip(ctx.tables, penalties)
        )


def still_fits(table: Tensor, like: Tensor) -> bool:
    return table.is_contiguous() and (table.shape, table.dtype, table.device) == (like.shape, like.dtype, like.device)
