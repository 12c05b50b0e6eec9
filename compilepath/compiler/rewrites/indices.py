"""Checks the indices, labels and assertions of the model's own code before anything is trained.

Inductor's own checks come too late for that, and one that fails in a parallel loop ends the process.
"""

from typing import Any

import torch
from torch import fx
from torch.nn import functional

from compilepath.compiler.nodes import is_ours, users_line
from compilepath.embedding.indices import operation_name, with_checked_indices
from compilepath.embedding.ops.ranges import asserted, within


def check_indices(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.op in ("call_function", "call_method") and not is_ours(node):
            with graph.inserting_before(node):
                checker = _Checker(node)
                if node.target is functional.binary_cross_entropy:
                    node.args = (*map(checker.probability, node.args[:2]), *node.args[2:])
                elif operation_name(node.target) == "assert_async":
                    node.update_arg(0, checker.assertion(*node.args))
                else:
                    node.args, node.kwargs = with_checked_indices(node.target, node.args, node.kwargs, checker)


class _Checker:
    def __init__(self, node: fx.Node) -> None:
        self._node = node

    def example(self, value: Any) -> Any:
        return value.meta.get("example_value") if isinstance(value, fx.Node) else value

    def size(self, tensor: fx.Node, dim: int | None) -> Any:
        method, arguments = ("numel", ()) if dim is None else ("size", (dim,))
        size = getattr(self.example(tensor), method)(*arguments)
        if isinstance(size, int):
            return size
        node = tensor.graph.call_method(method, (tensor, *arguments))
        node.meta["example_value"] = size
        return node

    def within(self, index: fx.Node, size: Any, wraps: bool, ignored: int | None) -> fx.Node:
        if self.example(index).is_nested:  # such a graph runs torch's own operators
            return index
        name = operation_name(self._node.target).replace("getitem", "indexing").replace("setitem", "indexing")
        return self._add(within, index, size, wraps, ignored, f"{name} got index {{found}}, but takes {{range}}")

    def probability(self, value: fx.Node) -> fx.Node:
        return self._add(within, value, 2, False, None, "binary_cross_entropy got a value that is not from 0 to 1")

    def assertion(self, condition: fx.Node, message: str = "") -> fx.Node:
        checked = self._add(asserted, condition, f"the model's assertion failed: {message}")
        checked.meta["example_value"] = self.example(condition).new_empty((), dtype=torch.bool)
        return checked

    def _add(self, check: Any, value: fx.Node, *arguments: Any) -> fx.Node:
        *limits, message = arguments
        checked = value.graph.call_function(check, (value, *limits, message + users_line(self._node)))
        checked.meta["example_value"] = self.example(value)
        return checked
