"""Finds the `nn.Embedding` lookups that one operator can serve. With one each, the calls cost more than the rows."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx
from torch.nn import functional

from compilepath._compat.compiler import is_plain_fake, was_written
from compilepath.frontend.nn.tables import arguments_of

# How models take one feature's ids from a batch. These can run earlier than they were written.
_PURE = {
    *(operator.getitem, operator.add, operator.sub, operator.mod),
    *("long", "int", "to", "size", "select", "view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous"),
}


def in_groups(graph: fx.Graph, lookups: Sequence[fx.Node]) -> list[list[fx.Node]]:
    """Moves the ids of each group ahead of its first lookup."""
    if graph.find_nodes(op="get_attr"):  # a region, such as a custom autograd function, hides where gradients go
        return [[lookup] for lookup in lookups]
    reached, groups = _gradient_sources(graph), []
    alike: dict[tuple[Any, ...], list[fx.Node]] = {}
    for lookup in sorted(lookups):
        kind = _kind(lookup, reached)
        if kind in alike and _move_before(arguments_of(lookup)["input"], alike[kind][0]):
            alike[kind].append(lookup)
        else:
            groups.append([lookup])
            if kind is not None:
                alike[kind] = groups[-1]
    return groups


def _kind(lookup: fx.Node, reached: dict[Any, list[int]]) -> tuple[Any, ...] | None:
    """Lookups get a gradient together, so they must feed the same results: Adam steps on zeros, and not on None."""
    given, rows = arguments_of(lookup), lookup.meta["example_value"]
    ids = given["input"].meta["example_value"]
    if lookup.target is not functional.embedding or given["max_norm"] is not None:
        return None
    if was_written(rows) or not is_plain_fake(ids):
        return None
    if rows.requires_grad and rows.grad_fn not in reached:  # an earlier rewrite has hidden what it feeds
        return None
    trains = given["weight"].meta["example_value"].requires_grad, rows.requires_grad
    return str(ids.numel()), ids.dtype, ids.device, rows.dtype, *trains, *reached.get(rows.grad_fn, ())


def _gradient_sources(graph: fx.Graph) -> dict[Any, list[int]]:
    """For each of autograd's nodes, the results that it gets a gradient from."""
    reached: dict[Any, list[int]] = defaultdict(list)
    for index, node in enumerate(graph.nodes):
        value = node.meta.get("example_value")
        is_result = not node.users or node.op == "placeholder" or graph.output_node() in node.users
        waiting = [value.grad_fn] if is_result and isinstance(value, Tensor) else []
        while waiting:
            if (function := waiting.pop()) is not None and reached[function][-1:] != [index]:
                reached[function].append(index)
                waiting += (each for each, _ in function.next_functions)
    return reached


def _move_before(node: fx.Node, anchor: fx.Node) -> bool:
    value = node.meta.get("example_value")
    if isinstance(value, Tensor) and (was_written(value) or (value.requires_grad and node > anchor)):
        return False
    if node < anchor:
        return True
    if node.target not in _PURE or not all(_move_before(each, anchor) for each in node.all_input_nodes):
        return False
    anchor.prepend(node)
    return True
