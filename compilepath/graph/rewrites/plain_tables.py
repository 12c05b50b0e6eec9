"""Routes `torch.nn`'s lookups through our kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx, nn

from compilepath._compat.compiler import source_name, stand_for
from compilepath.adapters import torch_tables


def swap_in_handles(
    graph: fx.GraphModule, inputs: Sequence[Any], kernels: str
) -> tuple[list[Any], dict[int, Callable[[Tensor], Tensor]]]:
    """A weight that only lookups read leaves the graph, and its handle takes its place among the inputs.

    Returns the new inputs, and by position, how to get the handle from the weight on each call.
    """
    inputs, swaps = list(inputs), {}
    sites = {node: -index for index, node in enumerate(graph.graph.nodes)}  # adapters count upwards
    for position, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        weight, lookups = inputs[position], {user: torch_tables.arguments_of(user) for user in node.users}
        served = [given for given in lookups.values() if given and given["weight"] is node]
        if served and len(served) == len(lookups) and isinstance(weight, nn.Parameter) and weight.dim() == 2:
            sparse = all(given["sparse"] for given in served)
            handle_of = functools.partial(_handle, kernels, source_name(node).removesuffix(".weight"), sparse)
            if (handle := handle_of(weight)) is not None:
                for user in lookups:
                    user.target, user.args = torch_tables.replacement(user, weight, sites[user])
                    user.kwargs = {}
                inputs[position], swaps[position] = stand_for(node, handle), handle_of
        else:
            torch_tables.densify_if_tied(node)
    return inputs, swaps  # type: ignore[return-value]


def _handle(kernels: str, name: str, sparse: bool, weight: Tensor) -> Tensor | None:
    lookup = torch_tables.lookup_of(weight, kernels, name, sparse)
    return None if lookup.form[0] else lookup.handle
