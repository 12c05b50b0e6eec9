"""One float32 GRU layer on a CPU, where torch's own runs a dozen operators for each step."""

from array import array
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from compilepath._compat.buffers import recycled
from compilepath.dense.launch import LAYER_TEMPLATES
from compilepath.dense.ops import layers
from compilepath.kernels.cpp.calls import address, plain_kernel, run
from compilepath.kernels.library import define, define_composite

_TEMPLATES = [Path(__file__).with_name(name) for name in (*LAYER_TEMPLATES, "functions.h", "gru.cpp")]


def _launch(name: str, own: tuple[Tensor | None, ...], *others: Tensor) -> None:
    """`own` are the tensors of a `Gru`. Those that the kernel writes are contiguous already."""
    *tensors, gates = (each if each is None else each.contiguous() for each in own)
    assert gates is not None
    described = array("q", (*gates.shape[:2], gates.size(2) // 4, *map(address, (*tensors, gates))))
    rest = [each.contiguous() for each in others]
    run(plain_kernel(name, len(rest) + 2, *_TEMPLATES), described.buffer_info()[0], *map(address, rest))


def _new_states(projected: Tensor, first: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    steps, (samples, width) = projected.size(0), first.shape
    return first.new_empty(steps + 1, samples, width), first.new_empty(steps, samples, 4 * width)


def _run_steps(projected: Tensor, first: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    if not len(projected):
        raise RuntimeError("a GRU needs a sequence of at least one step")
    states, gates = map(recycled, _new_states(projected, first))
    states[0] = first
    _launch("gru_forward", (weight, bias, states, gates), projected)
    return states, gates


def _new_gradients(grad: Tensor, weight: Tensor, states: Tensor, gates: Tensor) -> list[Tensor]:
    shapes = ((*gates.shape[:2], weight.size(0)), states.shape[1:], weight.shape, weight.shape[:1])
    return [recycled(grad.new_empty(shape)) for shape in shapes]


def _run_backward(grad: Tensor, weight: Tensor, states: Tensor, gates: Tensor) -> list[Tensor]:
    grads = _new_gradients(grad, weight, states, gates)
    _launch("gru_backward", (weight, None, states, gates), grad, *grads)
    return grads


# Gives the first state and each later one, and what the backward pass needs of the gates.
_steps = define(
    "gru_steps(Tensor projected, Tensor first, Tensor weight, Tensor? bias) -> (Tensor, Tensor)",
    _run_steps,
    _new_states,
)
_gradients = define(
    "gru_gradients(Tensor grad, Tensor weight, Tensor states, Tensor gates) -> Tensor[]", _run_backward, _new_gradients
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _projected, _first, weight, bias = inputs
    ctx.has_bias = bias is not None
    ctx.save_for_backward(weight, *output)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *grads, of_bias = _gradients(grad, *ctx.saved_tensors)
    return *grads, of_bias if ctx.has_bias else None


torch.library.register_autograd(_steps, _backward, setup_context=_save)


def _layer(given: list[Tensor], has_bias: bool) -> list[Tensor]:
    steps, firsts, *parameters = given
    outputs, lasts, count = [], [], 4 if has_bias else 2
    for direction in range(len(parameters) // count):
        own: list[Any] = parameters[direction * count : (direction + 1) * count]
        input_weight, weight, input_bias, bias = [*own, None, None][:4]
        projected = layers(steps.flip(0) if direction else steps, [input_weight], [input_bias], [0])
        states, _ = _steps(projected, firsts[direction], weight, bias)
        outputs.append(states[1:].flip(0) if direction else states[1:])
        lasts.append(states[-1])
    return [steps.new_empty(1), torch.cat(outputs, 2), torch.stack(lasts)]


# It takes and gives what `recurrent_layer` does.
gru_layer = define_composite("gru_layer(Tensor[] given, bool has_bias) -> Tensor[]", _layer)
