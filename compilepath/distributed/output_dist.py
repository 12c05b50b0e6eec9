"""Sends looked-up rows to the ranks that asked for them, and their gradients back, in the precision of the codecs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilepath._compat.distributed import wait
from compilepath.embedding.ops.exchange import exchange
from compilepath.kernels.library import define_composite


class Codec(NamedTuple):
    """One direction of TorchRec's quantized collectives. It is guarded as a plain tuple."""

    dtype: torch.dtype = torch.float32
    scale: float = 1.0

    def encode(self, rows: Tensor) -> Tensor:
        if self.dtype == torch.float32:
            return rows.contiguous()
        limit = torch.finfo(self.dtype).max
        return (rows * self.scale).clamp(-limit, limit).to(self.dtype).contiguous()

    def decode(self, rows: Tensor) -> Tensor:
        return (rows if self.scale == 1 else _rounded(rows / self.scale, self.dtype)).float()


def _rounded(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Inductor would keep float32's precision through a plain cast."""
    return (rows.to(dtype).view(torch.int16) ^ 0).view(dtype)


class _OutputDist(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, total: int, ticket: int, group: str, codecs: Any, divisor: int) -> Tensor:
        ctx.way_back = rows.size(0), ticket, group, codecs[1], divisor
        return codecs[0].decode(wait(exchange(codecs[0].encode(rows), total, ticket, False, group)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        total, ticket, group, codec, divisor = ctx.way_back
        grad = codec.decode(wait(exchange(codec.encode(grad), total, ticket, True, group)))
        return grad if divisor == 1 else grad / divisor, *[None] * 5


def _output_dist(rows: Tensor, total: int, ticket: int, group: str, *rest: Any) -> Tensor:
    return _OutputDist.apply(rows, total, ticket, group, (Codec(*rest[:2]), Codec(*rest[2:4])), rest[4])


# `total` and `ticket` are as for `exchange`. The gradients are divided once they have arrived.
output_dist = define_composite(
    "output_dist(Tensor rows, SymInt total, SymInt ticket, str group, ScalarType dtype, float scale, "
    "ScalarType grad_dtype, float grad_scale, int divisor) -> Tensor",
    _output_dist,
)


class _AsReduced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sums: Tensor, codec: Codec) -> Tensor:
        return codec.decode(_rounded(sums * codec.scale, codec.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None


# Stock's reduce-scatter gives the sum of row-wise shards in the codec's type.
as_reduced = define_composite(
    "as_reduced(Tensor sums, ScalarType dtype, float scale) -> Tensor",
    lambda sums, *codec: _AsReduced.apply(sums, Codec(*codec)),
)
