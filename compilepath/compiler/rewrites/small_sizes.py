"""Keeps a graph from serving a size of 0 or 1 at which one of its operations acts differently."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true
from torch.nn import functional

from compilepath._compat import shapes
from compilepath.compiler.nodes import is_ours, squeezed_sizes
from compilepath.embedding.indices import operation_name

# Eager leaves their running statistics alone when the batch is empty.
_NORMALISATIONS = {"batch_norm", "instance_norm", "group_norm"}
# These sum over a size or drop it, and are compiled rightly when it is 0.
_SAFE_WHEN_EMPTY = {
    *("sum", "mean", "any", "all", "matmul", "mm", "bmm", "linear", "einsum", "embedding_bag"),
    *("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits"),
    *("mse_loss", "l1_loss", "nll_loss"),
    *("view", "reshape", "flatten", "unflatten", "expand", "narrow", "split", "cat", "diff"),
    *("new_zeros", "new_ones", "new_full", "new_empty", "new_tensor", "to", "type_as"),
}


def guard_small_sizes(graph: fx.Graph) -> None:
    """Sizes are traced as if they were above 1, with no guard. That spares a compilation for most small batches.

    But `squeeze` changes shape at 1, and at 0 BatchNorm divides by it, `max` must raise and `pad` reads a null pointer.
    """
    for node in graph.nodes:
        if node.op in ("call_function", "call_method") and not is_ours(node):
            for condition in _assumptions(node):
                shapes.guard_or_fix_small_sizes(condition)
            if node.target is functional.batch_norm and statically_known_true(_tensors([node])[0].numel() == 0):
                given = inspect.signature(functional.batch_norm).bind(*node.args, **node.kwargs).arguments
                node.target, node.kwargs = _normalise_nothing, {}
                node.args = tuple(map(given.get, ("input", "weight", "bias")))


def _normalise_nothing(empty: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """As in eager, the parameters get gradients of zero."""
    return empty * (1 if weight is None else weight[0]) + (0 if bias is None else bias[0])


def _assumptions(node: fx.Node) -> Iterator[Any]:
    name, inputs, results = operation_name(node.target), _tensors(node.all_input_nodes), _tensors([node])
    if name == "squeeze":
        yield from (size != 1 for size in squeezed_sizes(node))
    elif results and name not in _SAFE_WHEN_EMPTY and not _only_slices(node):
        kept = set() if name in _NORMALISATIONS else {str(size) for each in results for size in each.shape}
        yield from (size >= 1 for each in inputs for size in each.shape if free_symbols(size) and str(size) not in kept)


def _only_slices(node: fx.Node) -> bool:
    if operation_name(node.target) != "getitem" or len(node.args) != 2:
        return False
    items = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
    return all(item is None or item is ... or isinstance(item, slice) for item in items)


def _tensors(nodes: list[fx.Node]) -> list[Tensor]:
    values = (node.meta.get("example_value") for node in nodes)
    flat = (each for value in values for each in (value if isinstance(value, tuple | list) else [value]))
    return [each for each in flat if isinstance(each, Tensor) and each.layout == torch.strided and not each.is_nested]
