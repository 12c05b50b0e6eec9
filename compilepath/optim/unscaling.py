"""Checks and unscales table gradients that are still held as the gradients of their lookups."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from compilepath.embedding.batch import Call


def unscaled(calls: Sequence[Call], inverse_scale: Tensor) -> dict[int, Call] | None:
    """A copy of each call, by its id, if they `are_finite`."""
    distinct = {id(call): call for call in calls}
    if not are_finite(distinct.values()):
        return None
    return {key: call._replace(grad=call.grad * inverse_scale) for key, call in distinct.items()}


def are_finite(calls: Iterable[Call]) -> bool:
    """Whether their float32 table gradients are sure to be.

    Otherwise only the tables' own gradients can tell: an infinity may belong to an empty bag, or to a frozen table.
    """
    bound: Tensor | float = 0.0
    for bags, grad in calls:
        if grad.numel() and bags.ids.numel():
            # No row's gradient exceeds this product. A NaN carries through.
            weights = bags.ids.numel() if bags.weights is None else bags.weights.abs().sum()
            bound += grad.abs().sum() * weights
    return bool(bound < torch.finfo(torch.float32).max / 2)


def divided(calls: Sequence[Call], scale: Tensor) -> tuple[Call, ...]:
    return tuple(call._replace(grad=call.grad / scale.to(call.grad.device, non_blocking=True)) for call in calls)
