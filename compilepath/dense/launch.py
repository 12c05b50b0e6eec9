"""Calls the CPU kernels for a model's dense layers. All tensors are float32."""

import functools
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from compilepath._compat.buffers import recycled
from compilepath.kernels.cpp import build
from compilepath.kernels.cpp.calls import address, run

LAYER_TEMPLATES = ("product.h", "sparse_product.h", "blocks.h", "layers.cpp")
_UNUSED = (0, 0, 0, 0)
_LARGEST_WEIGHT = 1 << 20  # at this size MKL has caught up, on inputs with no zeros


def is_served() -> bool:
    """The tiles are shaped for x86's vector registers."""
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


def serves_weight(shape: torch.Size) -> bool:
    return len(shape) == 2 and all(isinstance(size, int) for size in shape) and 0 < shape.numel() <= _LARGEST_WEIGHT


def source() -> str:
    return build.render([Path(__file__).with_name(name) for name in (*LAYER_TEMPLATES, "pairs.cpp")], {})


@functools.cache
def _kernel(name: str, arguments: int) -> Callable[..., int]:
    return build.entry_point(build.load(source()), name, arguments)


def _as_rows(tensor: Tensor) -> Tensor:
    """A matrix whose rows are each contiguous."""
    if tensor.dim() != 2:
        tensor = tensor.reshape(-1, tensor.size(-1))
    return tensor if tensor.stride(1) == 1 or tensor.size(1) == 1 else tensor.contiguous()


def layers(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], relus: Sequence[int]) -> list[Tensor]:
    """Each layer's output."""
    rows, outer = _as_rows(x), x.shape[:-1]
    weights, biases = [w.contiguous() for w in weights], [b if b is None else b.contiguous() for b in biases]
    outputs, described = [], array("q")
    for weight, bias, relu in zip(weights, biases, relus):
        width, inputs = weight.shape
        outputs.append(recycled(x.new_empty((*outer, width))))
        described.extend((weight.data_ptr(), address(bias), inputs, width, relu, outputs[-1].data_ptr(), *_UNUSED))
    kernel = _kernel("forward", 6)
    run(kernel, described.buffer_info()[0], len(weights), rows.data_ptr(), rows.size(0), rows.stride(0))
    return outputs


def layer_gradients(
    grad: Tensor,
    x: Tensor,
    outputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    relus: Sequence[int],
    wanted: Sequence[int],
) -> list[Tensor]:
    """That of `x` if `wanted[0]`, then the weight's and the bias's for each layer that is wanted after it."""
    grads = [(x.new_empty(w.shape), x.new_empty(len(w))) if own else () for w, own in zip(weights, wanted[1:])]
    targets = [(own[0].data_ptr(), own[1].data_ptr(), 0, 0) if own else _UNUSED for own in grads]
    x_grad = recycled(x.new_empty(x.shape)) if wanted[0] else None
    _backward(grad, x, outputs, [each.contiguous() for each in weights], relus, targets, x_grad)
    return [x_grad][: wanted[0]] + [each for own in grads for each in own]  # type: ignore[return-value]


def train_layers(
    grad: Tensor,
    x: Tensor,
    outputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    relus: Sequence[int],
    coefficients: Tensor,
    offsets: Sequence[int],
    wants_x: bool,
    valid: Sequence[Tensor],
) -> Tensor:
    """Gives contiguous layers a step of plain SGD, and returns the gradient of `x` or an empty tensor.

    `offsets` says where each layer's weight and bias have their coefficients. A bias with -1 is not in `biases`.
    """
    if not all(valid):
        return x.new_zeros(x.shape if wants_x else 0)
    start, remaining = coefficients.data_ptr(), iter(biases)
    targets = [
        (weight.data_ptr(), next(remaining).data_ptr(), start + 4 * own, start + 4 * its_bias)
        if its_bias >= 0
        else (weight.data_ptr(), 0, start + 4 * own, 0)
        for weight, own, its_bias in zip(weights, offsets[::2], offsets[1::2])
    ]
    x_grad = recycled(x.new_empty(x.shape if wants_x else 0))
    _backward(grad, x, outputs, weights, relus, targets, x_grad if wants_x else None)
    return x_grad


def _backward(
    grad: Tensor,
    x: Tensor,
    outputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    relus: Sequence[int],
    targets: Sequence[tuple[int, ...]],
    x_grad: Tensor | None,
) -> None:
    rows, grad, outputs, described = _as_rows(x), _as_rows(grad), [each.contiguous() for each in outputs], array("q")
    for weight, relu, out, target in zip(weights, relus, (*outputs, None), targets):
        width, inputs = weight.shape
        described.extend((weight.data_ptr(), 0, inputs, width, relu, address(out), *target))
    run(
        _kernel("backward", 9),
        *(described.buffer_info()[0], len(weights), rows.data_ptr(), rows.size(0), rows.stride(0)),
        *(grad.data_ptr(), grad.stride(0), address(x_grad)),
    )


def _over_pairs(name: str, vectors: Tensor, first: Tensor, second: Tensor, *rest: int) -> None:
    vectors, first, second = vectors.contiguous(), first.contiguous(), second.contiguous()
    described = array("q", (vectors.data_ptr(), *vectors.shape, first.data_ptr(), second.data_ptr(), first.size(0)))
    if run(_kernel(name, len(rest) + 2), described.buffer_info()[0], *rest):
        raise IndexError(f"a pair's index is out of bounds for {vectors.size(1)} vectors")


def pair_products(vectors: Tensor, first: Tensor, second: Tensor) -> Tensor:
    out = vectors.new_empty((vectors.size(0), first.size(0)))
    _over_pairs("pair_products", vectors, first, second, out.data_ptr())
    return out


def pair_gradients(grad: Tensor, vectors: Tensor, first: Tensor, second: Tensor) -> Tensor:
    out, grad = recycled(vectors.new_empty(vectors.shape)), _as_rows(grad)
    _over_pairs("pair_gradients", vectors, first, second, grad.data_ptr(), grad.stride(0), out.data_ptr())
    return out
