"""Removes the features that a model never reads, with their symbols."""

import torch
from torch import Tensor, fx

from compilepath._compat.compiler import is_assertion, was_written
from compilepath.compiler.nodes import calls_to, with_inputs
from compilepath.embedding.ops.jagged import read_size
from compilepath.embedding.ops.outlines import BODIES


def remove_unread_features(graph: fx.Graph) -> None:
    """Ordinary dead-code removal would keep each size for the sake of the assertions about it."""
    nodes = list(graph.nodes)
    needed = with_inputs(node for node in nodes if not is_assertion(node) and not _is_pure(node))
    unread = {node for node in nodes if node.target is read_size and node not in needed}
    for node in nodes:
        if not unread.isdisjoint(node.all_input_nodes):
            unread.add(node)
    needed |= with_inputs(node for node in nodes if is_assertion(node) and node not in unread)
    for node in reversed(nodes):
        if node not in needed:
            graph.erase_node(node)


def fill_in_outlines(graph: fx.Graph) -> None:
    """Those that are left are read, and become their bodies."""
    for node in calls_to(graph, *BODIES):
        node.target = BODIES[node.target]


def _is_pure(node: fx.Node) -> bool:
    """Cautious, since this graph is not functional yet: the node gives a value, and nothing it touches is written."""
    if node.op not in ("call_function", "call_method") or node.is_impure() or "example_value" not in node.meta:
        return False
    if getattr(node.target, "namespace", None) == "compilepath":
        return True
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    values = [each.meta.get("example_value") for each in (node, *node.all_input_nodes)]
    if name in _SLICING:
        return not any(isinstance(value, Tensor) and was_written(value) for value in values)
    return isinstance(values[0], torch.SymInt | torch.SymBool) and name != "item"


# What the adapters build a feature from. Other operations are left to the compiler.
_SLICING = {
    "getitem",
    "narrow",
    "split",
    "to",
    "add",
    "sub",
    "arange",
    "diff",
    "detach",
    "sum",
    "cumsum",
    "cat",
    "new_zeros",
    "view",
}
