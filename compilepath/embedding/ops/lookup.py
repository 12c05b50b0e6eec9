"""The operators that check a batch and pool its bags, and the backward pass of pooling."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compilepath._compat.buffers import recycled
from compilepath.embedding.batch import Bags, Call, Checked, RawBags
from compilepath.embedding.checks import check_structure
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


def _as_int64(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.long().contiguous()


def usable_bags(ids: Tensor, offsets: Tensor, extents: Tensor, weights: Tensor | None, inverse: Tensor | None) -> Bags:
    weights = None if weights is None else weights.float().contiguous()
    return Bags(usable_ids(ids), offsets.contiguous(), extents.contiguous(), weights, _as_int64(inverse))


def usable_call(grad: Tensor, *bags: Any) -> Call:
    return Call(usable_bags(*bags), grad if grad.stride(-1) == 1 else grad.contiguous())


def _check_bags(handle: Tensor, keys: Tensor, *arguments: Any) -> Checked:
    ids, lengths, weights, bags_per_key, inverse, samples, _, *optional = arguments
    counts, selection = (*optional, None, None)[:2]
    tables, order = owner_of(handle).tables.select(selection), owner_of(keys)
    check_structure(tables.layout, order, RawBags(ids, lengths, weights, bags_per_key, inverse), tables.device)
    raw = RawBags(usable_ids(ids), usable_ids(lengths), weights, _as_int64(bags_per_key), _as_int64(inverse))
    return tables.kernels.check(tables, order, raw, samples, counts)


def _fake_check_bags(handle: Tensor, keys: Tensor, *arguments: Any) -> Checked:
    ids, lengths, _weights, _bags_per_key, _inverse, _samples, features, *_optional = arguments
    offsets, extents = (ids.new_empty(size, dtype=torch.int64) for size in (lengths.numel() + 1, (features, 3)))
    return offsets, extents, ids.new_empty((), dtype=torch.bool)


# Returns `Bags.offsets`, `Bags.extents`, and the flag. `selection` is as `features` in `pool`.
check_bags = define_check(
    "check_bags(Tensor tables, Tensor keys, Tensor ids, Tensor lengths, Tensor? weights, Tensor? bags_per_key, "
    "Tensor? inverse, SymInt samples, int features, Tensor? counts=None, int[]? selection=None)"
    " -> (Tensor, Tensor, Tensor)",
    _check_bags,
    _fake_check_bags,
)

BAGS_SCHEMA = "Tensor ids, Tensor offsets, Tensor extents, Tensor? weights, Tensor? inverse"


def _new_pooled(handle: Tensor, ids: Tensor, *arguments: Any) -> Tensor:
    _offsets, _extents, _weights, _inverse, _features, size, _site, *dtype = arguments
    return ids.new_empty(size, dtype=dtype[0] if dtype and dtype[0] else torch.float32)


def _pool(handle: Tensor, *arguments: Any) -> Tensor:
    *bags, features = arguments[: len(Bags._fields) + 1]
    tables, out = owner_of(handle).tables.select(features), recycled(_new_pooled(handle, *arguments))
    tables.kernels.pool(tables, usable_bags(*bags), out)
    return out


# `features` selects some of the layout's, as `TableSet.select` says. `size` is [samples, dim], or flat.
# `site` differs for each call in a graph. Without it, two equal calls could be merged and lose half their gradient.
# The result is float32, unless `dtype` is set after the backward pass has been traced.
pool = define(
    f"pool(Tensor tables, {BAGS_SCHEMA}, int[] features, SymInt[] size, int site, ScalarType? dtype=None) -> Tensor",
    _pool,
    _new_pooled,
)


def _weight_gradient(handle: Tensor, grad: Tensor, *arguments: Any) -> Tensor:
    *bags, features = arguments
    lookup = owner_of(handle)
    lookup.refresh()  # the user's code has run since the forward pass
    tables = lookup.tables.select(features)
    return tables.kernels.weight_gradient(tables, tables.clipped(usable_call(grad, *bags)))


weight_gradient = define(
    f"weight_gradient(Tensor tables, Tensor grad, {BAGS_SCHEMA}, int[] features) -> Tensor",
    _weight_gradient,
    lambda handle, grad, ids, *_: grad.new_empty(ids.shape),
)


def _hand_over(handle: Tensor, grad: Tensor, *arguments: Any) -> Tensor:
    *bags, features, _site = arguments
    owner_of(handle).receive(features, usable_call(grad, *bags))
    return torch.zeros_like(handle)


# The result is the handle's gradient. It means nothing, but keeps the compiler from dropping the call.
hand_over = define(
    f"hand_over(Tensor tables, Tensor grad, {BAGS_SCHEMA}, int[] features, int site) -> Tensor",
    _hand_over,
    lambda handle, *_: torch.empty_like(handle),
)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *handle_and_bags, ctx.features, _size, ctx.site, _dtype = inputs
    ctx.save_for_backward(*handle_and_bags)


def _pool_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    handle, *bags = ctx.saved_tensors
    if not statically_known_true(grad.stride(-1) == 1):
        grad = grad.contiguous()  # once, in the graph, and not in each operator that takes it
    for_tables = hand_over(handle, grad, *bags, ctx.features, ctx.site) if ctx.needs_input_grad[0] else None
    for_weights = weight_gradient(handle, grad, *bags, ctx.features) if ctx.needs_input_grad[4] else None
    return for_tables, None, None, None, for_weights, None, None, None, None


torch.library.register_autograd(pool, _pool_backward, setup_context=_save_for_backward)
