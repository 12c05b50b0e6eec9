"""Finds which of a graph's outputs give a gradient to each input, from autograd's graph of Dynamo's fake tensors."""

from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor, fx

from compilepath._compat.autograd import edge_key, leaf_of
from compilepath._compat.compiler import was_written
from compilepath._compat.operators import hides_gradients
from compilepath.compiler.nodes import example


def inputs_reached(graph: fx.Graph) -> dict[int, frozenset[int] | None]:
    """The inputs' positions, by that of each output that takes a gradient. None where they are not certain."""
    inputs, outputs = map(_differentiable, (graph.find_nodes(op="placeholder"), graph.output_node().args[0]))
    if any(map(was_written, inputs.values())) or any(hides_gradients(node.target) for node in graph.nodes):
        return dict.fromkeys(outputs)
    positions = {edge_key(each): position for position, each in inputs.items()}
    return {position: _walk(each, positions) for position, each in outputs.items()}


def _differentiable(nodes: Any) -> dict[int, Tensor]:
    values = enumerate(map(example, nodes if isinstance(nodes, list | tuple) else ()))
    return {position: each for position, each in values if isinstance(each, Tensor) and each.requires_grad}


def _walk(output: Tensor, positions: Mapping[Hashable, int]) -> frozenset[int] | None:
    found, seen, waiting = set(), set(), [edge_key(output)]
    while waiting:
        if (key := waiting.pop()) in positions:
            found.add(positions[key])
        elif not isinstance(key, tuple):  # a leaf that is no input, so the trace has lost track
            return None
        elif key[0] not in seen:
            seen.add(key[0])
            for before, number in key[0].next_functions:
                if before is not None:
                    waiting.append((before, number) if (leaf := leaf_of(before)) is None else id(leaf))
    return frozenset(found)
