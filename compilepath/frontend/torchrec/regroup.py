"""`KeyedTensor.regroup` and `KTRegroupAsDict` as slices, which Inductor fuses into whatever reads them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchrec import KeyedTensor
from torchrec.modules.regroup import KTRegroupAsDict

from compilepath.frontend import shim


def _regroup(original: Callable[..., Any], keyed_tensors: list[Any], groups: list[list[str]]) -> list[Tensor]:
    spans = {}
    for source, keyed in enumerate(keyed_tensors):
        start = 0
        for key, length in zip(keyed.keys(), keyed.length_per_key()):
            spans[key] = (source, start, start + length)
            start += length
    dim, results = keyed_tensors[0].key_dim(), []
    for group in groups:
        runs: list[tuple[int, int, int]] = []
        for key in group:
            source, start, end = spans[key]
            if runs and runs[-1][0] == source and runs[-1][2] == start:
                start = runs.pop()[1]
            runs.append((source, start, end))
        slices = [keyed_tensors[source].values().narrow(dim, start, end - start) for source, start, end in runs]
        results.append(torch.cat(slices, dim))
    return results


def _forward(original: Callable[..., Any], module: Any, keyed_tensors: list[Any]) -> dict[str, Tensor]:
    return dict(zip(module._keys, module.embedding_cast(_regroup(original, keyed_tensors, module._groups))))


def install() -> None:
    shim.redirect(KeyedTensor, "regroup", _regroup)
    shim.redirect(KTRegroupAsDict, "forward", _forward)
