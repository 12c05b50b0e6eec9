"""Routes `torch.nn`'s lookups through our kernels."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from compilepath._compat.compiler import source_name, stand_for
from compilepath._compat.operators import CHECKPOINT
from compilepath.compiler.rewrites.penalties import Penalty, penalty_from, replace_penalty
from compilepath.frontend.nn import tables as torch_tables


def swap_in_handles(
    graph: fx.GraphModule, inputs: Sequence[Any], kernels: str, takes_penalties: bool
) -> tuple[list[Any], dict[int, Callable[[Tensor], Tensor]]]:
    """A weight that only lookups and penalties read leaves the graph, and its handle takes its place among the inputs.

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
        penalties = _penalties(node, weight) if takes_penalties else {}
        lookups = [use for use in uses if use[0] not in penalties]
        if isinstance(weight, nn.Parameter) and torch_tables.can_serve(lookups, weight, is_penalised=bool(penalties)):
            sparse = not penalties and all(torch_tables.arguments_of(user)["sparse"] for user, _ in lookups)
            handle_of = functools.partial(_handle, kernels, source_name(node).removesuffix(".weight"), sparse)
            if (handle := handle_of(weight)) is not None:
                for penalty in penalties.values():
                    replace_penalty(penalty, node, weight, next(sites))
                for user, _ in lookups:
                    user.target, user.args = torch_tables.replacement(user, weight, next(sites))
                    user.kwargs = {}
                for alias in aliases:
                    stand_for(alias, handle)
                inputs[position], swaps[position] = handle, handle_of
                continue
        torch_tables.densify_if_tied(uses)
    return inputs, swaps  # type: ignore[return-value]


def _penalties(table: fx.Node, weight: Tensor) -> dict[fx.Node, Penalty]:
    """By the node that reads the table."""
    if weight.dtype != torch.float32 or not weight.requires_grad:
        return {}
    return {user: penalty for user in table.users if (penalty := penalty_from(user, table))}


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
