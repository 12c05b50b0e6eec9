"""Moves the bounds checks of FBGEMM's modules ahead of a graph that will be replayed.

They repair offsets that do not end at the last id, so they must see the ids before these are padded.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from compilepath.compiler.gradients import origin
from compilepath.compiler.nodes import calls_to, value
from compilepath.embedding.ops.fbgemm import clamp_bags
from compilepath.kernels.library import owner_of

_SIZES = (torch.ops.aten.sym_size.int, torch.ops.aten.sym_numel.default)


class BoundsCheck(NamedTuple):
    """Positions among the graph's inputs."""

    handle: int
    ids: int
    offsets: int


def hoist_bounds_checks(graph: fx.Graph) -> list[BoundsCheck]:
    """Takes out those whose batch is an input that nothing else reads. The others stay, and prevent a replay."""
    position = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    hoisted = []
    for node in calls_to(graph, clamp_bags):
        handle, ids, offsets, bags_per_key = node.args
        batch: list[Any] = [ids, offsets]
        if bags_per_key is None and all(each in position and _is_read_only_by(each, node) for each in batch):
            for result in list(node.users):
                assert result.target is operator.getitem
                result.replace_all_uses_with(batch[result.args[1]])  # type: ignore[index]
                graph.erase_node(result)
            graph.erase_node(node)
            hoisted.append(BoundsCheck(position[origin(handle)], position[batch[0]], position[batch[1]]))  # type: ignore[arg-type]
    return hoisted


def _is_read_only_by(source: fx.Node, check: fx.Node) -> bool:
    others = (user for user in source.users if user is not check)
    return value(source).dim() == 1 and value(source).stride(0) == 1 and all(user.target in _SIZES for user in others)


def run_bounds_checks(checks: Sequence[BoundsCheck], arguments: Sequence[Any]) -> Sequence[Any]:
    """The arguments, with repaired copies of each batch."""
    repaired = list(arguments)
    for handle, ids, offsets in checks:
        copies = owner_of(arguments[handle]).clamp_batch(arguments[ids], arguments[offsets], None)
        for index, copy in zip((ids, offsets), copies):
            repaired[index] = copy.to(arguments[index].dtype)
    return repaired
