"""Gives Inductor the order of operators whose effects it cannot see."""

import operator
from itertools import pairwise
from typing import Any

import torch
from torch import fx

from compilepath.compiler.nodes import arguments_of, call, calls_to, set_arguments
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


def order_input_dists(graph: fx.Graph) -> None:
    """An input dist inside the graph communicates, unknown to Inductor, which schedules each rank its own way.

    It waits for every collective that starts before it. torch 2.14 has by now put each wait off until its first use.
    """
    waits = [node for node in graph.nodes if _name(node) == "_c10d_functional::wait_tensor"]
    for input_dist in [node for node in graph.nodes if _name(node) == "compilepath::input_dist"]:
        started = [wait for wait in waits if wait.all_input_nodes[0] < input_dist]
        for wait in started:
            if wait > input_dist:
                input_dist.prepend(wait)
        set_arguments(input_dist, after=started)


def _name(node: fx.Node) -> str | None:
    target: Any = node.target
    return target.name() if hasattr(target, "overloadpacket") else None
