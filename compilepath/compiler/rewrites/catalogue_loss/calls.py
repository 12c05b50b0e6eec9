"""Reads and edits the calls in Dynamo's graph."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from compilepath._compat.compiler import is_plain_fake, was_written
from compilepath.compiler.nodes import example

_KNOWN_MODULES = {
    each.__module__
    for each in (torch.matmul, torch.einsum, functional.linear, functional.log_softmax, torch.ops.aten.mT, operator.add)
}


def name_of(node: fx.Node) -> str:
    """The name of torch's function or method, or of Python's operator. A user's own function has none."""
    target: Any = node.target
    if node.op != "call_function":
        return target if node.op == "call_method" else ""
    if target is getattr:
        return str(node.args[1])
    return target.__name__.partition(".")[0] if getattr(target, "__module__", None) in _KNOWN_MODULES else ""


def is_tensor(argument: Any) -> bool:
    value = example(argument)
    return is_plain_fake(value) and value.layout == torch.strided and not value.is_nested


def are_alike(first: Any, second: Any) -> bool:
    """Whether both are plain tensors, of one type and on one device."""
    if not (is_tensor(first) and is_tensor(second)):
        return False
    return (example(first).dtype, example(first).device) == (example(second).dtype, example(second).device)


def have_one_shape(first: Any, second: Any) -> bool:
    shapes = example(first).shape, example(second).shape
    return len(shapes[0]) == len(shapes[1]) and all(statically_known_true(a == b) for a, b in zip(*shapes))


def needs_gradient(argument: Any) -> bool:
    return isinstance(example(argument), Tensor) and example(argument).requires_grad


def passes_gradients(node: fx.Node) -> bool:
    """False for a call under `no_grad` that cuts a gradient off."""
    return needs_gradient(node) == any(map(needs_gradient, node.all_input_nodes))


def snapshot(tensor: Any) -> Any:
    """What to read later, to get the tensor as it is at the graph's insertion point."""
    return tensor.graph.call_method("clone", (tensor,)) if tensor and was_written(example(tensor)) else tensor
