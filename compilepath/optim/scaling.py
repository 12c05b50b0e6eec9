"""Checks and scales table gradients that are still held as the gradients of their lookups."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from compilepath._compat.autograd import version_of
from compilepath.embedding.batch import Call

# The last calls that were scaled, the factor, its version, and the results.
_last: list[tuple[Sequence[Call], Tensor | None, int, tuple[Call, ...]]] = [((), None, 0, ())]


def scaled(calls: Sequence[Call], factor: Tensor) -> tuple[Call, ...]:
    """Tables that shared their calls go on sharing them, and so one update, if they are scaled one after the other."""
    before, known, version, results = _last[0]
    now = 0 if factor.is_inference() else version_of(factor)
    if known is not factor or version != now or list(map(id, before)) != list(map(id, calls)):
        results = tuple(
            each._replace(grad=each.grad * factor.to(each.grad.device, non_blocking=True)) for each in calls
        )
        _last[0] = calls, factor, now, results
    return results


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
