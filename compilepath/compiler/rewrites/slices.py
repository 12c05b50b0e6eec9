"""Joins neighbouring slices that are concatenated again, as models do with each key of a `KeyedTensor`."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from compilepath._compat.compiler import was_written
from compilepath.compiler.nodes import calls_to


class _Span(NamedTuple):
    source: fx.Node
    start: int
    end: int
    whole_piece: fx.Node | None  # the model's own node for it, unless several were joined


def join_slices(graph: fx.Graph) -> None:
    """Otherwise the graph, its backward pass and the compile time all grow with the number of features."""
    for node in calls_to(graph, torch.cat, torch.concat):
        pieces: Any = node.args[0] if node.args else None
        dim: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
        if not isinstance(pieces, list | tuple) or not isinstance(dim, int) or node.kwargs.keys() - {"dim"}:
            continue
        runs: list[fx.Node | _Span] = []
        for piece in pieces:
            span, last = _span(piece, dim), runs[-1] if runs else None
            if span and isinstance(last, _Span) and last.source is span.source and last.end == span.start:
                runs[-1] = last._replace(end=span.end, whole_piece=None)
            else:
                runs.append(span or piece)
        if len(runs) < len(pieces):
            with graph.inserting_before(node):
                node.update_arg(0, [_narrow(graph, dim, run) if isinstance(run, _Span) else run for run in runs])


def _narrow(graph: fx.Graph, dim: int, span: _Span) -> fx.Node:
    source, start, end, whole_piece = span
    if whole_piece is not None:
        return whole_piece
    size = source.meta["example_value"].size(dim)
    if start == 0 and isinstance(size, int) and end == size:
        return source
    node = graph.call_function(torch.narrow, (source, dim, start, end - start))
    node.meta["example_value"] = source.meta["example_value"].narrow(dim, start, end - start)
    return node


def _span(piece: Any, dim: int) -> _Span | None:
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
    is_along_dim = (along - dim) % whole.dim() == 0
    return _Span(given["source"], start, start + length, piece) if unchanged and is_along_dim else None
