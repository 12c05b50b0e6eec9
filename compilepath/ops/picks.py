"""A gather of float32 rows whose numbers are known to be in range.

Inductor's own takes one number at a time, and its backward pass adds atomically, so that sums differ from run to run.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compilepath.kernels.cpp import build
from compilepath.ops.library import define


@functools.cache
def _kernel(name: str, arguments: int) -> Callable[..., int]:
    return build.entry_point(build.load(build.render(("picks.cpp",), {})), name, arguments)


def _run(name: str, *arguments: int) -> None:
    if _kernel(name, len(arguments) + 1)(*arguments, torch.get_num_threads()):
        raise MemoryError("a gather could not get its working memory")


def _new_picked(rows: Tensor, picks: Tensor, *_: int) -> Tensor:
    return rows.new_empty(picks.size(0), picks.size(1) * rows.size(1))


def _pick_rows(rows: Tensor, picks: Tensor, *_: int) -> Tensor:
    rows, picks, out = rows.contiguous(), picks.contiguous(), _new_picked(rows, picks)
    if rows.is_cpu:
        _run("gather", rows.data_ptr(), rows.size(1), picks.data_ptr(), *picks.shape, out.data_ptr())
    else:
        torch.index_select(rows, 0, picks.flatten(), out=out.view(picks.numel(), rows.size(1)))
    return out


# Each sample's rows, side by side. The gradient of the first `shared` rows is divided by `sharers`.
pick_rows = define(
    "pick_rows(Tensor rows, Tensor picks, SymInt shared, int sharers) -> Tensor", _pick_rows, _new_picked
)


def _new_rows(values: Tensor, picks: Tensor, rows: int, *_: int) -> Tensor:
    return values.new_empty(rows, values.size(1) // picks.size(1))


def _add_rows(values: Tensor, picks: Tensor, rows: int, shared: int, sharers: int) -> Tensor:
    out = _new_rows(values, picks, rows)
    if values.is_cpu:
        values, picks = values if values.stride(1) == 1 else values.contiguous(), picks.contiguous()
        sources = (picks.data_ptr(), *picks.shape, values.data_ptr(), values.stride(0))
        _run("add", out.data_ptr(), *out.shape, *sources, shared, sharers)
    else:
        out.zero_().index_put_((picks,), values.reshape(*picks.shape, out.size(1)), accumulate=True)
        out[:shared] /= sharers
    return out


add_rows = define(
    "add_rows(Tensor values, Tensor picks, SymInt rows, SymInt shared, int sharers) -> Tensor", _add_rows, _new_rows
)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.sizes = (inputs[0].size(0), *inputs[2:])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return add_rows(grad, *ctx.saved_tensors, *ctx.sizes), None, None, None


torch.library.register_autograd(pick_rows, _backward, setup_context=_save_for_backward)
