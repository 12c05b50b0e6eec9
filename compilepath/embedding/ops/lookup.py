"""The operators that check a batch and pool its bags, and the backward pass of pooling."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compilepath.embedding.batch import Bags, Call, RawBags
from compilepath.embedding.checks import check_structure
from compilepath.embedding.keys import KeyOrder
from compilepath.embedding.tables import TableSet
from compilepath.kernels.library import define, define_check, new_handle, owner_of


class Lookup(ABC):
    """The tables of one module, as operators see them.

    The handle requires a gradient in the tables' place, which is what makes autograd run the lookup's backward.
    """

    tables: TableSet

    def __init__(self) -> None:
        self.handle = new_handle(self).requires_grad_()

    @abstractmethod
    def refresh(self) -> None:
        """Brings `tables` up to date. Guards do this before each graph runs."""

    @abstractmethod
    def receive(self, features: Sequence[int], call: Call) -> None:
        """Takes the gradient of one lookup, in a backward pass that the user runs."""


def usable_ids(ids: Tensor) -> Tensor:
    return (ids if ids.dtype in (torch.int32, torch.int64) else ids.long()).contiguous()


def usable_bags(ids: Tensor, offsets: Tensor, extents: Tensor, weights: Tensor | None, inverse: Tensor | None) -> Bags:
    return Bags(
        usable_ids(ids),
        offsets.contiguous(),
        extents.contiguous(),
        weights if weights is None else weights.float().contiguous(),
        inverse if inverse is None else inverse.long().contiguous(),
    )


def usable_call(grad: Tensor, *bags: Any) -> Call:
    return Call(usable_bags(*bags), grad if grad.stride(-1) == 1 else grad.contiguous())


def _check_bags(handle: Tensor, keys: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    samples, _, counts = (*arguments[5:], None)[:3]
    tables, order, raw = owner_of(handle).tables, KeyOrder.behind(keys), RawBags._make(arguments[:5])
    check_structure(tables.layout, order, raw, tables.device)
    bags_per_key, inverse = (part if part is None else part.long().contiguous() for part in raw[3:])
    raw = RawBags(usable_ids(raw.ids), usable_ids(raw.lengths), raw.weights, bags_per_key, inverse)
    return tables.kernels.check(tables, order, raw, samples, counts)


def _fake_check_bags(handle: Tensor, keys: Tensor, ids: Tensor, lengths: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return (
        ids.new_empty(lengths.numel() + 1, dtype=torch.int64),
        ids.new_empty((rest[4], 3), dtype=torch.int64),
        ids.new_empty((), dtype=torch.bool),
    )


# Returns `Bags.offsets`, `Bags.extents`, and the flag.
check_bags = define_check(
    "check_bags(Tensor tables, Tensor keys, Tensor ids, Tensor lengths, Tensor? weights, Tensor? bags_per_key, "
    "Tensor? inverse, SymInt samples, int features, Tensor? counts=None) -> (Tensor, Tensor, Tensor)",
    _check_bags,
    _fake_check_bags,
)

BAGS_SCHEMA = "Tensor ids, Tensor offsets, Tensor extents, Tensor? weights, Tensor? inverse"


def _new_pooled(handle: Tensor, ids: Tensor, *rest: Any) -> Tensor:
    return ids.new_empty(rest[-2], dtype=torch.float32)


def _pool(handle: Tensor, *arguments: Any) -> Tensor:
    *bags, features, _, _ = arguments
    tables, out = owner_of(handle).tables.select(features), _new_pooled(handle, *arguments)
    tables.kernels.pool(tables, usable_bags(*bags), out)
    return out


# `features` picks some of the layout's, as `TableSet.select` says. `size` is [samples, dim], or flat.
# `site` differs for each call in a graph. Without it, two equal calls could be merged and lose half their gradient.
pool = define(
    f"pool(Tensor tables, {BAGS_SCHEMA}, int[] features, SymInt[] size, int site) -> Tensor", _pool, _new_pooled
)


def _weight_gradient(handle: Tensor, grad: Tensor, *rest: Any) -> Tensor:
    lookup = owner_of(handle)
    lookup.refresh()  # the user's code has run since the forward pass
    tables = lookup.tables.select(rest[5])
    return tables.kernels.weight_gradient(tables, usable_call(grad, *rest[:5]))


weight_gradient = define(
    f"weight_gradient(Tensor tables, Tensor grad, {BAGS_SCHEMA}, int[] features) -> Tensor",
    _weight_gradient,
    lambda handle, grad, ids, *rest: grad.new_empty(ids.shape),
)


def _hand_over(handle: Tensor, grad: Tensor, *rest: Any) -> Tensor:
    owner_of(handle).receive(rest[5], usable_call(grad, *rest[:5]))
    return torch.zeros_like(handle)


# The result is the handle's gradient. It means nothing, but keeps the compiler from dropping the call.
hand_over = define(
    f"hand_over(Tensor tables, Tensor grad, {BAGS_SCHEMA}, int[] features, int site) -> Tensor",
    _hand_over,
    lambda handle, *rest: torch.empty_like(handle),
)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.features, _, ctx.site = inputs[6:]


def _pool_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    handle, *bags = ctx.saved_tensors
    if not statically_known_true(grad.stride(-1) == 1):
        grad = grad.contiguous()  # once, in the graph, and not in each operator that takes it
    for_tables = hand_over(handle, grad, *bags, ctx.features, ctx.site) if ctx.needs_input_grad[0] else None
    for_weights = weight_gradient(handle, grad, *bags, ctx.features) if ctx.needs_input_grad[4] else None
    return for_tables, None, None, None, for_weights, None, None, None, None


torch.library.register_autograd(pool, _pool_backward, setup_context=_save_for_backward)
