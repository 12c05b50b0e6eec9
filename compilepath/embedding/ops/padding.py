"""The operators that move rows between the padded and the jagged form."""

from typing import Any

import torch
from torch import Tensor

from compilepath.embedding.ops.ranges import within
from compilepath.kernels.library import define_composite


def _checked_offsets(offsets: Tensor, rows: int, place: str) -> Tensor:
    """A GPU goes on after a failed check, with every history empty."""
    offsets = offsets.long()
    steps = torch.cat([offsets[:1], offsets[1:] - offsets[:-1], rows - offsets[-1:]])
    message = "the histories' offsets fall or point past the values: one step is {found}, outside {range}"
    return within(steps, rows + 1, False, None, message + place).cumsum(0)[:-1]


checked_offsets = define_composite(
    "checked_offsets(Tensor offsets, SymInt rows, str place) -> Tensor", _checked_offsets
)


def _row_places(offsets: Tensor, rows: int, padded_length: int) -> tuple[Tensor, Tensor, Tensor]:
    numbers = torch.arange(rows, device=offsets.device)
    samples = torch.bucketize(numbers, offsets, right=True) - 1
    positions = numbers - offsets[samples.clamp(min=0)]
    is_real = (samples >= 0) & (samples < offsets.size(0) - 1) & (positions < padded_length)
    return torch.where(is_real, samples, 0), torch.where(is_real, positions, 0), is_real


# Each jagged row's sample and position, and whether the padded form holds that row at all.
row_places = define_composite(
    "row_places(Tensor offsets, SymInt rows, SymInt padded_length) -> (Tensor, Tensor, Tensor)", _row_places
)


def _padded_places(offsets: Tensor, padded_length: int) -> tuple[Tensor, Tensor]:
    rows = offsets[:-1, None] + torch.arange(padded_length, device=offsets.device)
    return rows.flatten(), (rows < offsets[1:, None]).flatten()


# The reverse: for each sample and position in turn, its jagged row and whether it has one.
padded_places = define_composite(
    "padded_places(Tensor offsets, SymInt padded_length) -> (Tensor, Tensor)", _padded_places
)


class _TakeRows(torch.autograd.Function):
    """No row is taken twice, so the gradient needs no sums, which threads would make in any order."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, index: Tensor, wanted: Tensor) -> Tensor:
        ctx.rows = values.size(0)
        index = torch.where(wanted, index, ctx.rows).clamp(0, ctx.rows)
        ctx.save_for_backward(index)
        return torch.cat([values, values.new_zeros((1, *values.shape[1:]))])[index]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return grad.new_zeros((ctx.rows + 1, *grad.shape[1:])).index_put(ctx.saved_tensors, grad)[:-1], None, None


# `values[index]` where `wanted`, and zeros elsewhere.
take_rows = define_composite("take_rows(Tensor values, Tensor index, Tensor wanted) -> Tensor", _TakeRows.apply)
