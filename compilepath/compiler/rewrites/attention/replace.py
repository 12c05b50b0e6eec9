"""Replaces one unpadding by its jagged form, or leaves the graph as it was and notes why."""

import contextlib
import functools
import operator
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from compilepath._compat import recording
from compilepath.compiler.nodes import example
from compilepath.compiler.rewrites.attention.cells import Cells
from compilepath.compiler.rewrites.attention.editor import Editor
from compilepath.compiler.rewrites.attention.histories import Pad, named_arguments
from compilepath.compiler.rewrites.attention.rows import Rows
from compilepath.compiler.rewrites.attention.sizes import Sizes
from compilepath.compiler.rewrites.attention.unpadding import Context, Unpadding
from compilepath.compiler.rewrites.attention.values import Obstacle, Values
from compilepath.errors import describe_failure, warn_slow


def try_replacing(node: fx.Node, unpadding: Unpadding, pad: Pad, kernels: str) -> bool:
    padded, editor = example(pad.node), Editor(node)
    modes = recording.modes_by_node(node.graph, padded.device.type)
    cells = Cells(Values(node.graph, modes, node), Sizes(pad.node))
    rows = functools.cache(lambda: Rows(editor, cells, pad, in_triton=padded.is_cuda or kernels == "triton"))
    result: Any = None
    unread: list[fx.Node] = []
    with recording.on_fakes(padded, modes[node]), _deep_recursion(node.graph):
        try:
            result = unpadding(Context(node, pad, cells, editor, rows))
            if result is not None and rows().products:
                result = _with_strides_of(node, result, editor)
                unread = _unread_without(node, rows(), editor, cells)
        except Obstacle as obstacle:
            node.meta["obstacle"] = str(obstacle)
        except Exception as error:
            node.meta["obstacle"] = describe_failure(error)
            warn_slow(f"an attention runs padded, because {describe_failure(error)}.", always=True)
        if not unread:
            editor.take_back()
            return False
        editor.erase(unread + _redirect_users(node, result, unread))
    for triangle in filter(None, cells.triangles.values()):
        triangle.guard()
    return True


@contextlib.contextmanager
def _deep_recursion(graph: fx.Graph) -> Iterator[None]:
    """A stack of padded layers is followed from end to end, and one node may be dozens of operations."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 20 * len(graph.nodes))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def _with_strides_of(node: fx.Node, result: fx.Node, editor: Editor) -> fx.Node:
    fake = example(node) if isinstance(example(node), Tensor) else example(node)[0]
    if list(map(str, fake.stride())) != list(map(str, example(result).stride())):
        result = editor.call(torch.ops.aten.copy.default, editor.empty_like(fake, node), result)
    result.meta["example_value"] = fake  # which knows whether it is written to later
    return result


def _unread_without(node: fx.Node, rows: Rows, editor: Editor, cells: Cells) -> list[fx.Node]:
    if not isinstance(example(node), Tensor) and any(user.target is not operator.getitem for user in node.users):
        raise Obstacle("the results of `dense_to_jagged` are passed on together")
    unread = editor.unread_without(node, cells.values.pure | {each.node for each in rows.dropouts})
    if any(each.node not in unread for each in (*rows.products, *rows.dropouts)):
        raise Obstacle("its padded scores, or its padded result, are also read elsewhere")
    return unread


def _redirect_users(node: fx.Node, result: fx.Node, unread: list[fx.Node]) -> list[fx.Node]:
    """Returns the nodes that took the results of `dense_to_jagged` apart. Its second is its own list of offsets."""
    if isinstance(example(node), Tensor):
        node.replace_all_uses_with(result)
        return []
    picks = [user for user in node.users if user not in unread]
    results: Any = result, named_arguments(node, ("dense", "x_offsets"))["x_offsets"]
    for pick in picks:
        for user in list(pick.users):
            user.replace_input_with(pick, results[pick.args[1]])
    return picks
