"""Calls the CPU kernels for a model's dense layers. All tensors are float32."""

import functools
from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from compilepath.kernels.cpp import build
from compilepath.kernels.cpp.launch import address, run


def is_served() -> bool:
    """The tiles are shaped for x86's vector registers."""
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


@functools.cache
def _kernel(name: str, arguments: int) -> Callable[..., int]:
    return build.entry_point(
        build.load(build.render(("product.h", "sparse_product.h", "blocks.h", "layers.cpp", "pairs.cpp"), {})),
        name,
        arguments,
    )


def _as_rows(tensor: Tensor) -> Tensor:
    """A matrix whose rows are each contiguous."""
    if tensor.dim() != 2:
        tensor = tensor.reshape(-1, tensor.size(-1))
    return tensor if tensor.stride(1) == 1 else tensor.contiguous()


def layers(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], relus: Sequence[int]) -> list[Tensor]:
    """Each layer's output."""
    rows, outer = _as_rows(x), x.shape[:-1]
    weights, biases = [w.contiguous() for w in weights], [b if b is None else b.contiguous() for b in biases]
    outputs, described = [], array("q")
    for weight, bias, relu in zip(weights, biases, relus):
        width, inputs = weight.shape
        outputs.append(x.new_empty((*outer, width)))
        described.extend((weight.data_ptr(), address(bias), inputs, width, relu, outputs[-1].data_ptr(), 0, 0))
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
    rows, grad = _as_rows(x), _as_rows(grad)
    weights, outputs = [each.contiguous() for each in weights], [each.contiguous() for each in outputs]
    x_grad = x.new_empty(x.shape) if wanted[0] else None
    grads, described = [] if x_grad is None else [x_grad], array("q")
    for index, weight in enumerate(weights):
        width, inputs = weight.shape
        own = (x.new_empty((width, inputs)), x.new_empty(width)) if wanted[index + 1] else ()
        out = outputs[index].data_ptr() if index < len(outputs) else 0
        described.extend((weight.data_ptr(), 0, inputs, width, relus[index], out, *map(address, own or (None, None))))
        grads += own
    run(
        _kernel("backward", 9),
        *(described.buffer_info()[0], len(weights), rows.data_ptr(), rows.size(0), rows.stride(0)),
        *(grad.data_ptr(), grad.stride(0), address(x_grad)),
    )
    return grads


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
    out, grad = vectors.new_empty(vectors.shape), _as_rows(grad)
    _over_pairs("pair_gradients", vectors, first, second, grad.data_ptr(), grad.stride(0), out.data_ptr())
    return out
