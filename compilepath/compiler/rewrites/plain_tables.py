"""Routes `torch.nn`'s lookups through our kernels."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from compilepath._compat.compiler import source_name, stand_for
from compilepath._compat.operators import CHECKPOINT
from compilepath.compiler.nodes import with_inputs
from compilepath.compiler.rewrites.joined_lookups import in_groups
from compilepath.compiler.rewrites.penalties import PenaltyNodes, penalties_in_graph, replace_penalty
from compilepath.frontend.module_lookup import ModuleSpec
from compilepath.frontend.nn import tables as torch_tables
from compilepath.kernels.library import owner_of
from compilepath.optim.ops import sum_of_squares


class _Served(NamedTuple):
    """A weight that only lookups and penalties read."""

    position: int  # among the graph's inputs
    table: torch_tables.PlainTable
    aliases: list[fx.Node]
    lookups: list[fx.Node]
    penalties: list[PenaltyNodes]


def swap_in_handles(
    graph: fx.GraphModule, inputs: Sequence[Any], kernels: str, takes_penalties: bool
) -> Callable[[Sequence[Any]], list[Any]]:
    """Such weights leave the graph, and one handle stands for all those of a device.

    Returns the function that gives the graph's new inputs from its old ones.
    """
    by_device: dict[torch.device, list[_Served]] = defaultdict(list)
    for position, (node, weight) in enumerate(zip(graph.graph.find_nodes(op="placeholder"), inputs)):
        is_matrix = isinstance(weight, Tensor) and weight.dim() == 2
        if is_matrix and (served := _served(position, node, weight, kernels, takes_penalties)):
            by_device[weight.device].append(served)
    collections = [([each.position for each in own], tuple(each.table for each in own)) for own in by_device.values()]
    kept = sorted(set(range(len(inputs))).difference(*(positions[1:] for positions, _ in collections)))

    def swap(arguments: Sequence[Any]) -> list[Any]:
        swapped = list(arguments)
        for positions, tables in collections:
            lookup = torch_tables.lookup_of([arguments[each] for each in positions], kernels, tables)
            lookup.refresh()
            swapped[positions[0]] = lookup.handle
        return [swapped[position] for position in kept]

    handles, sites = dict(zip(kept, swap(inputs))), itertools.count(-1, -1)  # adapters count upwards
    for own in by_device.values():
        _replace(own, handles[own[0].position], sites)
    return swap if collections else list


def _served(position: int, node: fx.Node, weight: Tensor, kernels: str, takes_penalties: bool) -> _Served | None:
    aliases = list(_aliases(node))
    uses = [(user, alias) for alias in aliases for user in alias.users if user.target is not CHECKPOINT]
    penalties = penalties_in_graph(node, weight) if takes_penalties else {}
    if penalties and not any(_reaches_output(user) for user, _ in uses if user not in penalties):
        penalties = {}  # a sweep needs a lookup's gradient
    lookups = [use for use in uses if use[0] not in penalties]
    if isinstance(weight, nn.Parameter) and torch_tables.can_serve(lookups, weight, is_penalised=bool(penalties)):
        sparse = not penalties and all(torch_tables.arguments_of(user)["sparse"] for user, _ in lookups)
        table = torch_tables.PlainTable(source_name(node).removesuffix(".weight"), sparse)
        if not ModuleSpec(*torch_tables.PlainLookup([weight], kernels, [table]).spec).obstacle:
            return _Served(position, table, aliases, [user for user, _ in lookups], list(penalties.values()))
    torch_tables.densify_if_tied(uses)
    return None


def _replace(served: Sequence[_Served], handle: Tensor, sites: Iterator[int]) -> None:
    tables, placeholder = owner_of(handle).tables, served[0].aliases[0]
    table_of = {lookup: index for index, each in enumerate(served) for lookup in each.lookups}
    groups = in_groups(placeholder.graph, list(table_of))
    for index, each in enumerate(served):
        for penalty in each.penalties:
            weight = tables.weights[index]
            replace_penalty(penalty, weight, sum_of_squares, placeholder, index, weight.device, next(sites))
        for alias in each.aliases:
            stand_for(alias, handle)
        if index:
            each.aliases[0].replace_all_uses_with(placeholder)
            placeholder.graph.erase_node(each.aliases[0])
    for group in groups:
        torch_tables.replace([(lookup, table_of[lookup]) for lookup in group], tables, next(sites))


def _reaches_output(node: fx.Node) -> bool:
    return node in with_inputs([node.graph.output_node()])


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
