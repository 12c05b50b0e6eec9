"""Routes `torch.nn`'s lookups through our kernels."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, fx, nn

from compilepath._compat.compiler import source_name, stand_for
from compilepath._compat.operators import CHECKPOINT
from compilepath.frontend.nn import tables as torch_tables


def swap_in_handles(
    graph: fx.GraphModule, inputs: Sequence[Any], kernels: str
) -> tuple[list[Any], dict[int, Callable[[Tensor], Tensor]]]:
    """A weight that only lookups read leaves the graph, and its handle takes its place among the inputs.

    Returns the new inputs, and by position, how to get the handle from the weight on each call.
    """
    inputs, swaps = list(inputs), {}
    sites = itertools.count(-1, -1)  # adapters count upwards
    for position, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        weight = inputs[position]
        if not isinstance(weight, Tensor) or weight.dim() != 2:
            continue
        aliases = list(_aliases(node))
        uses = [(user, alias) for alias in aliases for user in alias.users if user.target is not CHECKPOINT]
        if isinstance(weight, nn.Parameter) and torch_tables.can_serve(uses, weight):
            sparse = all(torch_tables.arguments_of(user)["sparse"] for user, _ in uses)
            handle_of = functools.partial(_handle, kernels, source_name(node).removesuffix(".weight"), sparse)
            if (handle := handle_of(weight)) is not None:
                for user, _ in uses:
                    user.target, user.args = torch_tables.replacement(user, weight, next(sites))
                    user.kwargs = {}
                for alias in aliases:
                    stand_for(alias, handle)
                inputs[position], swaps[position] = handle, handle_of
                continue
        torch_tables.densify_if_tied(uses)
    return inputs, swaps  # type: ignore[return-value]


def _aliases(placeholder: fx.Node) -> Iterator[fx.Node]:
    """The input itself, and what stands for it inside each checkpointed region."""
    yield placeholder
    for user in placeholder.users:
        if user.target is CHECKPOINT:
            region = getattr(user.graph.owning_module, str(user.all_input_nodes[0].target))
            inner = region.graph.find_nodes(op="placeholder")
            for given, alias in zip(user.args[1:], inner):
                if given is placeholder:
                    yield from _aliases(alias)


def _handle(kernels: str, name: str, sparse: bool, weight: Tensor) -> Tensor | None:
    lookup = torch_tables.lookup_of(weight, kernels, name, sparse)
    return None if lookup.spec[0] else lookup.handle
