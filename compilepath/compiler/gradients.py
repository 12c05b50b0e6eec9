"""Gives the ATen graph of a step's gradients: from Dynamo's forward graph, or from compiled autograd's backward one."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from compilepath._compat import compiler
from compilepath._compat.autograd import is_random
from compilepath.compiler.nodes import arguments_of, calls_to, refuse_nested_tensors
from compilepath.embedding.ops.fbgemm import fbgemm_backward
from compilepath.embedding.ops.lookup import hand_over
from compilepath.kernels.library import owner_if_handle, owner_of
from compilepath.optim.ops import hand_over_penalty

_TORCHS_LOOKUPS = (functional.embedding, functional.embedding_bag, torch.embedding, torch.index_select, "index_select")


@torch.compiler.allow_in_graph
def mark_gradients(valid: Tensor, chain: Tensor, *grads: Tensor | None) -> Tensor:
    """Inside the trace of a backward pass. `chain` is the handle that its last hook returned."""
    return valid.clone()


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


def mark_loss(output: Any, factor: Tensor | None = None) -> None:
    """Inside a trace: shows `trace_gradients` what to differentiate."""
    loss = loss_in(output)
    _loss_marker(torch.zeros(()) if loss is None else loss if factor is None else loss * factor)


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
    trainable: Mapping[int, bool] = field(default_factory=dict)  # see `trainable_inputs`
    valid: fx.Node | None = None  # for a backward pass alone: the input that says the batch was valid
    after: Sequence[fx.Node] = ()  # and what must be computed before any parameter changes

    def penalties(self) -> list[tuple[int, fx.Node]]:
        """Each `hand_over_penalty`, with the position of its handle."""
        return [(_handle_of(node), node) for node in calls_to(self.graph.graph, hand_over_penalty)]


def trace_gradients(forward: fx.GraphModule, inputs: Sequence[Any], loss_scale: float) -> Gradients:
    count = return_loss(forward)
    fakes = compiler.fake_inputs(inputs)
    sources = trainable_inputs(forward, inputs)

    def joint(*arguments: Any) -> list[Any]:
        *outputs, loss = compiler.replay(forward, arguments)
        if loss.numel() != 1 or not loss.requires_grad:
            raise NoLoss
        # On a GPU the engine would use a thread of its own, which has none of the tracer's settings.
        with compiler.autocast_off(), torch.autograd.set_multithreading_enabled(False):
            seed = torch.full_like(loss, loss_scale)
            with torch.autograd.set_detect_anomaly(False):  # there are no values to check
                grads = torch.autograd.grad(loss, [arguments[index] for index in sources], seed, allow_unused=True)
        return [*(each.detach() if isinstance(each, Tensor) else each for each in outputs), *grads]

    graph = compiler.trace_to_aten(joint, fakes)
    graph.graph.set_codegen(fx.CodeGen())
    if any(is_random(node.target) and "recompute" in node.meta for node in graph.graph.nodes):
        for node in graph.graph.nodes:
            node.meta.pop("recompute", None)  # torch cannot draw a checkpoint's random numbers again, so keep them
    results: Any = graph.graph.output_node().args[0]
    lookups = [(_handle_of(node), node) for node in calls_to(graph.graph, hand_over)]
    return Gradients(graph, fakes, list(results[:count]), _found(sources, results[count:], inputs), lookups, sources)


def gradients_of_backward(
    traced: fx.GraphModule, arguments: Sequence[Any], inputs: Sequence[Any], trainable: Mapping[int, bool]
) -> Gradients:
    """From a backward pass alone, which takes `arguments` and ends in `mark_gradients`."""
    (marker,) = calls_to(traced.graph, mark_gradients)
    output: Any = traced.graph.output_node()
    count = len(output.args[0])
    output.args = ((*output.args[0], *marker.args),)
    traced.graph.erase_node(marker)
    fakes = compiler.fake_inputs(arguments)
    graph = compiler.trace_to_aten(lambda *each: compiler.replay(traced, each), fakes)
    graph.graph.set_codegen(fx.CodeGen())

    results: Any = graph.graph.output_node().args[0]
    valid, chain, *found = results[count:]
    grads, positions = _found(trainable, found, inputs), {id(value): at for at, value in enumerate(inputs)}
    lookups = [
        (positions[id(owner_of(arguments[_handle_of(node)]).handle)], node) for node in calls_to(graph.graph, hand_over)
    ]
    of_tables = [arguments_of(node)["grad"] for node in calls_to(graph.graph, hand_over, fbgemm_backward)]
    after = [chain, *grads.values(), *of_tables]
    return Gradients(graph, fakes, list(results[:count]), grads, lookups, trainable, valid, after)


def trainable_inputs(forward: fx.GraphModule, inputs: Sequence[Any]) -> dict[int, bool]:
    """By the position of each input that requires a gradient, whether torch's own operators look up its rows."""
    return {
        position: value.dim() == 2 and any(looks_up_rows(user, node) for user in node.users)
        for position, (node, value) in enumerate(zip(forward.graph.find_nodes(op="placeholder"), inputs))
        if isinstance(value, Tensor) and value.requires_grad
    }


def looks_up_rows(user: fx.Node, table: fx.Node) -> bool:
    if user.target is operator.getitem and user.args[0] is table and isinstance(user.args[1], fx.Node):
        return isinstance(user.args[1].meta.get("example_value"), Tensor)
    return user.target in _TORCHS_LOOKUPS


def _found(positions: Iterable[int], grads: Sequence[fx.Node | None], inputs: Sequence[Any]) -> dict[int, fx.Node]:
    return {at: grad for at, grad in zip(positions, grads) if grad is not None and not owner_if_handle(inputs[at])}


def _handle_of(lookup: fx.Node) -> int:
    return list(lookup.graph.find_nodes(op="placeholder")).index(origin(lookup.all_input_nodes[0]))


def differentiate_loss_alone(forward: fx.GraphModule) -> None:
    """Detaches the outputs, and adds the loss after them."""
    return_loss(forward)
    output: Any = forward.graph.output_node()
    *outputs, loss = output.args[0]
    if loss.meta["example_value"].numel() != 1 or not loss.meta["example_value"].requires_grad:
        raise NoLoss
    with forward.graph.inserting_before(output):
        output.args = ((*map(_detached, outputs), loss),)
    forward.recompile()


def _detached(node: fx.Node) -> fx.Node:
    if not getattr(node.meta.get("example_value"), "requires_grad", False):
        return node
    detached = node.graph.call_method("detach", (node,))
    detached.meta["example_value"] = node.meta["example_value"].detach()
    return detached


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
