"""Rewrites of the functional ATen graph, in the order they run."""

from collections.abc import Callable

from torch import fx

from compilepath.compiler.passes.dropout_masks import draw_dropout_masks
from compilepath.compiler.passes.guard_writes import guard_writes
from compilepath.compiler.passes.jagged_products import hide_jagged_products
from compilepath.compiler.passes.ordering import order_input_dists, order_updates
from compilepath.compiler.passes.pooled_types import narrow_pooled_rows


def passes(dense_kernels: bool) -> tuple[Callable[[fx.Graph], None], ...]:
    return (
        hide_jagged_products,
        narrow_pooled_rows,
        *([draw_dropout_masks] if dense_kernels else []),
        order_updates,
        order_input_dists,
        guard_writes,
    )
