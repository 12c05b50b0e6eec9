"""A causal mask that the model keeps in a buffer. The proof reads its contents, so a guard must hold them."""

import weakref
from typing import Any

import torch
from torch import Tensor, fx

from compilepath._compat import recording
from compilepath.compiler.rewrites.attention.values import Value


class Triangle:
    """A square matrix with one number below its diagonal, one on it and one above it."""

    def __init__(self, placeholder: fx.Node, tensor: Tensor, numbers: tuple[Any, ...]) -> None:
        self._placeholder, self.numbers = placeholder, numbers
        # Reading a GPU's tensor at every step would stall it, so there only a new tensor or version is read.
        self._copy = tensor.clone() if tensor.is_cpu else None
        self._seen = weakref.ref(tensor), _state_of(tensor)

    def guard(self) -> None:
        recording.guard_input(self._placeholder, self._holds, "is the same triangular mask")
        del self._placeholder  # the guard must not keep the graph alive

    def _holds(self, tensor: Any) -> bool:
        if not isinstance(tensor, Tensor):
            return False
        if self._copy is not None:
            return tensor.is_cpu and torch.equal(tensor, self._copy)
        if self._seen[0]() is not tensor or self._seen[1] != _state_of(tensor):
            if _numbers_in(tensor) != self.numbers:
                return False
            self._seen = weakref.ref(tensor), _state_of(tensor)
        return True


def triangle_in(value: Value) -> Triangle | None:
    node, fake = value.node, value.fake
    if node.op != "placeholder" or fake.requires_grad or recording.times_written(fake):
        return None
    with recording.on_real_tensors():
        tensor = recording.real_input(node)
        if type(tensor) is not Tensor or not (tensor.is_cpu or recording.is_buffer(node)):
            return None
        is_one_matrix = all(size == 1 for size in map(_fixed, fake.shape[:-2]))
        numbers = _numbers_in(tensor) if is_one_matrix and all(map(_fixed, fake.shape)) else None
        return Triangle(node, tensor, numbers) if numbers else None


def _fixed(size: Any) -> int:
    return size if isinstance(size, int) else 0


def _state_of(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), recording.times_written(tensor)


def _numbers_in(tensor: Tensor) -> tuple[Any, ...] | None:
    if tensor.dim() < 2 or tensor.size(-1) < 2 or tensor.shape[-2:].numel() != tensor.numel():
        return None
    if tensor.size(-1) != tensor.size(-2):
        return None
    matrix = tensor.reshape(tensor.shape[-2:])
    below, on, above = matrix[1, 0], matrix[0, 0], matrix[0, 1]
    differs = (matrix != below).tril(-1).any() or (matrix.diagonal() != on).any() or (matrix != above).triu(1).any()
    # A matrix of one number is no mask, and may well hold others in the next batch.
    return None if differs or below == above else (below.item(), on.item(), above.item())
