"""Takes operators off the ids of plain lookups. In the bare program, each costs microseconds."""

import sys
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx

from compilepath._compat.operators import written_by
from compilepath.compiler.nodes import call

aten = torch.ops.aten
_OR = aten.__or__.Tensor


def trim(graph: fx.Graph) -> None:
    written = (each.meta.get("val") for node in graph.nodes for each in written_by(node))
    if all(isinstance(each, Tensor) and each.is_floating_point() for each in written):  # so no id ever changes
        _share_columns(graph)
        _join_checks(graph)
        graph.eliminate_dead_code()


def _share_columns(graph: fx.Graph) -> None:
    """A trace of `ids[:, i]` begins with a slice of everything, and several tables often read one column."""
    first: dict[Any, fx.Node] = {}
    for node in list(graph.nodes):
        if node.target is aten.slice.Tensor and node.args[2:] in ((), (0, sys.maxsize)) and not node.kwargs:
            node.replace_all_uses_with(node.args[0], lambda user: user.target is aten.select.int)
        elif node.target in (aten.select.int, aten.clamp.default) and not node.meta["val"].is_floating_point():
            same = first.setdefault((node.target, node.args, *node.kwargs.items()), node)
            if same is not node:
                node.replace_all_uses_with(same, lambda user: user.op != "output")


def _join_checks(graph: fx.Graph) -> None:
    """`(a != b).any() | (c != d).any()` becomes `(cat([a, c]) != cat([b, d])).any()`, at the place of the last `|`."""
    ors = graph.find_nodes(op="call_function", target=_OR)
    for root in [node for node in ors if all(user.target is not _OR for user in node.users)]:
        alike: dict[Any, list[Any]] = defaultdict(list)
        for flag in _flags(root):
            alike[_kind(flag)].append(flag)
        flags = alike.pop(None, [])
        if root.meta["val"].dim() or all(len(each) == 1 for each in alike.values()):
            continue
        with graph.inserting_before(root):
            for group in alike.values():
                pairs = dict.fromkeys(flag.args[0].args for flag in group)
                sides = [_call(graph, aten.cat.default, list(side)) for side in zip(*pairs)]
                flags.append(_call(graph, aten.any.default, _call(graph, aten.ne.Tensor, *sides)))
            joined = flags[0]
            for flag in flags[1:]:
                joined = _call(graph, _OR, joined, flag)
        root.replace_all_uses_with(joined)


def _flags(root: fx.Node) -> list[Any]:
    flags, waiting = [], [root]
    while waiting:
        node = waiting.pop()
        if node.target is _OR:
            waiting += node.all_input_nodes
        else:
            flags.append(node)
    return flags


def _kind(flag: Any) -> tuple[Any, ...] | None:
    """Equal for the comparisons of ids with their clamped copies that can be concatenated."""
    if flag.target is not aten.any.default or flag.args[0].target is not aten.ne.Tensor:
        return None
    ids, clamped = flag.args[0].args
    if getattr(clamped, "target", None) is not aten.clamp.default or clamped.args[0] is not ids:
        return None
    value = ids.meta["val"]
    return (
        (value.dtype, value.device, *map(str, value.shape[1:]))
        if value.dim() and not value.is_floating_point()
        else None
    )


def _call(graph: fx.Graph, target: Any, *args: Any) -> fx.Node:
    node = call(graph, target, *args)
    first = node.all_input_nodes[0].meta
    node.meta |= {key: first[key] for key in ("nn_module_stack", "stack_trace") if key in first}
    return node
