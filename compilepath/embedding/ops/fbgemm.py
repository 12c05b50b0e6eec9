"""FBGEMM's own kernels as graph operators.

FBGEMM's lookup is one C++ autograd function whose backward updates the tables. `fbgemm_lookup` runs its forward
and returns a ticket for its backward node; `fbgemm_backward` redeems the ticket, which works only once.
"""

import itertools
from typing import Any, NamedTuple
from weakref import finalize

import torch
from torch import Tensor

from compilepath._compat.autograd import current_backward_id, recording_gradients
from compilepath.kernels.library import define, define_composite, owner_of

# Lookups of modules that update once per call number their sites from here. Their backward passes keep their order.
ORDERED_SITES = 1 << 30

_pending: dict[int, tuple[Tensor, Tensor | None]] = {}
_tickets = itertools.count(1)


# The module's bounds check, on copies: FBGEMM's rewrites the caller's tensors.
clamp_bags = define(
    "check_and_clamp_bags(Tensor tables, Tensor ids, Tensor offsets, Tensor? bags_per_key) -> (Tensor, Tensor)",
    lambda handle, *batch: owner_of(handle).clamp_batch(*batch),
    lambda handle, ids, offsets, _: tuple(each.new_empty(each.shape, dtype=torch.int64) for each in (ids, offsets)),
)


class _LookupArguments(NamedTuple):
    """Those of `fbgemm_lookup`, after its weights."""

    feature_requires_grad: Tensor | None
    bags_per_key: Tensor | None
    size: list[int]
    dtype: torch.dtype
    trains: bool
    weights_need_grad: bool
    site: int


def _lookup(handle: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    given = _LookupArguments(*rest)
    with recording_gradients(given.trains):
        if weights is not None:
            weights = weights.detach().to(torch.float32, copy=True).requires_grad_(given.weights_need_grad)
        out = owner_of(handle).run_fbgemm(ids, offsets, weights, given.feature_requires_grad, given.bags_per_key)
    number = next(_tickets)
    ticket = torch.tensor([number], device="cpu")
    if given.trains:
        _pending[number] = (out, weights)
        finalize(ticket.untyped_storage(), _pending.pop, number, None)  # backward may never come
    return out.detach().view(given.size), ticket


def _fake_lookup(handle: Tensor, ids: Tensor, offsets: Tensor, weights: Any, *rest: Any) -> tuple[Tensor, Tensor]:
    given = _LookupArguments(*rest)
    return ids.new_empty(given.size, dtype=given.dtype), handle.new_empty(1, dtype=torch.int64)


fbgemm_lookup = define(
    "fbgemm_lookup(Tensor tables, Tensor ids, Tensor offsets, Tensor? weights, Tensor? feature_requires_grad, "
    "Tensor? bags_per_key, SymInt[] size, ScalarType dtype, bool trains, bool weights_need_grad, int site) "
    "-> (Tensor, Tensor)",
    _lookup,
    _fake_lookup,
)


def _backward(
    handle: Tensor, ticket: Tensor, grad: Tensor, count: int, flags: list[Tensor], after: list[Tensor]
) -> tuple[Tensor, Tensor]:
    for_weights = grad.new_zeros(count, dtype=torch.float32)
    wanted = count or current_backward_id() < 0 or owner_of(handle).is_being_trained()
    if wanted and all(flags):
        if int(ticket) not in _pending:
            raise RuntimeError("the backward pass of an FBGEMM lookup can run only once")
        out, weights = _pending.pop(int(ticket))
        node: Any = out.grad_fn
        with torch.no_grad():
            grads = node(grad.reshape(out.shape).contiguous())
        for (target, _), each in zip(node.next_functions, grads):
            if weights is not None and each is not None and getattr(target, "variable", None) is weights:
                for_weights = each
    return torch.zeros_like(handle), for_weights


# `count` is the size of the weights' gradient, or 0. `flags` mask the update, and `after` only orders it.
fbgemm_backward = define(
    "fbgemm_backward(Tensor tables, Tensor ticket, Tensor grad, SymInt count, Tensor[] flags, Tensor[] after) "
    "-> (Tensor, Tensor)",
    _backward,
    lambda handle, ticket, grad, count, *_: (torch.empty_like(handle), grad.new_empty(count, dtype=torch.float32)),
)


class FbgemmLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: Tensor, weights: Tensor | None, ids: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
        out, ticket = fbgemm_lookup(handle, ids, offsets, weights, *rest)
        ctx.save_for_backward(handle, ticket)
        ctx.count = ids.size(0) if ctx.needs_input_grad[1] else 0
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        for_tables, for_weights = fbgemm_backward(*ctx.saved_tensors, grad, ctx.count, [], [])
        return for_tables, for_weights if ctx.needs_input_grad[1] else None, *[None] * 9


def _differentiable(handle: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor | None, *rest: Any) -> Tensor:
    feature_requires_grad, bags_per_key, size, dtype, site = rest
    trains = torch.is_grad_enabled()
    weights_need_grad = trains and weights is not None and weights.requires_grad
    given = _LookupArguments(feature_requires_grad, bags_per_key, size, dtype, trains, weights_need_grad, site)
    return FbgemmLookup.apply(handle, weights, ids, offsets, *given)


fbgemm_tables = define_composite(
    "fbgemm_tables(Tensor tables, Tensor ids, Tensor offsets, Tensor? weights, Tensor? feature_requires_grad, "
    "Tensor? bags_per_key, SymInt[] size, ScalarType dtype, int site) -> Tensor",
    _differentiable,
)
