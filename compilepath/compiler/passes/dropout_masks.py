"""Makes dropout cheap on a CPU, with eager's random numbers."""

import torch
from torch import fx

from compilepath._compat.generator import inductor_keeps_draws_in_order
from compilepath.compiler.nodes import call, calls_to, value
from compilepath.dense.dropout import dropout_mask

aten = torch.ops.aten


def draw_dropout_masks(graph: fx.Graph) -> None:
    """Only the mask is left to an operator, so Inductor fuses the multiplication with what follows.

    This must come after autograd, which would merge or repeat the draws of an operator that it does not know.
    """
    if not inductor_keeps_draws_in_order():
        return
    for node in calls_to(graph, aten.native_dropout.default):
        values, drop, trains = node.args
        if not (value(values).is_cpu and trains and isinstance(drop, float) and 0 < drop < 1):
            continue
        with graph.inserting_before(node):
            mask = call(graph, dropout_mask, values, 1 - drop)
            dropped = call(graph, aten.mul.Tensor, call(graph, aten.mul.Tensor, values, mask), 1 / (1 - drop))
        for result in list(node.users):
            result.replace_all_uses_with(mask if result.args[1] else dropped)
            graph.erase_node(result)
        graph.erase_node(node)
