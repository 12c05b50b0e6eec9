"""The operators that check a batch and pool its bags, and the backward pass of pooling."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any
from weakref import finalize

import torch
from torch import Tensor

from compilepath.kernels.tables import TableSet
from compilepath.ops.library import define, new_handle, owner_of
from compilepath.sparse.batch import Bags, Call, RawBags
from compilepath.sparse.checks import check_structure
from compilepath.sparse.keys import KeyOrder


class Lookup(ABC):
    """The tables of one module, as operators see them.

    The handle requires a gradient in the tables' place, which is what makes autograd run the lookup's backward.
    """

    tables: TableSet

    def __init__(self) -> None:
        self.handle = new_handle(self).requires_grad_()
        self._release_tables: Callable[[], object] = lambda: None

    def adopt(self, tables: TableSet) -> None:
        self._release_tables()
        self.tables, self._release_tables = tables, finalize(self, tables.release)

    @abstractmethod
    def refresh(self) -> None:
        """Brings `tables` up to date. Guards do this before each graph runs."""

    @abstractmethod
    def receive(self, call: Call) -> None:
        """Takes the gradient of one lookup, in a backward pass that the user runs."""


def usable_ids(ids: Tensor) -> Tensor:
    return (ids if ids.dtype in (torch.int32, torch.int64) else ids.long()).contiguous()


def usable_bags(ids: Tensor, starts: Tensor, slots: Tensor, weights: Tensor | None, inverse: Tensor | None) -> Bags:
    return Bags(
        usable_ids(ids),
        starts,
        slots,
        weights if weights is None else weights.float().contiguous(),
        inverse if inverse is None else inverse.long().contiguous(),
    )


def usable_call(grad: Tensor, *bags: Any) -> Call:
    return Call(usable_bags(*bags), grad if grad.stride(1) == 1 else grad.contiguous())


def _check_bags(handle: Tensor, keys: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *parts, samples, _ = arguments
    tables, order, raw = owner_of(handle).tables, KeyOrder.behind(keys), RawBags._make(parts)
    check_structure(tables.layout, order, raw, tables.device)
    bags_per_key, inverse = (part if part is None else part.long().contiguous() for part in raw[3:])
    raw = RawBags(usable_ids(raw.ids), usable_ids(raw.lengths), raw.weights, bags_per_key, inverse)
    return tables.kernels.check(tables, order, raw, samples)


def _fake_check_bags(handle: Tensor, keys: Tensor, ids: Tensor, lengths: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return (
        ids.new_empty(lengths.numel() + 1, dtype=torch.int64),
        ids.new_empty((rest[-1], 3), dtype=torch.int64),
        ids.new_empty((), dtype=torch.bool),
    )


# Returns `Bags.starts`, `Bags.slots`, and a flag that every write of the graph waits for.
check_bags = define(
    "check_bags(Tensor tables, Tensor keys, Tensor ids, Tensor lengths, Tensor? weights, Tensor? bags_per_key, "
    "Tensor? inverse, SymInt samples, int features) -> (Tensor, Tensor, Tensor)",
    _check_bags,
    _fake_check_bags,
)

BAGS_SCHEMA = "Tensor ids, Tensor starts, Tensor slots, Tensor? weights, Tensor? inverse"


def _new_pooled(handle: Tensor, ids: Tensor, *rest: Any) -> Tensor:
    *_, samples, width, _ = rest
    return ids.new_empty((samples, width), dtype=torch.float32)


def _pool(handle: Tensor, *arguments: Any) -> Tensor:
    tables, out = owner_of(handle).tables, _new_pooled(handle, *arguments)
    tables.kernels.pool(tables, usable_bags(*arguments[:5]), out)
    return out


# `site` differs for each call in a graph. Without it, two equal calls could be merged and lose half their gradient.
pool = define(f"pool(Tensor tables, {BAGS_SCHEMA}, SymInt samples, int width, int site) -> Tensor", _pool, _new_pooled)


def _weight_gradient(handle: Tensor, grad: Tensor, *bags: Any) -> Tensor:
    lookup = owner_of(handle)
    lookup.refresh()  # the user's code has run since the forward pass
    return lookup.tables.kernels.weight_gradient(lookup.tables, usable_call(grad, *bags))


weight_gradient = define(
    f"weight_gradient(Tensor tables, Tensor grad, {BAGS_SCHEMA}) -> Tensor",
    _weight_gradient,
    lambda handle, grad, ids, *rest: grad.new_empty(ids.shape),
)


def _hand_over(handle: Tensor, grad: Tensor, *rest: Any) -> Tensor:
    owner_of(handle).receive(usable_call(grad, *rest[:5]))
    return torch.zeros_like(handle)


# The result is the handle's gradient. It means nothing, but keeps the compiler from dropping the call.
hand_over = define(
    f"hand_over(Tensor tables, Tensor grad, {BAGS_SCHEMA}, int site) -> Tensor",
    _hand_over,
    lambda handle, *rest: torch.empty_like(handle),
)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.site = inputs[-1]


def _pool_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    handle, *bags = ctx.saved_tensors
    for_tables = hand_over(handle, grad, *bags, ctx.site) if ctx.needs_input_grad[0] else None
    for_weights = weight_gradient(handle, grad, *bags) if ctx.needs_input_grad[4] else None
    return for_tables, None, None, None, for_weights, None, None, None, None


torch.library.register_autograd(pool, _pool_backward, setup_context=_save_for_backward)
