"""Joins neighbouring slices that are concatenated again, as models do with each key of a `KeyedTensor`."""

import operator
from typing import Any

import torch
from torch import fx

from compilepath._compat.compiler import was_written
from compilepath.compiler.nodes import calls_to


def join_slices(graph: fx.Graph) -> None:
    """Otherwise the graph, its backward pass and the compile time all grow with the number of features."""
    for node in calls_to(graph, torch.cat, torch.concat):
        pieces: Any = node.args[0] if node.args else None
        dim: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
        if not isinstance(pieces, list | tuple) or not isinstance(dim, int) or node.kwargs.keys() - {"dim"}:
            continue
        runs: list[tuple[fx.Node, tuple[fx.Node, int, int] | None, int]] = []
        for piece in pieces:
            span = _span(piece, dim)
            last = runs[-1][1] if runs else None
            if span and last and last[0] is span[0] and last[2] == span[1]:
                runs[-1] = (piece, (span[0], last[1], span[2]), runs[-1][2] + 1)
            else:
                runs.append((piece, span, 1))
        if len(runs) < len(pieces):
            with graph.inserting_before(node):
                node.update_arg(
                    0, [_narrow(graph, dim, *span) if span and count > 1 else piece for piece, span, count in runs]
                )


def _narrow(graph: fx.Graph, dim: int, source: fx.Node, start: int, end: int) -> fx.Node:
    size = source.meta["example_value"].size(dim)
    if start == 0 and isinstance(size, int) and end == size:
        return source
    node = graph.call_function(torch.narrow, (source, dim, start, end - start))
    node.meta["example_value"] = source.meta["example_value"].narrow(dim, start, end - start)
    return node


def _span(piece: Any, dim: int) -> tuple[fx.Node, int, int] | None:
    """The tensor that the piece is a fixed slice of along `dim`, and its bounds."""
    if piece.target is operator.getitem and getattr(piece.args[0], "target", None) in ("split", torch.split):
        split, index = piece.args
        given: Any = dict(zip(("source", "sizes", "dim"), split.args), **split.kwargs)
        sizes = given.get("sizes")
        if not isinstance(sizes, list | tuple) or not all(isinstance(each, int) for each in (*sizes, index)):
            return None
        start, length = sum(sizes[:index]), sizes[index]
    elif piece.target in ("narrow", torch.narrow):
        given = dict(zip(("source", "dim", "start", "length"), piece.args), **piece.kwargs)
        start, length = given.get("start"), given.get("length")
    else:
        return None
    along = given.get("dim", 0)
    if "source" not in given or not all(isinstance(each, int) for each in (start, length, along)) or start < 0:
        return None
    whole, part = (each.meta["example_value"] for each in (given["source"], piece))
    unchanged = whole.dim() == part.dim() and whole.requires_grad == part.requires_grad and not was_written(whole)
    return (given["source"], start, start + length) if unchanged and (along - dim) % whole.dim() == 0 else None
