"""torch's functions whose C++ reads a size as a plain number, in either pass, which would fix the batch size.

Each is spelled here in operators that do not. It keeps its name, by which later rewrites know it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        return torch.masked_select(input, mask)  # which says what is wrong
    input, mask = torch.broadcast_tensors(input, mask)
    return input[mask]


def fill_diagonal_(input: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    if wrap or input.dim() != 2:
        return input.fill_diagonal_(fill_value, wrap)
    rows, columns = (torch.arange(size, device=input.device) for size in input.shape)
    return input.masked_fill_(rows[:, None] == columns, fill_value)


def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None or input.dim() != indices.dim() or indices.dtype != torch.int64:
        return torch.take_along_dim(input, indices, dim)
    others = ([*each.shape[:dim], 1, *each.shape[dim:][1:]] for each in (input, indices))
    shape = list(torch.broadcast_shapes(*others))
    shape[dim] = -1
    return input.expand(shape).gather(dim, indices.expand(shape) % input.size(dim))


# By the target of a node: a method's name, or a function.
RESPELLED: dict[Any, Callable[..., Tensor]] = {
    torch.masked_select: masked_select,
    "masked_select": masked_select,
    torch.take_along_dim: take_along_dim,
    "take_along_dim": take_along_dim,
    "fill_diagonal_": fill_diagonal_,
}
