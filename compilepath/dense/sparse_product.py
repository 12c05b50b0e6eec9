"""A fixed sparse matrix times a dense one, in compressed rows."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from compilepath._compat.buffers import recycled
from compilepath._compat.values import parts_of
from compilepath.kernels.library import define

_carriers = WeakIdKeyDictionary()


class _Compressed:
    """The matrix and its transpose. Eager sorts the entries again for every product."""

    def __init__(self, matrix: Tensor) -> None:
        self.shape, self.parts = matrix.shape, [part.clone() for part in parts_of(matrix)]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            entries = matrix.to_sparse_coo().clone()
            self.sides = [side.coalesce().to_sparse_csr() for side in (entries, entries.t())]

    def is_of(self, matrix: Tensor) -> bool:
        """By its contents: it may share them with a tensor that was written to."""
        return self.shape == matrix.shape and all(map(torch.equal, self.parts, parts_of(matrix)))


def carrier_of(matrix: Tensor) -> Tensor:
    """A tensor whose memory keeps the compressed matrix for as long as a backward pass may need it."""
    carrier = _carriers.get(matrix)
    if carrier is None or not carrier.untyped_storage().compressed.is_of(matrix):
        with torch.inference_mode(False):
            carrier = _carriers[matrix] = torch.zeros(1, device="cpu")
            carrier.untyped_storage().compressed = _Compressed(matrix)  # type: ignore[attr-defined]
    return carrier


def _multiply(carrier: Any, dense: Tensor, rows: int, transposed: bool) -> Tensor:
    """`torch.mm` would first fill a matrix of the result's size, and copy it."""
    matrix = carrier.untyped_storage().compressed.sides[transposed]
    return recycled(dense.new_empty(rows, dense.size(1))).addmm_(matrix, dense.detach().contiguous(), beta=0)


sparse_product = define(
    "sparse_product(Tensor matrix, Tensor dense, SymInt rows, bool transposed) -> Tensor",
    _multiply,
    lambda carrier, dense, rows, transposed: dense.new_empty(rows, dense.size(1)),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    carrier, dense, _, ctx.transposed = inputs
    ctx.rows = dense.size(0)
    ctx.save_for_backward(carrier)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return None, sparse_product(*ctx.saved_tensors, grad, ctx.rows, not ctx.transposed), None, None


torch.library.register_autograd(sparse_product, _backward, setup_context=_save)
