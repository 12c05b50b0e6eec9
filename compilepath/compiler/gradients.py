"""Extends the forward graph that Dynamo captured with its backward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, fx

from compilepath._compat import compiler
from compilepath._compat.autograd import is_random
from compilepath.compiler.nodes import calls_to, refuse_nested_tensors
from compilepath.embedding.ops.lookup import hand_over
from compilepath.kernels.library import owner_if_handle


@torch.compiler.allow_in_graph
def _loss_marker(loss: Tensor) -> Tensor:
    return loss.clone()


def loss_in(output: Any) -> Tensor | None:
    """The loss is the output, or its first element."""
    while not isinstance(output, Tensor):
        if isinstance(output, list | tuple) and len(output):
            output = output[0]
        elif isinstance(output, Mapping) and len(output):
            output = next(iter(output.values()))
        elif is_dataclass(output) and fields(output):
            output = getattr(output, fields(output)[0].name)
        else:
            return None
    return output


def mark_loss(output: Any) -> None:
    """Inside a trace: shows `trace_gradients` what to differentiate."""
    loss = loss_in(output)
    _loss_marker(torch.zeros(()) if loss is None else loss)


class NoLoss(Exception):
    """The model's output holds nothing to differentiate."""


@dataclass
class Gradients:
    """Positions are among the forward graph's inputs."""

    graph: fx.GraphModule  # takes those inputs, unless it is a backward pass alone
    fakes: list[Any]
    outputs: list[fx.Node]
    grads: dict[int, fx.Node]  # by the position of the input
    lookups: list[tuple[int, fx.Node]]  # each `hand_over`, with the position of its handle
    valid: fx.Node | None = None  # for a backward pass alone: the input that says the batch was valid
    after: Sequence[fx.Node] = ()  # and what must be computed before any parameter changes


def trace_gradients(forward: fx.GraphModule, inputs: Sequence[Any], loss_scale: float) -> Gradients:
    count = return_loss(forward)
    fakes = compiler.fake_inputs(inputs)
    sources = [index for index, value in enumerate(inputs) if isinstance(value, Tensor) and value.requires_grad]

    def joint(*arguments: Any) -> list[Any]:
        *outputs, loss = compiler.replay(forward, arguments)
        if loss.numel() != 1 or not loss.requires_grad:
            raise NoLoss
        # On a GPU the engine would use a thread of its own, which has none of the tracer's settings.
        with compiler.autocast_off(), torch.autograd.set_multithreading_enabled(False):
            seed = torch.full_like(loss, loss_scale)
            grads = torch.autograd.grad(loss, [arguments[index] for index in sources], seed, allow_unused=True)
        return [*(each.detach() if isinstance(each, Tensor) else each for each in outputs), *grads]

    graph = compiler.trace_to_aten(joint, fakes)
    graph.graph.set_codegen(fx.CodeGen())
    if any(is_random(node.target) and "recompute" in node.meta for node in graph.graph.nodes):
        for node in graph.graph.nodes:
            node.meta.pop("recompute", None)  # torch cannot draw a checkpoint's random numbers again, so keep them
    results: Any = graph.graph.output_node().args[0]
    placeholders = list(graph.graph.find_nodes(op="placeholder"))
    grads = {
        index: grad
        for index, grad in zip(sources, results[count:])
        if grad is not None and not owner_if_handle(inputs[index])
    }
    lookups = [(placeholders.index(origin(node.all_input_nodes[0])), node) for node in calls_to(graph.graph, hand_over)]
    return Gradients(graph, fakes, list(results[:count]), grads, lookups)


def return_loss(forward: fx.GraphModule) -> int:
    """Adds the marked loss to the outputs. Returns how many there were."""
    refuse_nested_tensors(forward)
    markers = calls_to(forward.graph, _loss_marker)
    output = forward.graph.output_node()
    outputs: Any = output.args[0]
    output.args = ((*outputs, markers[0].args[0]),)
    forward.graph.erase_node(markers[0])
    return len(outputs)


def origin(node: fx.Node) -> fx.Node:
    while node.op != "placeholder":
        node = node.all_input_nodes[0]  # a saved tensor comes back detached
    return node
