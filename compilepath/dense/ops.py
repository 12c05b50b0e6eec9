"""The operators for a model's dense layers on a CPU: runs of linear layers, and DLRM's pairwise products."""

from typing import Any

import torch
from torch import Tensor

from compilepath.dense import launch as dense
from compilepath.kernels.library import define, define_composite


def _fake_layers(x: Tensor, weights: list[Tensor], *rest: Any) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], weight.size(0))) for weight in weights]


def _fake_layer_gradients(
    grad: Tensor, x: Tensor, outputs: list[Tensor], weights: list[Tensor], relus: list[int], wanted: list[int]
) -> list[Tensor]:
    shapes = [shape for weight, own in zip(weights, wanted[1:]) if own for shape in (weight.shape, weight.shape[:1])]
    return [x.new_empty(shape) for shape in [x.shape] * wanted[0] + shapes]


layer_outputs = define(
    "layer_outputs(Tensor x, Tensor[] weights, Tensor?[] biases, int[] relus) -> Tensor[]", dense.layers, _fake_layers
)
layer_gradients = define(
    "layer_gradients(Tensor grad, Tensor x, Tensor[] outputs, Tensor[] weights, int[] relus, int[] wanted) -> Tensor[]",
    dense.layer_gradients,
    _fake_layer_gradients,
)
train_layers = define(
    "train_layers(Tensor grad, Tensor x, Tensor[] outputs, Tensor(a!)[] weights, Tensor(b!)[] biases, int[] relus, "
    "Tensor coefficients, int[] offsets, bool wants_x, Tensor[] valid) -> Tensor",
    dense.train_layers,
    lambda grad, x, outputs, weights, biases, relus, rates, offsets, wants_x, valid: x.new_empty(
        x.shape if wants_x else 0
    ),
)


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, relus: list[int], x: Tensor, *parameters: Any) -> Tensor:
        weights = parameters[::2]
        outputs = layer_outputs(x, weights, parameters[1::2], relus)
        ctx.relus = relus
        ctx.save_for_backward(x, *weights, *(outputs if relus[-1] else outputs[:-1]))
        return outputs[-1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, *saved), count, (_, of_x, *needed) = ctx.saved_tensors, len(ctx.relus), ctx.needs_input_grad
        by_layer = [int(weight or bias) for weight, bias in zip(needed[::2], needed[1::2])]
        grads = iter(layer_gradients(grad, x, saved[count:], saved[:count], ctx.relus, [int(of_x), *by_layer]))
        x_grad = next(grads) if of_x else None
        found = [next(grads) if wanted else None for wanted in by_layer for _ in range(2)]
        return None, x_grad, *(each if need else None for each, need in zip(found, needed))


layers = define_composite(
    "layers(Tensor x, Tensor[] weights, Tensor?[] biases, int[] relus) -> Tensor",
    lambda x, weights, biases, relus: _Layers.apply(
        relus, x, *(each for pair in zip(weights, biases) for each in pair)
    ),
)

# Equals `bmm(vectors, vectors.mT)[:, first, second]`.
pair_products = define(
    "pair_products(Tensor vectors, Tensor first, Tensor second) -> Tensor",
    dense.pair_products,
    lambda vectors, first, second: vectors.new_empty((vectors.size(0), first.size(0))),
)
pair_gradients = define(
    "pair_gradients(Tensor grad, Tensor vectors, Tensor first, Tensor second) -> Tensor",
    dense.pair_gradients,
    lambda grad, vectors, first, second: vectors.new_empty(vectors.shape),
)
torch.library.register_autograd(
    pair_products,
    lambda ctx, grad: (pair_gradients(grad, *ctx.saved_tensors), None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
