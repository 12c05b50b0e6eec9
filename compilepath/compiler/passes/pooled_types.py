"""Has a lookup write its rows in the half-precision type that the next layer takes, as under autocast."""

from typing import Any

import torch
from torch import fx

from compilepath._compat.compiler import fake_mode_of
from compilepath.compiler.nodes import arguments_of, calls_to, set_arguments, value
from compilepath.embedding.ops.lookup import pool

aten = torch.ops.aten
_CONVERT = torch.ops.prims.convert_element_type.default
# Rounding gives the same before these as after them.
_MOVES = (
    *(aten.view.default, aten.reshape.default, aten.permute.default, aten.expand.default, aten.clone.default),
    *(aten.cat.default, aten.slice.Tensor, aten.select.int, aten.unsqueeze.default, aten.squeeze.dim),
)


def narrow_pooled_rows(graph: fx.Graph) -> None:
    for node in calls_to(graph, pool):
        types = _types_read(node)
        if types not in ({torch.bfloat16}, {torch.float16}):
            continue
        wide, readers = value(node), [user for user in node.users if _reads(user, node)]
        with fake_mode_of([wide]):
            node.meta["val"] = wide.to(*types)
        node.meta.pop("tensor_meta", None)
        set_arguments(node, dtype=types.pop())
        with graph.inserting_after(node):
            widened = graph.call_function(_CONVERT, (node, wide.dtype))
        widened.meta["val"] = wide
        for reader in readers:
            if reader.target is _CONVERT:
                reader.replace_all_uses_with(node)
            else:
                reader.replace_input_with(node, widened)


def _types_read(node: fx.Node) -> set[Any]:
    """The types that its elements are converted to before anything computes with them."""
    types: set[Any] = set()
    for user in (user for user in node.users if _reads(user, node)):
        if user.target in _MOVES:
            types |= _types_read(user)
        else:
            types.add(user.args[1] if user.target is _CONVERT else torch.float32)
    return types


def _reads(user: fx.Node, node: fx.Node) -> bool:
    """Our updates name a lookup in `after` only to wait for it."""
    is_wrapped = getattr(user.target, "namespace", "") == "higher_order" and user.args  # as one that writes is
    operator = user.args[0] if is_wrapped else user.target
    if getattr(operator, "namespace", "") == "compilepath":
        read: list[fx.Node] = []
        given = arguments_of(user) if operator is user.target else user.kwargs
        fx.node.map_arg([each for name, each in given.items() if name != "after"], read.append)
        return node in read
    return user.target is not aten.sym_size.int
