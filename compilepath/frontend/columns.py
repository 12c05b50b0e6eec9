"""Regroups named blocks of columns."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from compilepath.frontend.shim import is_exporting

_MAX_EXPORTED_SLICES = 8  # beyond this one gather serves, so that a program does not grow with the features


def regroup(
    tensors: Sequence[Tensor],
    keys: Sequence[Sequence[Hashable]],
    sizes: Sequence[Sequence[int]],
    groups: Sequence[Sequence[Hashable]],
    dim: int = 1,
) -> list[Tensor]:
    """Each group's blocks side by side, as slices, which Inductor fuses into whatever reads them."""
    spans = {}
    for source in range(len(tensors)):
        start = 0
        for key, size in zip(keys[source], sizes[source]):
            spans[key] = (source, start, start + size)
            start += size
    results = []
    for group in groups:
        runs: list[tuple[int, int, int]] = []
        for key in group:
            source, start, end = spans[key]
            if runs and runs[-1][0] == source and runs[-1][2] == start:
                start = runs.pop()[1]
            runs.append((source, start, end))
        if len(runs) > _MAX_EXPORTED_SLICES and is_exporting():
            firsts = [sum(map(sum, sizes[:source])) for source in range(len(tensors))]
            columns = [firsts[source] + column for source, start, end in runs for column in range(start, end)]
            joined = tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)
            results.append(joined.index_select(dim, torch.tensor(columns, device=joined.device)))
        else:
            slices = [tensors[source].narrow(dim, start, end - start) for source, start, end in runs]
            results.append(torch.cat(slices, dim))
    return results
