"""Turns nested tensors of the jagged layout into values and offsets, which the other rewrites and Inductor take.

A node that gave a nested tensor gives its values instead. If one use has no such form, the graph stays as it is.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from compilepath._compat import nested
from compilepath._compat.nested import LONGEST, OFFSETS, VALUES
from compilepath.compiler.nodes import become, example
from compilepath.embedding.indices import operation_name
from compilepath.embedding.ops.jagged import pad_runs
from compilepath.frontend.nn.tables import arguments_of
from compilepath.kernels.library import define_composite

Parts = dict[str, fx.Node]  # what the nested tensors of one ragged size share
Edit = Callable[[Parts], None]

_ELEMENTWISE = {"add", "sub", "mul", "div", "truediv", "pow", "mod", "neg", "abs", "exp", "log", "log1p", "square"}
_ELEMENTWISE |= {"relu", "leaky_relu", "gelu", "silu", "tanh", "sigmoid", "dropout", "clamp"}
_ELEMENTWISE |= {"float", "long", "int", "to", "contiguous", "detach", "clone"}
_WITH_DIM = {"sum", "mean", "softmax", "cat", "squeeze", "unsqueeze"}


def swap_in_parts(graph: fx.Graph, inputs: Sequence[Any]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Returns the function that gives the graph's new inputs from its old ones."""
    placeholders = list(graph.find_nodes(op="placeholder"))
    ragged_sizes = [node for node, each in zip(placeholders, inputs) if nested.is_ragged_size(each)]
    touched = [node for node in graph.nodes if any(map(_is_nested, (node, *node.all_input_nodes)))]
    edits = {node: edit for node in touched if (edit := _edit_for(node))}
    if not edits or len(edits) < len(touched) or any(each.users for each in ragged_sizes):
        return lambda arguments: arguments

    by_size: dict[str, Parts] = defaultdict(dict)
    shared = {node: by_size[str(example(node).size(1))] for node in touched if _is_nested(node)}
    sources: list[tuple[int, str]] = []  # for each new input: the old one's position, and any part of it
    for position, node in enumerate(placeholders):
        if node in ragged_sizes:
            graph.erase_node(node)
        else:
            parts = _split_input(node, inputs[position], shared[node]) if node in shared else [""]
            sources += [(position, part) for part in parts]
    for node, edit in edits.items():
        edit(next(shared[each] for each in (*node.all_input_nodes, node) if each in shared))
        if _is_nested(node):
            node.meta["example_value"] = example(node).values()
    return lambda arguments: [getattr(arguments[at], part) if part else arguments[at] for at, part in sources]


def _split_input(node: fx.Node, tensor: Tensor, shared: Parts) -> list[str]:
    """The node takes the values. Inputs follow it for the shared parts that no earlier one brought."""
    fake, last = example(node), node
    added = [part for part in (OFFSETS, LONGEST) if part not in shared and getattr(fake, part) is not None]
    nested.stand_for_part(node, fake, tensor, VALUES)
    for part in added:
        with node.graph.inserting_after(last):
            last = shared[part] = node.graph.placeholder(node.name + part)
        nested.stand_for_part(last, fake, tensor, part)
    return [VALUES, *added]


def _is_nested(node: Any) -> bool:
    return getattr(example(node), "is_nested", False) is True


def _edit_for(node: fx.Node) -> Edit | None:
    if node.op == "output" or (_is_nested(node) and not nested.is_packed(example(node))):
        return None
    if node.op == "placeholder":
        return None if example(node).requires_grad else _keep
    if node.target is nested.FROM_JAGGED:
        return None if getattr(example(node), LONGEST) is not None else lambda parts: _unwrap(node, parts)
    if node.target in ("values", "offsets"):
        return lambda parts: become(node, _alias, node.args[0] if node.target == "values" else parts[OFFSETS])
    if node.target is functional.embedding_bag:
        given = arguments_of(node) | {"include_last_offset": True}
        return lambda parts: become(node, node.target, **given | {"offsets": parts[OFFSETS]})
    if operation_name(node.target) == "to_padded_tensor":
        return lambda parts: _pad(node, parts, *node.args, **node.kwargs)
    return _keep if _is_nested(node) and _acts_on_rows(node) else None


def _acts_on_rows(node: fx.Node) -> bool:
    """Whether it does to the values what it does to the nested tensor."""
    name, operands = operation_name(node.target), list(map(example, node.all_input_nodes))
    row_dims = min((each.dim() for each in operands if getattr(each, "is_nested", False)), default=0) - 2
    if name in _ELEMENTWISE:
        tensors = [each for each in operands if isinstance(each, Tensor)]
        return all(each.dim() == row_dims + 2 if each.is_nested else each.dim() <= row_dims for each in tensors)
    second: Any = (*node.args[1:], node.kwargs.get("dim"))[0]
    if name in _WITH_DIM:  # counted from the end, a dim is the same one of the values
        return isinstance(second, int) and -row_dims - (name == "unsqueeze") <= second < 0
    if name == "layer_norm":
        return isinstance(second, list | tuple) and len(second) <= row_dims
    return node.target is functional.embedding or (name == "linear" and row_dims > 0)


def _keep(parts: Parts) -> None:
    pass


def _unwrap(node: fx.Node, parts: Parts) -> None:
    parts.setdefault(OFFSETS, node.all_input_nodes[1])
    become(node, _alias, node.args[0])


def _pad(node: fx.Node, parts: Parts, input: Any, padding: Any, output_size: Any = None) -> None:
    """Unless it is given a size or knows the longest sequence, torch pads to the number of values."""
    if output_size is None:
        knows_longest = str(example(node).size(1)) != str(example(input).size(0))
        with node.graph.inserting_before(node):
            length = node.graph.call_method("size", (parts[LONGEST] if knows_longest else input, 0))
        length.meta["example_value"] = example(node).size(1)
    else:
        length = output_size[1]
    become(node, _pad_op, input, parts[OFFSETS], length, float(padding))


_alias = torch.ops.aten.alias.default
_pad_op = define_composite(
    "pad_nested(Tensor values, Tensor offsets, SymInt length, float padding) -> Tensor",
    lambda values, offsets, length, padding: pad_runs(values, offsets[:-1], offsets.diff(), length, padding),
)
