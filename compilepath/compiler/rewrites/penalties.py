"""Finds L2 penalties on whole tables, so that the tables need no dense gradient for them."""

import math
import operator
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from compilepath._compat.compiler import stand_for
from compilepath._compat.tracing import fresh_number
from compilepath.compiler.nodes import arguments_of, calls_to, example, with_inputs
from compilepath.compiler.routes import Cause, Refusal, refuse
from compilepath.embedding.ops.lookup import pool
from compilepath.frontend.nn import tables as torch_tables
from compilepath.kernels.library import owner_if_handle, owner_of
from compilepath.optim.lazy_gradient import SumsOfSquares
from compilepath.optim.ops import sum_of_squares
from compilepath.optim.user_step import watch_optimizers

_SQUARES = ("square", torch.square)
_POWERS = ("pow", torch.pow, operator.pow)
_PRODUCTS = ("mul", torch.mul, operator.mul)
_SUMS, _MEANS = ("sum", torch.sum), ("mean", torch.mean)
_NORMS = {"norm": "p", torch.norm: "p", torch.linalg.vector_norm: "ord"}  # with the name of the order


class PenaltyRoute(Enum):
    """How a penalty's gradient reaches a table."""

    SWEPT = auto()  # the graph itself updates the table, before its weights can change in any other way
    LAZY = auto()  # in the user's backward pass, as part of a lazy gradient
    DENSE = auto()


class PenaltyNodes(NamedTuple):
    """`result` is a multiple of the sum of a table's squares, or the root of that sum."""

    steps: list[fx.Node]  # from the table's user to the result
    factor: Any = 1.0  # a number, or a node that gives one
    is_root: bool = False


def penalties_in_graph(table: fx.Node, weight: Tensor) -> dict[fx.Node, PenaltyNodes]:
    """By the node that reads the table."""
    if weight.dtype != torch.float32 or not weight.requires_grad:
        return {}
    return {user: penalty for user in table.users if (penalty := _penalty_from(user, table))}


def _penalty_from(user: fx.Node, table: fx.Node) -> PenaltyNodes | None:
    if user.args[:1] != (table,):
        return None
    if user.target in _NORMS or user.target is torch.linalg.norm:
        return PenaltyNodes([user], is_root=True) if _is_whole_l2_norm(user) else None
    others = user.args[1:]
    squares = user.target in _SQUARES or (user.target in _POWERS and others == (2,))
    if user.kwargs or not (squares or (user.target in _PRODUCTS and others == (table,))):
        return None
    steps = [user]
    factor: Any = 1.0
    if (product := _only_user(user)) and product.target in _PRODUCTS and not product.kwargs:
        factor = product.args[product.args[0] is user]
        if not _is_number(factor):
            return None
        steps.append(product)
    total = _only_user(steps[-1])
    if total is None or total.target not in (*_SUMS, *_MEANS) or len(total.args) > 1 or total.kwargs:
        return None
    return PenaltyNodes([*steps, total], factor)


def replace_penalty(penalty: PenaltyNodes, weight: Tensor, *squares: Any) -> None:
    """`squares` is the function that gives the sum of the table's squares, and its arguments."""
    result = penalty.steps[-1]
    graph = result.graph

    def call(target: Any, *arguments: Any) -> fx.Node:
        node = graph.call_function(target, arguments)
        node.meta["example_value"] = example(result)
        return node

    with graph.inserting_before(result):
        total = call(*squares)
        if penalty.is_root:
            total = call(_root, total)
        else:
            total = call(operator.mul, total, penalty.factor)
            total = call(operator.truediv, total, math.prod(weight.shape)) if result.target in _MEANS else total
    result.replace_all_uses_with(total)
    for step in reversed(penalty.steps):
        graph.erase_node(step)


def swap_out_penalised(graph: fx.Graph, inputs: Sequence[Any]) -> Callable[[Sequence[Any]], list[Any]]:
    """A collection's table that the graph reads only for penalties leaves its inputs. The handle stands for it.

    Returns the function that gives the graph's new inputs from its old ones.
    """
    placeholders, needed = list(graph.find_nodes(op="placeholder")), with_inputs([graph.output_node()])
    pooled = {arguments_of(each)["tables"] for each in calls_to(graph, pool) if each in needed and _pools_all(each)}
    places = {
        id(weight): (position, index)
        for position, node in enumerate(placeholders)
        if node in pooled and (lookup := owner_if_handle(inputs[position])) and lookup.tables.own_update is None
        for index, weight in enumerate(lookup.tables.weights)
        if id(weight) in lookup.tables.uses and weight.dim() == 2
    }
    removed: dict[int, tuple[int, int]] = {}
    for position, (node, weight) in enumerate(zip(placeholders, inputs)):
        if id(weight) in places and len(penalties := penalties_in_graph(node, weight)) == len(node.users):
            handle, index = removed[position] = places[id(weight)]
            for penalty in penalties.values():
                site = fresh_number()
                replace_penalty(penalty, weight, sum_of_squares, placeholders[handle], index, weight.device, site)
            graph.erase_node(node)

    def swap(arguments: Sequence[Any]) -> list[Any]:
        for position, (handle, index) in removed.items():
            if arguments[position] is not owner_of(arguments[handle]).tables.weights[index]:
                refuse(Refusal(Cause.OUTDATED, "a penalty is now on another tensor"))
        return [each for position, each in enumerate(arguments) if position not in removed]

    return swap if removed else list


def _pools_all(lookup: fx.Node) -> bool:
    """Then each table gets a lookup's gradient, which a sweep needs."""
    return not arguments_of(lookup)["features"]


def swap_in_sums(graph: fx.Graph, inputs: Sequence[Any]) -> Callable[[Sequence[Any]], list[Any]]:
    """For a graph whose backward pass the user runs. Its tables' sums of squares become one more input, last.

    Returns the function that gives the graph's new inputs from its old ones.
    """
    placeholders = graph.find_nodes(op="placeholder")
    found = {at: each for at, node in enumerate(placeholders) if (each := _sole_penalties(node, inputs[at]))}
    if len({inputs[position].device for position in found}) != 1:
        return list
    with graph.inserting_after(placeholders[-1]):
        sums = graph.placeholder("sums_of_squares")
    stand_for(sums, inputs[next(iter(found))].new_empty(len(found), requires_grad=True))
    for index, (position, penalties) in enumerate(found.items()):
        torch_tables.densify_if_tied([(user, placeholders[position]) for user in placeholders[position].users])
        for penalty in penalties:
            replace_penalty(penalty, inputs[position], operator.getitem, sums, index)
    watch_optimizers()

    @torch.enable_grad()
    def swap(arguments: Sequence[Any]) -> list[Any]:
        return [*arguments, SumsOfSquares.apply(*(arguments[position] for position in found))]

    return swap


def _sole_penalties(table: fx.Node, weight: Any) -> list[PenaltyNodes]:
    """None if anything but a lookup also reads the table, and so gives it a dense gradient or may write to it."""
    if type(weight) is not nn.Parameter or weight.dim() != 2 or weight.is_sparse or not weight.is_contiguous():
        return []
    penalties = penalties_in_graph(table, weight)
    lookups = [(user, table) for user in table.users if user not in penalties]
    if not all(example(user).requires_grad for user in penalties):
        return []
    return list(penalties.values()) if not lookups or torch_tables.can_serve(lookups, weight, is_penalised=True) else []


def _root(total: Tensor) -> Tensor:
    """As a norm's, its gradient at zero is zero."""
    return torch.where(total == 0, 0, torch.where(total == 0, 1, total).sqrt())


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _is_number(factor: object) -> bool:
    value = example(factor)
    if isinstance(value, Tensor):
        return value.dim() == 0 and value.dtype == torch.float32
    return isinstance(value, int | float | torch.SymInt | torch.SymFloat)


def _is_whole_l2_norm(node: fx.Node) -> bool:
    """For `linalg.norm`, order 2 is the spectral norm."""
    orders: tuple[Any, ...] = (2, "fro") if node.target in _NORMS else (None, "fro")
    given = [*node.args[1:], *node.kwargs.values()]
    names_order = set(node.kwargs) <= {_NORMS.get(node.target, "ord")}
    return names_order and len(given) <= 1 and all(order in orders for order in given)
