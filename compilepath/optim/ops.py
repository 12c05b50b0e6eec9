"""The operators that train tables inside a whole-step graph.

Each takes all of the step's lookups at once, so a table's rows are merged across features, modules and calls.
"""

from typing import Any

import torch
from torch import Tensor

from compilepath.embedding.batch import Call
from compilepath.embedding.ops.lookup import usable_call
from compilepath.kernels.library import define, owner_of
from compilepath.optim.penalties import sum_of_squares as _sum_of_squares

_CALLS = (
    "Tensor? penalties, Tensor[] grads, Tensor[] ids, Tensor[] offsets, "
    "Tensor[] extents, Tensor?[] weights, Tensor?[] inverse"
)


def _calls(penalties: Tensor | None, *lists: list[Any]) -> tuple[list[Call], Tensor | None]:
    return [usable_call(*call) for call in zip(*lists)], penalties


# The compiler cannot see that lookups read the tables. `after` lists their results, so that they run first.
def _update_tables(
    updater: Tensor, after: list[Tensor], valid: Tensor | None, scale: Tensor | None, *calls: Any
) -> None:
    owner_of(updater).update(*_calls(*calls), valid, scale)


update_tables = define(
    f"update_tables(Tensor(a!) updater, Tensor[] after, Tensor? valid, Tensor? scale, {_CALLS}) -> ()",
    _update_tables,
    lambda *arguments: None,
)

# For tables that are not updated by row.
dense_gradients = define(
    f"dense_gradients(Tensor updater, Tensor[] after, Tensor[] tables, {_CALLS}) -> Tensor[]",
    lambda updater, after, tables, *calls: owner_of(updater).dense_gradients(*_calls(*calls)),
    lambda updater, after, tables, *calls: [table.new_empty(table.shape) for table in tables],
)

# What the tables that are updated by row add to the norm that gradients are clipped by.
squared_norm = define(
    f"squared_norm(Tensor updater, {_CALLS}) -> Tensor",
    lambda updater, *calls: owner_of(updater).squared_norm(*_calls(*calls)),
    lambda updater, penalties, grads, *rest: grads[0].new_empty((), dtype=torch.float32),
)

# Of a whole table, for a penalty in the loss. `site` is as in `pool`.
sum_of_squares = define(
    "sum_of_squares(Tensor tables, int table, Device device, int site) -> Tensor",
    lambda handle, table, device, site: _sum_of_squares(owner_of(handle).tables.weights[table]),
    lambda handle, table, device, site: torch.empty((), dtype=torch.float32, device=device),
)

# As `hand_over`: it only names the table, and the factor by which its weights enter its gradient.
hand_over_penalty = define(
    "hand_over_penalty(Tensor tables, int table, Tensor factor, int site) -> Tensor",
    lambda handle, *_: torch.zeros_like(handle),
    lambda handle, *_: torch.empty_like(handle),
)


def _save_handle(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    handle, ctx.table, _device, ctx.site = inputs
    ctx.save_for_backward(handle)


def _sum_of_squares_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return hand_over_penalty(*ctx.saved_tensors, ctx.table, 2 * grad, ctx.site), None, None, None


torch.library.register_autograd(sum_of_squares, _sum_of_squares_backward, setup_context=_save_handle)
