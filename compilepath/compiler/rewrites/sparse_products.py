"""Finds the products of a fixed sparse matrix, such as a graph's adjacency, with a dense one."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from compilepath._compat.compiler import stand_for
from compilepath.dense.sparse_product import carrier_of, sparse_product

_PRODUCTS = (torch.sparse.mm, torch.mm, torch.spmm, torch.matmul, operator.matmul, "mm", "matmul")


def swap_in_matrices(graph: fx.Graph, inputs: Sequence[Any]) -> Callable[[Sequence[Any]], list[Any]]:
    """Inductor takes no sparse tensor, so a carrier stands for each. Returns the function that swaps the inputs."""
    positions = []
    for position, (node, matrix) in enumerate(zip(graph.find_nodes(op="placeholder"), inputs)):
        if not isinstance(matrix, Tensor) or matrix.layout == torch.strided:
            continue
        while moves := [
            user
            for user in node.users
            if user.meta.get("example_value") is node.meta["example_value"] and user.target == "to"
        ]:
            moves[0].replace_all_uses_with(node)
            graph.erase_node(moves[0])
        if all(_is_product(user, node) for user in node.users):
            for user in list(node.users):
                user.target, user.args = sparse_product, (*user.args, user.meta["example_value"].size(0), False)
                user.op = "call_function"
            stand_for(node, carrier_of(matrix))
            positions.append(position)

    def swap(arguments: Sequence[Any]) -> list[Any]:
        swapped = list(arguments)
        for position in positions:
            swapped[position] = carrier_of(swapped[position])
        return swapped

    return swap


def _is_product(user: fx.Node, matrix: fx.Node) -> bool:
    if user.target not in _PRODUCTS or user.kwargs or len(user.args) != 2 or user.args[0] is not matrix:
        return False
    sparse, dense, result = (each.meta["example_value"] for each in (*user.args, user))  # type: ignore[union-attr]
    is_plain = dense.layout == torch.strided and dense.dim() == 2 and isinstance(result.size(0), int)
    return is_plain and sparse.dtype == dense.dtype == result.dtype in (torch.float32, torch.float64)
