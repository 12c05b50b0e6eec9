"""Finds the sizes that vary from batch to batch in a call's arguments."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compilepath import batches

Dims = list[tuple[Tensor, int]]

# Filled by adapters: batch types whose varying sizes are not simply each tensor's first.
BATCH_TYPES: dict[type, Callable[[Any], Dims]] = {}


def varying_dims(arguments: Sequence[object]) -> Dims:
    dims: Dims = []
    for part in batches.find(arguments, tuple(BATCH_TYPES), reach=6):
        if not isinstance(part, Tensor):
            dims += BATCH_TYPES[next(cls for cls in type(part).__mro__ if cls in BATCH_TYPES)](part)
        elif part.dim() and not isinstance(part, nn.Parameter):
            dims += [(part, 0), (part.offsets(), 0)] if part.layout == torch.jagged else [(part, 0)]  # type: ignore[attr-defined]
    return dims


def varying_after_break(variables: Mapping[str, object], batch: Dims) -> tuple[Dims, list[str]]:
    """The sizes among a later frame's variables that equal one of the batch's, and the integers that do.

    A tensor's first size also counts if it is a multiple of one, as after flattening.
    """
    sizes = {size for tensor, dim in batch if isinstance(size := tensor.size(dim), int) and size > 1}
    dims = [
        (tensor, dim)
        for tensor in batches.find(list(variables.values()), tuple(BATCH_TYPES))
        if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
        for dim, size in enumerate(tensor.shape)
        if size in sizes or (dim == 0 and any(size % each == 0 for each in sizes))
    ]
    return dims, [name for name, value in variables.items() if type(value) is int and value in sizes]
