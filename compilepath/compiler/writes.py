"""Finds the writes in Dynamo's graph that a tensor's version does not count, so that `was_written` knows of them."""

from collections.abc import Iterator

import torch
from torch import fx

from compilepath._compat.compiler import is_plain_fake, mark_written, was_written
from compilepath._compat.operators import written_by
from compilepath._compat.recording import storage_of
from compilepath.compiler.nodes import example, is_trained
from compilepath.embedding.indices import operation_name


def note_hidden_writes(graph: fx.Graph) -> None:
    """`.data` has a version of its own, so whatever shares memory with a written tensor is written."""
    for node in graph.nodes:
        for each in _written_quietly(node):
            mark_written(example(each))
    tensors = [each for each in map(example, graph.nodes) if is_plain_fake(each) and each.layout is torch.strided]
    written = {storage_of(each) for each in tensors if was_written(each)}
    for each in tensors:
        if storage_of(each) in written:
            mark_written(each)


def _written_quietly(node: fx.Node) -> Iterator[fx.node.Argument]:
    name = operation_name(node.target) if node.op.startswith("call") else ""
    if name == "set":  # `x.data = y`
        yield node.args[0]
    elif "batch_norm" in name or "instance_norm" in name:  # the running statistics
        yield from (each for each in node.all_input_nodes[1:] if not is_trained(each))
    else:  # a custom operator may not count its writes
        yield from written_by(node)
