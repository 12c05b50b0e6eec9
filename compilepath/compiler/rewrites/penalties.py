"""Finds L2 penalties on whole tables, so that the tables need no dense gradient for them."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from compilepath.optim.ops import sum_of_squares

_SQUARES = ("square", torch.square)
_POWERS = ("pow", torch.pow, operator.pow)
_PRODUCTS = ("mul", torch.mul, operator.mul)
_SUMS, _MEANS = ("sum", torch.sum), ("mean", torch.mean)
_NORMS = {"norm": "p", torch.norm: "p", torch.linalg.vector_norm: "ord"}  # with the name of the order


class Penalty(NamedTuple):
    """`result` is a multiple of the sum of a table's squares, or the root of that sum."""

    steps: list[fx.Node]  # from the table's user to the result
    factor: Any = 1.0  # a number, or a node that gives one
    is_root: bool = False


def penalty_from(user: fx.Node, table: fx.Node) -> Penalty | None:
    if user.args[:1] != (table,):
        return None
    if user.target in _NORMS or user.target is torch.linalg.norm:
        return Penalty([user], is_root=True) if _is_whole_l2_norm(user) else None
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
    return Penalty([*steps, total], factor)


def replace_penalty(penalty: Penalty, handle: fx.Node, table: int, weight: Tensor, site: int) -> None:
    result = penalty.steps[-1]
    graph, example = result.graph, result.meta["example_value"]

    def call(target: Any, *arguments: Any) -> fx.Node:
        node = graph.call_function(target, arguments)
        node.meta["example_value"] = example
        return node

    with graph.inserting_before(result):
        total = call(sum_of_squares, handle, table, weight.device, site)
        if penalty.is_root:
            total = call(_root, total)
        else:
            total = call(operator.mul, total, penalty.factor)
            total = call(operator.truediv, total, math.prod(weight.shape)) if result.target in _MEANS else total
    result.replace_all_uses_with(total)
    for step in reversed(penalty.steps):
        graph.erase_node(step)


def _root(total: Tensor) -> Tensor:
    """As a norm's, its gradient at zero is zero."""
    return torch.where(total == 0, 0, torch.where(total == 0, 1, total).sqrt())


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _is_number(factor: object) -> bool:
    value = factor.meta.get("example_value") if isinstance(factor, fx.Node) else factor
    if isinstance(value, Tensor):
        return value.dim() == 0 and value.dtype == torch.float32
    return isinstance(value, int | float | torch.SymInt | torch.SymFloat)


def _is_whole_l2_norm(node: fx.Node) -> bool:
    """For `linalg.norm`, order 2 is the spectral norm."""
    orders: tuple[Any, ...] = (2, "fro") if node.target in _NORMS else (None, "fro")
    given = [*node.args[1:], *node.kwargs.values()]
    names_order = set(node.kwargs) <= {_NORMS.get(node.target, "ord")}
    return names_order and len(given) <= 1 and all(order in orders for order in given)
