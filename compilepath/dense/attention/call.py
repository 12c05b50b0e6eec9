"""The arguments of jagged attention."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor offsets, SymInt padded_length, "
    "str program, Tensor[] operands, SymInt[] sizes, bool in_triton"
)


class Call(NamedTuple):
    query: Tensor  # [rows, heads, dim], as are the next two
    key: Tensor
    value: Tensor
    offsets: Tensor  # where each history starts, and where the last ends
    padded_length: int  # a history's rows beyond it are not read, and their results are zero
    program: str  # from `program.write`
    operands: Sequence[Tensor]  # the masks, biases and timestamps that it reads
    sizes: Sequence[int]
    in_triton: bool

    @property
    def samples(self) -> int:
        return self.offsets.size(0) - 1

    def as_kernels_take_it(self) -> "Call":
        shapes = self.query.shape, self.key.shape, self.value.shape
        if any(len(shape) != 3 for shape in shapes) or shapes[0] != shapes[1] or shapes[0][:2] != shapes[2][:2]:
            raise ValueError(f"jagged attention takes three tensors of [rows, heads, dim], not {shapes}")
        return self._replace(
            query=self.query.contiguous(),
            key=self.key.contiguous(),
            value=self.value.contiguous(),
            offsets=self.offsets.long().contiguous(),
            operands=[_flat(each) for each in self.operands],
        )


def _flat(operand: Tensor) -> Tensor:
    """Never empty, so that a clamped address can always be read."""
    dtype = torch.float32 if operand.is_floating_point() else torch.bool if operand.dtype == torch.bool else torch.int64
    return operand.to(dtype).contiguous().view(-1) if operand.numel() else operand.new_zeros(1, dtype=dtype)
