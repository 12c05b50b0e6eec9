"""Lets attention run over a length that depends on the batch."""

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from compilepath.compiler.nodes import calls_to, value
from compilepath.embedding.ops.jagged import batched_product


def hide_jagged_products(graph: fx.Graph) -> None:
    """On a CPU, Inductor's `bmm` compares its operands' sizes to choose a layout, and fails if it cannot know them."""
    for node in calls_to(graph, torch.ops.aten.bmm.default):
        if value(node).is_cpu and any(free_unbacked_symbols(value(each)) for each in node.args):
            node.target = batched_product
