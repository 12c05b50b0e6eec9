"""Rewrites of the functional ATen graph, in the order they run."""

from compilepath.compiler.passes.dropout_masks import draw_dropout_masks
from compilepath.compiler.passes.guard_writes import guard_writes
from compilepath.compiler.passes.jagged_products import hide_jagged_products
from compilepath.compiler.passes.ordering import order_input_dists, order_updates

PASSES = (
    hide_jagged_products,
    draw_dropout_masks,
    order_updates,
    order_input_dists,
    guard_writes,
)
