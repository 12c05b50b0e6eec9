"""Rewrites of the functional ATen graph, in the order they run."""

from compilepath.graph.passes.guard_writes import guard_writes
from compilepath.graph.passes.jagged_products import hide_jagged_products
from compilepath.graph.passes.order_exchanges import order_exchanges
from compilepath.graph.passes.order_updates import order_updates

PASSES = (
    hide_jagged_products,
    order_updates,
    order_exchanges,
    guard_writes,
)
