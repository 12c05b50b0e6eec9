"""Finds the sizes that vary from batch to batch in a call's arguments."""

from collections.abc import Callable, Sequence
from typing import Any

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
            dims.append((part, 0))
    return dims
