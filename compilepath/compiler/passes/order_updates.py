"""Keeps the updates of a module that is called several times in eager's order."""

import operator
from itertools import pairwise

import torch
from torch import fx

from compilepath.compiler.nodes import arguments_of, call, calls_to
from compilepath.embedding.ops.fbgemm import ORDERED_SITES, fbgemm_backward
from compilepath.embedding.ops.lookup import hand_over


def order_updates(graph: fx.Graph) -> None:
    """FBGEMM's modules update once per call, and Adagrad's updates do not commute.

    Inductor reorders independent calls to save memory. Each returns zeros, which the next now adds to its handle.
    """
    updates = [
        node
        for node in calls_to(graph, hand_over, fbgemm_backward)
        if node.target is fbgemm_backward or arguments_of(node)["site"] >= ORDERED_SITES
    ]
    for earlier, later in pairwise(updates):
        with graph.inserting_before(later):
            zeros = earlier if earlier.target is hand_over else call(graph, operator.getitem, earlier, 0)
            later.update_arg(0, call(graph, torch.ops.aten.add.Tensor, later.args[0], zeros))
