"""A gather of float32 rows whose numbers are known to be in range.

Inductor's own takes one number at a time, and its backward pass adds atomically, so that sums differ from run to run.
"""

from typing import Any

import torch
from torch import Tensor

from compilepath.kernels.cpp.calls import plain_kernel, run
from compilepath.kernels.library import define


def _new_gathered(rows: Tensor, index: Tensor, *_: int) -> Tensor:
    return rows.new_empty(index.size(0), index.size(1) * rows.size(1))


def _gather_rows(rows: Tensor, index: Tensor, *_: int) -> Tensor:
    rows, index, out = rows.contiguous(), index.contiguous(), _new_gathered(rows, index)
    if rows.is_cpu:
        kernel = plain_kernel("gather", 7, "gather.cpp")
        run(kernel, rows.data_ptr(), rows.size(1), index.data_ptr(), *index.shape, out.data_ptr())
    else:
        torch.index_select(rows, 0, index.flatten(), out=out.view(index.numel(), rows.size(1)))
    return out


# Each sample's rows, side by side. The gradient of the first `shared` rows is divided by `sharers`.
gather_rows = define(
    "gather_rows(Tensor rows, Tensor index, SymInt shared, int sharers) -> Tensor", _gather_rows, _new_gathered
)


def _new_rows(values: Tensor, index: Tensor, rows: int, *_: int) -> Tensor:
    return values.new_empty(rows, values.size(1) // index.size(1))


def _add_rows(values: Tensor, index: Tensor, rows: int, shared: int, sharers: int) -> Tensor:
    out = _new_rows(values, index, rows)
    if values.is_cpu:
        values, index = values if values.stride(1) == 1 else values.contiguous(), index.contiguous()
        sources = (index.data_ptr(), *index.shape, values.data_ptr(), values.stride(0))
        run(plain_kernel("add", 11, "gather.cpp"), out.data_ptr(), *out.shape, *sources, shared, sharers)
    else:
        out.zero_().index_put_((index,), values.reshape(*index.shape, out.size(1)), accumulate=True)
        out[:shared] /= sharers
    return out


add_rows = define(
    "add_rows(Tensor values, Tensor index, SymInt rows, SymInt shared, int sharers) -> Tensor", _add_rows, _new_rows
)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, index, shared, sharers = inputs
    ctx.save_for_backward(index)
    ctx.sizes = (rows.size(0), shared, sharers)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return add_rows(grad, *ctx.saved_tensors, *ctx.sizes), None, None, None


torch.library.register_autograd(gather_rows, _backward, setup_context=_save_for_backward)
