"""Finds pad, attend, unpad, and computes it on the real items alone where padding provably does not reach the result.

`unpadding` finds where padded rows are dropped. `rows` moves that point back through the graph, which `values` shows it
as ATen operations. At an attention, `scores` has `cells` express one weight, and `proof` examines that in the padding.
"""

import contextlib
import operator
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from compilepath._compat import recording
from compilepath._compat.compiler import is_plain_fake
from compilepath.compiler.nodes import users_line
from compilepath.compiler.rewrites.attention.cells import Cells
from compilepath.compiler.rewrites.attention.editor import Editor
from compilepath.compiler.rewrites.attention.histories import Pad, fbgemm_name, pad_at
from compilepath.compiler.rewrites.attention.rows import Rows
from compilepath.compiler.rewrites.attention.sizes import Sizes
from compilepath.compiler.rewrites.attention.unpadding import Context, Unpadding, unpadding_at
from compilepath.compiler.rewrites.attention.values import Obstacle, Values, example
from compilepath.embedding.indices import operation_name

_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")
_FUSED = ("scaled_dot_product_attention", "multi_head_attention_forward")
_NOT_UNPADDED = "its padded rows are not dropped by `dense_to_jagged`, or by a mask from the lengths that padded it"


class PaddedAttention(NamedTuple):
    line: str  # as `users_line` gives it
    obstacle: str


def attend_jagged(graph: fx.Graph, kernels: str) -> None:
    for node in reversed(list(graph.nodes)):  # the last unpadding may reach back through every layer
        unpadding = not recording.is_erased(node) and unpadding_at(node)
        if unpadding:
            pads = _pads_before_attention(node)
            any(_rewrite(node, unpadding, pad, kernels) for pad in pads)


def padded_attentions(graph: fx.Graph) -> Iterator[PaddedAttention]:
    """Those that `attend_jagged` has left as they were."""
    padded: dict[fx.Node, Pad] = {}
    for node in graph.nodes:
        pad = pad_at(node) or next((padded[each] for each in node.all_input_nodes if each in padded), None)
        if pad and fbgemm_name(node) != "dense_to_jagged":
            padded[node] = pad
            if _makes_scores(node, pad):
                yield PaddedAttention(users_line(node), _first_obstacle(node))


def _first_obstacle(scores: fx.Node) -> str:
    """What was found at the product with the values comes first. Other nodes only know that they were in the way."""
    reached = {scores}
    for node in scores.graph.nodes:
        if node is scores or reached.intersection(node.all_input_nodes):
            if "obstacle" in node.meta:
                return node.meta["obstacle"]
            if fbgemm_name(node) != "dense_to_jagged":
                reached.add(node)
    return _NOT_UNPADDED


def _makes_scores(node: fx.Node, pad: Pad) -> bool:
    name, fake = operation_name(node.target) if node.op.startswith("call") else "", example(node)
    length = str(example(pad.node).size(1))
    return name in _FUSED or (name in _PRODUCTS and [str(size) for size in fake.shape].count(length) >= 2)


def _pads_before_attention(node: fx.Node) -> list[Pad]:
    """One for each tensor of offsets or lengths, if an attention lies between them and the node."""
    pads: dict[fx.Node, Pad] = {}
    seen, waiting = set(), list(node.all_input_nodes)
    while waiting:
        if (each := waiting.pop()) not in seen:
            seen.add(each)
            if pad := pad_at(each):
                pads[each] = pad
            elif fbgemm_name(each) != "dense_to_jagged":
                waiting += each.all_input_nodes
    distinct = {pads[each].bounds: pads[each] for each in sorted(pads, reverse=True) if _is_served(example(each))}
    return [pad for pad in distinct.values() if any(_makes_scores(each, pad) for each in seen)]


def _is_served(padded: Tensor) -> bool:
    return is_plain_fake(padded) and padded.device.type in ("cpu", "cuda") and str(padded.size(1)) not in ("0", "1")


def _rewrite(node: fx.Node, unpadding: Unpadding, pad: Pad, kernels: str) -> bool:
    padded = example(pad.node)
    device, editor = padded.device.type, Editor(node)
    modes = recording.modes_by_node(node.graph, device)
    cells = Cells(Values(node.graph, modes, node), Sizes(*padded.shape[:2]))
    started: list[Rows] = []

    def start_rows() -> Rows:
        started.append(Rows(editor, cells, pad, in_triton=device == "cuda" or kernels == "triton"))
        return started[0]

    with recording.on_fakes(padded, modes[node]), _deep_recursion(node.graph):
        try:
            result = unpadding(Context(node, pad, cells, editor, start_rows))
            if result is not None and started[0].products:
                _replace(node, result, started[0], editor, cells)
                return True
        except Obstacle as obstacle:
            node.meta["obstacle"] = str(obstacle)
    editor.take_back()
    return False


@contextlib.contextmanager
def _deep_recursion(graph: fx.Graph) -> Iterator[None]:
    """A stack of padded layers is followed from end to end, and one node may be dozens of operations."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 20 * len(graph.nodes))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def _replace(node: fx.Node, result: fx.Node, rows: Rows, editor: Editor, cells: Cells) -> None:
    has_offsets_too = not isinstance(example(node), Tensor)
    fake = example(node)[0] if has_offsets_too else example(node)
    if has_offsets_too and any(user.target is not operator.getitem for user in node.users):
        raise Obstacle("the results of `dense_to_jagged` are passed on together")
    if list(map(str, fake.stride())) != list(map(str, example(result).stride())):
        result = editor.call(torch.ops.aten.copy.default, editor.empty_like(fake, node), result)
    unread = editor.unread_without(node, cells.values.pure | {each.node for each in rows.dropouts})
    if any(each.node not in unread for each in (*rows.products, *rows.dropouts)):
        raise Obstacle("its padded scores, or its padded result, are also read elsewhere")
    result.meta["example_value"] = fake  # which knows whether it is written to later
    if has_offsets_too:
        unread += _replace_results(node, result, unread)
    else:
        node.replace_all_uses_with(result)
    editor.erase(unread)
    for triangle in filter(None, cells.triangles.values()):
        triangle.guard()


def _replace_results(node: fx.Node, values: fx.Node, unread: list[fx.Node]) -> list[fx.Node]:
    """For `dense_to_jagged`, whose second result is its own list of offsets. Returns the nodes that picked them."""
    offsets: Any = node.args[1] if len(node.args) > 1 else node.kwargs["x_offsets"]
    picks = [user for user in node.users if user not in unread]
    for pick in picks:
        if pick.args[1] in (0, -2):
            pick.replace_all_uses_with(values)
        else:
            for user in list(pick.users):
                user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda each, pick=pick: offsets if each is pick else each)  # type: ignore[misc]
    return picks
