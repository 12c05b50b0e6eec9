"""The operators that train tables inside a whole-step graph.

Each takes all of the step's lookups at once, so a table's rows are merged across features, modules and calls.
"""

from typing import Any

import torch
from torch import Tensor

from compilepath.embedding.batch import Call
from compilepath.embedding.ops.lookup import usable_call
from compilepath.kernels.library import define, owner_of

_CALLS = "Tensor[] grads, Tensor[] ids, Tensor[] offsets, Tensor[] extents, Tensor?[] weights, Tensor?[] inverse"


def _calls(lists: tuple[list[Any], ...]) -> list[Call]:
    return [usable_call(*call) for call in zip(*lists)]


# The compiler cannot see that lookups read the tables. `after` lists their results, so that they run first.
def _update_tables(
    updater: Tensor, after: list[Tensor], valid: Tensor | None, scale: Tensor | None, *calls: list[Any]
) -> None:
    owner_of(updater).update(_calls(calls), valid, scale)


update_tables = define(
    f"update_tables(Tensor(a!) updater, Tensor[] after, Tensor? valid, Tensor? scale, {_CALLS}) -> ()",
    _update_tables,
    lambda *arguments: None,
)

# For tables whose optimizer moves rows that the batch did not touch.
dense_gradients = define(
    f"dense_gradients(Tensor updater, Tensor[] after, Tensor[] tables, {_CALLS}) -> Tensor[]",
    lambda updater, after, tables, *calls: owner_of(updater).dense_gradients(_calls(calls)),
    lambda updater, after, tables, *calls: [table.new_empty(table.shape) for table in tables],
)

# What the tables that are updated by row add to the norm that gradients are clipped by.
squared_norm = define(
    f"squared_norm(Tensor updater, {_CALLS}) -> Tensor",
    lambda updater, *calls: owner_of(updater).squared_norm(_calls(calls)),
    lambda updater, grads, *rest: grads[0].new_empty((), dtype=torch.float32),
)
