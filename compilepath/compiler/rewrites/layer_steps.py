"""Moves plain SGD into the backward kernel of linear layers, whose gradients are then never stored."""

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from compilepath.compiler.nodes import FLAG, arguments_of, calls_to, value
from compilepath.dense.ops import layer_gradients, layer_outputs, train_layers
from compilepath.kernels.library import CHECKS

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


class Descent(NamedTuple):
    """A parameter that only moves against its gradient, as it comes."""

    parameter: fx.Node
    offset: int  # of its coefficients


def fuse_layer_steps(
    graph: fx.Graph, descents: Mapping[fx.Node, Descent], coefficients: fx.Node, outputs: Sequence[Any]
) -> set[fx.Node]:
    """`descents` is by gradient. Returns the parameters that need no other update."""
    done: set[fx.Node] = set()
    shared = _sharing_memory(graph)
    node: Any
    for node in calls_to(graph, layer_gradients):
        grad, x, saved, weights, relus, (wants_x, *wanted) = node.args
        results = {user.args[1]: user for user in node.users}
        found = [descents.get(results.get(wants_x + index)) for index in range(2 * len(weights))]  # type: ignore[arg-type]
        forward = _readers(found[0].parameter) - {node} if found[0] else set()
        if not all(wanted) or len(forward) != 1 or not _are_all_of(found, next(iter(forward)), node, outputs):
            continue
        parameters = [[each.parameter for each in found[kind::2] if each] for kind in (0, 1)]
        if any(each in shared for kind in parameters for each in kind):
            continue
        offsets = [each.offset if each else -1 for each in found]
        with graph.inserting_before(node):
            valid = [graph.call_function(operator.getitem, (c, FLAG)) for c in calls_to(graph, *CHECKS) if c < node]
            step = graph.call_function(
                train_layers, (grad, x, saved, *parameters, relus, coefficients, offsets, bool(wants_x), valid)
            )
        if wants_x and 0 in results:
            # The node itself stays, since the tables' update will take it. The old call would read stepped weights.
            results[0].target, results[0].args = torch.ops.aten.alias.default, (step,)
        done.update(*parameters)
    return done


def _are_all_of(found: list[Descent | None], forward: Any, backward: fx.Node, outputs: Sequence[Any]) -> bool:
    """Whether these are the layers' weights and biases, every one, and nothing else reads them or their gradients."""
    if forward.target is not layer_outputs:
        return False
    layers, wants_x = arguments_of(forward), arguments_of(backward)["wanted"][0]
    given = [each for pair in zip(layers["weights"], layers["biases"]) for each in pair]
    parameters = [each and each.parameter for each in found]
    unread = all(not user.users or (user.args[1] == 0 and wants_x) for user in backward.users)
    return (
        unread
        and parameters == given
        and all(
            value(each).is_contiguous() and _readers(each) <= {forward, backward} and not _is_returned(each, outputs)
            for each in parameters
            if each
        )
    )


def _sharing_memory(graph: fx.Graph) -> set[fx.Node]:
    """Inputs that are views of one tensor. The rest of the backward pass may still read one through another."""
    by_storage = defaultdict(list)
    for node in graph.find_nodes(op="placeholder"):
        if isinstance(fake := node.meta.get("val"), torch.Tensor) and fake.layout == torch.strided:
            by_storage[id(fake.untyped_storage())].append((node, fake.untyped_storage()))
    return {node for views in by_storage.values() if len(views) > 1 for node, _ in views}


def _readers(node: fx.Node) -> set[fx.Node]:
    return {each for user in node.users for each in (_readers(user) if user.target in _ALIASES else [user])}


def _is_returned(node: fx.Node, outputs: Sequence[Any]) -> bool:
    return node in outputs or any(_is_returned(user, outputs) for user in node.users if user.target in _ALIASES)
