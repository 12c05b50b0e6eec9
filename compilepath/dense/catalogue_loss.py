"""The operator for `cross_entropy(hidden @ table.T + bias, target)` that never holds all the logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilepath.dense.catalogue_tiles import Sweep, Wanted, empty_sweep, sweep
from compilepath.kernels.library import define, define_composite

sweep_catalogue = define(
    "sweep_catalogue(Tensor hidden, Tensor table, Tensor? bias, Tensor target, Tensor? class_weights, "
    "Tensor row_weights, SymInt ignore_index, float smoothing, bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda *arguments: tuple(sweep(*arguments)),
    lambda hidden, table, *rest: tuple(empty_sweep(hidden, table, Wanted(*rest[-1]))),
)


class _Targets(NamedTuple):
    labels: Tensor
    class_weights: Tensor | None
    ignore_index: int
    smoothing: float

    def sweep(self, hidden: Tensor, table: Tensor, bias: Tensor | None, row_weights: Tensor, wanted: Wanted) -> Sweep:
        options = (self.ignore_index, self.smoothing, list(wanted))
        return Sweep(*sweep_catalogue(hidden, table, bias, self.labels, self.class_weights, row_weights, *options))

    def kept(self) -> Tensor:
        return self.labels != self.ignore_index

    def total_weight(self) -> Tensor:
        """What `reduction="mean"` divides by."""
        kept = self.kept()
        if self.class_weights is None:
            return kept.sum()
        return self.class_weights[self.labels.where(kept, 0)].where(kept, 0).sum()


class _SummedLosses(torch.autograd.Function):
    """A sum's gradients are known up to one factor, so the forward pass computes them while it has the logits."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, table: Tensor, bias: Tensor | None, row_weights: Tensor, targets: _Targets
    ) -> Tensor:
        losses, *grads = targets.sweep(hidden, table, bias, row_weights, Wanted(*ctx.needs_input_grad[:3]))
        ctx.save_for_backward(targets.kept().any(), *grads)
        return (losses * row_weights).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        any_kept, *grads = ctx.saved_tensors
        factor = grad.where(any_kept, 0)  # the mean of no rows is NaN, but eager's gradients are 0
        return *(each * factor if needed else None for each, needed in zip(grads, ctx.needs_input_grad)), None, None


class _RowLosses(torch.autograd.Function):
    """What each row counts is known only in the backward pass, which therefore computes the logits again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, table: Tensor, bias: Tensor | None, targets: _Targets) -> Tensor:
        ctx.save_for_backward(hidden, table, bias)
        ctx.targets = targets
        return targets.sweep(hidden, table, bias, hidden.new_ones(hidden.size(0)), Wanted()).losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        wanted = Wanted(*ctx.needs_input_grad[:3])
        _, *grads = ctx.targets.sweep(*ctx.saved_tensors, grad, wanted)
        return *(each if needed else None for each, needed in zip(grads, wanted)), None


def _catalogue_loss(
    hidden: Tensor,
    table: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weights: Tensor | None,
    row_weights: Tensor | None,
    all_hidden: Tensor | None,
    reduction: str,
    ignore_index: int,
    smoothing: float,
    trains: bool,
) -> Tensor:
    """Equals `cross_entropy` of the logits.

    Args:
        hidden: Shaped as the logits are, with the embedding dim in place of the items: `[batch, dim, ...]`.
        table: `[items, dim]`.
        bias: One number for each item, or None.
        target: `[batch, ...]`. Labels are not checked here.
        class_weights: `cross_entropy`'s `weight`.
        row_weights: Factors for the losses, one for each label, or None. For "sum" and "mean_of_rows".
        all_hidden: `[..., dim]`, if `hidden` is only a selection of the rows that the model multiplied. Otherwise None.
        reduction: `cross_entropy`'s, or "mean_of_rows", which divides by the number of labels, ignored or not.
        ignore_index: As in `cross_entropy`.
        smoothing: `cross_entropy`'s `label_smoothing`.
        trains: Whether the result needs gradients.
    """
    rows, bias = hidden.movedim(1, -1).flatten(0, -2), None if bias is None else bias.flatten()
    if not trains:
        rows, table, bias = rows.detach(), table.detach(), None if bias is None else bias.detach()
    targets = _Targets(target.flatten(), class_weights, ignore_index, smoothing)
    if reduction == "none":
        loss = _RowLosses.apply(rows, table, bias, targets).view(target.shape)
    else:
        row_weights = rows.new_ones(rows.size(0)) if row_weights is None else row_weights.flatten().to(rows.dtype)
        loss = _SummedLosses.apply(rows, table, bias, row_weights, targets)
        if reduction != "sum":
            loss = loss / (targets.total_weight() if reduction == "mean" else rows.size(0))
    return loss + _zero_through(all_hidden, table) if trains and all_hidden is not None else loss


def _zero_through(hidden: Tensor, table: Tensor) -> Tensor:
    """Eager multiplies the rows that were left out by gradients of 0, which passes their NaNs on. So does this zero."""
    product = (hidden.flatten(0, -2).sum(0) * table.sum(0)).sum()
    return product.where(product.new_zeros((), dtype=torch.bool), 0)


catalogue_loss = define_composite(
    "catalogue_loss(Tensor hidden, Tensor table, Tensor? bias, Tensor target, Tensor? class_weights, "
    "Tensor? row_weights, Tensor? all_hidden, str reduction, SymInt ignore_index, float smoothing, bool trains) "
    "-> Tensor",
    _catalogue_loss,
)
