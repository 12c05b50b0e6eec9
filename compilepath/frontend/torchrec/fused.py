"""TorchRec's fused collections: each group of tables is one FBGEMM module, fed the keys it reads."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchrec import JaggedTensor, KeyedTensor
from torchrec.modules.fused_embedding_modules import (
    EmbeddingFusedOptimizer,
    FusedEmbeddingBagCollection,
    FusedEmbeddingCollection,
)

from compilepath._compat import torchrec as private
from compilepath._compat.tracing import while_tracing
from compilepath.embedding.keys import positions_in
from compilepath.embedding.ops.jagged import copy_of_run
from compilepath.errors import InvalidBatchError
from compilepath.frontend import shim
from compilepath.frontend.torchrec.jagged import Cuts, jagged_tensor, select_keys
from compilepath.optim import slots


def _lookups(module: Any, features: Any, weighted: bool) -> Iterator[tuple[list[tuple[str, str]], Any, Tensor]]:
    """For each group: its (table, key) pairs, its part of the batch, and its result."""
    positions = features.index_per_key()
    for lookup, tables in zip(private.fused_lookups(module), private.fused_table_groups(module).values()):
        pairs = [(table.name, key) for table in tables for key in table.feature_names]
        while_tracing(_require_fixed_batch_with, tuple(key for _, key in pairs), features)
        own = select_keys(features, [positions[key] for _, key in pairs])
        # A program may take batch sizes per key that are all equal, which only its run can tell.
        assert shim.is_exporting() or not own.variable_stride_per_key(), "fused collections take no variable batch"
        yield pairs, own, lookup(own.values(), own.offsets(), own.weights() if weighted else None)


def _require_fixed_batch_with(keys: tuple[str, ...], features: Any) -> None:
    positions_in("the batch", features.keys(), keys)
    if features.variable_stride_per_key():
        raise InvalidBatchError(
            "TorchRec's fused collections apply neither stride_per_key_per_rank nor inverse_indices"
        )


def _bags_forward(original: Callable[..., Any], module: Any, features: Any) -> KeyedTensor:
    pooled = torch.cat([result for _, _, result in _lookups(module, features, module.is_weighted())], dim=1)
    return KeyedTensor(private.fused_output_names(module), private.fused_output_dims(module), pooled)


def _sequences_forward(original: Callable[..., Any], module: Any, features: Any) -> dict[str, JaggedTensor]:
    def rows_and_ids(cuts: Cuts, rows: Tensor, index: int) -> tuple[Tensor, Tensor | None]:
        run = (cuts.first_ids, index, cuts.id_count(index, index + 1))
        return copy_of_run(rows, *run), copy_of_run(cuts.raw.ids, *run) if module.need_indices() else None

    sequences, shared = {}, private.fused_shared_features(module)
    for pairs, own, rows in _lookups(module, features, weighted=False):
        cuts = Cuts(own)
        for index, (table, key) in enumerate(pairs):
            parts = partial(rows_and_ids, cuts, rows, index), partial(cuts.lengths, index, index + 1)
            sequences[f"{key}@{table}" if key in shared else key] = jagged_tensor(*parts)
    return sequences


def install() -> None:
    slots.BUILT_IN[EmbeddingFusedOptimizer] = EmbeddingFusedOptimizer.zero_grad  # which only passes the rate on
    shim.redirect(FusedEmbeddingBagCollection, "forward", _bags_forward)
    shim.redirect(FusedEmbeddingCollection, "forward", _sequences_forward)
