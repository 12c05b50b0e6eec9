"""Finds the writes in Dynamo's graph that a tensor's version does not count, so that `was_written` knows of them."""

from collections.abc import Iterator

import torch
from torch import Tensor, fx

from compilepath._compat.compiler import is_plain_fake, mark_written, was_written, writes_in_place
from compilepath._compat.operators import written_arguments
from compilepath._compat.recording import storage_of
from compilepath.compiler.nodes import arguments_of, example
from compilepath.embedding.indices import operation_name


def note_hidden_writes(graph: fx.Graph) -> None:
    """`.data` has a version of its own, so whatever shares memory with a written tensor is written."""
    for node in graph.nodes:
        fx.map_arg(list(_written_quietly(node)), lambda each: mark_written(example(each)))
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
        yield from (each for each in node.all_input_nodes[1:] if not _is_trained(each))
    elif writes_in_place(node):  # a custom operator
        yield from map(arguments_of(node).get, written_arguments(node.target))


def _is_trained(node: fx.Node) -> bool:
    return isinstance(value := example(node), Tensor) and value.requires_grad
