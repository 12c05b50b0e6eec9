"""Computes a cross entropy over a catalogue, and its gradients, from the logits of a few rows at a time.

A tile holds whole rows, so its softmax is final and its share of the gradients follows at once. That takes eager's
three matrix products, where tiles of columns would need the logits a second time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Every tile reads the table and adds to its gradient. On a CPU, 64 rows were up to 1.5x slower, and 256 no faster.
_MIN_TILE_ROWS = 128
_CPU_TILE_LOGITS = 1 << 18  # stays in the second cache
_GPU_TILE_LOGITS = 1 << 26  # keeps the launches few


class Wanted(NamedTuple):
    """Which gradients to compute."""

    hidden: bool = False
    table: bool = False
    bias: bool = False


class Sweep(NamedTuple):
    """A gradient that was not wanted is empty."""

    losses: Tensor
    hidden_grad: Tensor
    table_grad: Tensor
    bias_grad: Tensor


class _Rows(NamedTuple):
    """A row's loss is `on_label * -log_softmax[label] + smoothing * mean(class_weights * -log_softmax)`."""

    hidden: Tensor
    labels: Tensor
    on_label: Tensor
    weights: Tensor  # what the row's loss counts in the gradients


def empty_sweep(hidden: Tensor, table: Tensor, wanted: Wanted) -> Sweep:
    return Sweep(
        hidden.new_empty(hidden.shape[:1]),
        hidden.new_empty(hidden.shape if wanted.hidden else 0),
        hidden.new_empty(table.shape if wanted.table else 0),
        hidden.new_empty(table.shape[:1] if wanted.bias else 0),
    )


def sweep(
    hidden: Tensor,
    table: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weights: Tensor | None,
    row_weights: Tensor,
    ignore_index: int,
    smoothing: float,
    wanted: Sequence[bool],
) -> Sweep:
    """Each row's loss, and the gradients of `(losses * row_weights).sum()`. A row of weight 0 may get a loss of 0.

    Args:
        hidden: `[rows, dim]`.
        table: `[items, dim]`. The logits are `hidden @ table.T + bias`.
        bias: `[items]`, or None.
        target: `[rows]`, each an item or `ignore_index`.
        class_weights: `[items]`, or None.
        row_weights: `[rows]`.
        ignore_index: As in `cross_entropy`.
        smoothing: `cross_entropy`'s `label_smoothing`.
        wanted: The fields of `Wanted`.
    """
    wanted = Wanted(*wanted)
    ignored = target == ignore_index
    labels = target.masked_fill(ignored, 0)
    label_weights = torch.ones_like(row_weights) if class_weights is None else class_weights[labels]
    on_label = (label_weights * (1 - smoothing)).masked_fill_(ignored, 0)
    rows = _Rows(hidden, labels, on_label, row_weights.masked_fill(ignored, 0))
    # On a GPU, counting the idle rows would make the host wait.
    busy = _busy_rows(rows, ignored, table, bias, class_weights) if hidden.is_cpu else None
    if busy is not None:
        rows = _Rows(*(each[busy] for each in rows))
    found = _sweep_rows(rows, table, bias, class_weights, smoothing, wanted)
    if busy is not None:
        found = found._replace(losses=_among_zeros(found.losses, busy, len(hidden)))
        if wanted.hidden:
            found = found._replace(hidden_grad=_among_zeros(found.hidden_grad, busy, len(hidden)))
    found.losses.masked_fill_(ignored, 0)
    return found


def _busy_rows(
    rows: _Rows, ignored: Tensor, table: Tensor, bias: Tensor | None, class_weights: Tensor | None
) -> Tensor | None:
    """The rows that can reach the result, or None for all.

    In eager, a softmax of NaN spoils the gradients even in an ignored row, and an infinite loss spoils the sum even
    at a weight of 0. So a row is idle only if that cannot happen.
    """
    idle = rows.weights == 0
    if not idle.any():
        return None
    limit = torch.finfo(table.dtype).max ** 0.5
    if not all(each is None or _magnitude(each) < limit for each in (bias, class_weights)):
        idle = ignored
    if bias is not None and not abs(bias.max().item()) < limit:  # -inf may rule out some items, but not all
        return None
    idle = idle & (rows.hidden.abs().sum(1) * _magnitude(table) < limit)
    return (~idle).nonzero()[:, 0]


def _magnitude(values: Tensor) -> float:
    smallest, largest = values.aminmax()
    return torch.maximum(-smallest, largest).item()


def _among_zeros(values: Tensor, places: Tensor, count: int) -> Tensor:
    return values.new_zeros((count, *values.shape[1:])).index_copy_(0, places, values)


def _tile_rows(count: int, table: Tensor) -> int:
    """The tiles are of about one size, so that the last is not thin."""
    logits = _CPU_TILE_LOGITS if table.is_cpu else _GPU_TILE_LOGITS
    tiles = -(-count // max(_MIN_TILE_ROWS, logits // len(table)))
    return -(-count // tiles)


def _sweep_rows(
    rows: _Rows, table: Tensor, bias: Tensor | None, class_weights: Tensor | None, smoothing: float, wanted: Wanted
) -> Sweep:
    found, count, items = empty_sweep(rows.hidden, table, wanted), len(rows.hidden), len(table)
    found.bias_grad.zero_()
    if not count:
        found.table_grad.zero_()
        return found
    on_each: Tensor | None = None  # what smoothing adds to every item's share of the target
    on_all = rows.on_label
    if smoothing:
        on_each = (table.new_ones(items) if class_weights is None else class_weights) * (smoothing / items)
        on_all = rows.on_label + on_each.sum()
    softmax_factors, label_terms = (rows.weights * on_all)[:, None], (-rows.weights * rows.on_label)[:, None]

    step = _tile_rows(count, table)
    memory = table.new_empty((step, items))
    for start in range(0, count, step):
        part = slice(start, start + step)
        hidden, labels = rows.hidden[part], rows.labels[part, None]
        tile = torch.mm(hidden, table.T, out=memory[: len(hidden)])
        if bias is not None:
            tile += bias
        found.losses[part] = _losses_leaving_softmax(tile, labels, rows.on_label[part], on_each)
        if not any(wanted):
            continue
        # The tile becomes the gradient of the logits.
        tile.mul_(softmax_factors[part]).scatter_add_(1, labels, label_terms[part])
        if on_each is not None:
            tile.addcmul_(rows.weights[part, None], on_each, value=-1)
        if wanted.hidden:
            torch.mm(tile, table, out=found.hidden_grad[part])
        if wanted.table:
            found.table_grad.addmm_(tile.T, hidden, beta=1 if start else 0)
        if wanted.bias:
            found.bias_grad.add_(tile.sum(0))
    return found


def _losses_leaving_softmax(logits: Tensor, labels: Tensor, on_label: Tensor, on_each: Tensor | None) -> Tensor:
    """Takes one exponential of each logit. The label's own probability may underflow, but the largest cannot."""
    largest = logits.amax(1)
    below_largest = largest - logits.gather(1, labels)[:, 0]
    spread = None if on_each is None else torch.mv(logits.sub_(largest[:, None]), on_each)
    log_sums = -torch.softmax(logits, 1, out=logits).amax(1).log()  # type: ignore[call-overload]
    losses = on_label * (below_largest + log_sums)
    if on_each is None or spread is None:
        return losses
    return losses + (log_sums * on_each.sum() - spread)
