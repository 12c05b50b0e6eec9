"""TorchRec's fused collections: each group of tables is one FBGEMM module, fed the keys it reads."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torchrec import JaggedTensor, KeyedTensor
from torchrec.modules.fused_embedding_modules import (
    EmbeddingFusedOptimizer,
    FusedEmbeddingBagCollection,
    FusedEmbeddingCollection,
)

from compilepath._compat.tracing import while_tracing
from compilepath.errors import InvalidBatchError
from compilepath.frontend import shim
from compilepath.frontend.torchrec.jagged import select_keys
from compilepath.optim import slots


def _lookups(module: Any, features: Any, weighted: bool) -> Iterator[tuple[list[tuple[str, str]], Any, Tensor]]:
    """For each group: its (table, key) pairs, its part of the batch, and its result."""
    positions = features.index_per_key()
    for lookup, tables in zip(module._emb_modules, module._key_to_tables.values()):
        pairs = [(table.name, key) for table in tables for key in table.feature_names]
        while_tracing(_require_fixed_batch_with, tuple(key for _, key in pairs), features)
        own = select_keys(features, [positions[key] for _, key in pairs])
        assert not own.variable_stride_per_key(), "fused collections take no variable batch"
        yield pairs, own, lookup(own.values(), own.offsets(), own.weights() if weighted else None)


def _require_fixed_batch_with(keys: tuple[str, ...], features: Any) -> None:
    for key in keys:
        if key not in features.keys():  # noqa: SIM118
            raise InvalidBatchError(f"feature {key!r} is missing from the batch's keys")
    if features.variable_stride_per_key():
        raise InvalidBatchError(
            "TorchRec's fused collections apply neither stride_per_key_per_rank nor inverse_indices"
        )


def _bags_forward(original: Callable[..., Any], module: Any, features: Any) -> KeyedTensor:
    pooled = torch.cat([result for _, _, result in _lookups(module, features, module._is_weighted)], dim=1)
    return KeyedTensor(keys=module._embedding_names, values=pooled, length_per_key=module._length_per_key)


def _sequences_forward(original: Callable[..., Any], module: Any, features: Any) -> dict[str, JaggedTensor]:
    sequences = {}
    for pairs, own, rows in _lookups(module, features, weighted=False):
        offsets, counts, lengths = own.offset_per_key(), own.length_per_key(), own.lengths().view(len(pairs), -1)
        for index, (table, key) in enumerate(pairs):
            at = offsets[index] + torch.arange(counts[index], device=rows.device)
            sequences[f"{key}@{table}" if key in module._shared_features else key] = JaggedTensor(
                rows[at], own.values()[at] if module.need_indices() else None, lengths[index]
            )
    return sequences


def install() -> None:
    slots.BUILT_IN[EmbeddingFusedOptimizer] = EmbeddingFusedOptimizer.zero_grad  # which only passes the rate on
    shim.redirect(FusedEmbeddingBagCollection, "forward", _bags_forward)
    shim.redirect(FusedEmbeddingCollection, "forward", _sequences_forward)
