"""TorchRec's `EmbeddingCollection`. Each feature is looked up on its own, so an unread one drops out of the graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchrec import EmbeddingCollection, JaggedTensor

from compilepath.embedding.ops.jagged import copy_of_run, read_size
from compilepath.embedding.ops.sequences import padded_sequence, sequence_lengths, sequence_rows
from compilepath.frontend.module_lookup import ModuleSpec, adapt
from compilepath.frontend.shim import is_exporting
from compilepath.frontend.torchrec.bags import CollectionLookup, checked_batch, obstacle_to
from compilepath.frontend.torchrec.batch import raw_bags, trace_bag_count
from compilepath.frontend.torchrec.jagged import jagged_tensor, padded_length
from compilepath.frontend.traced import new_site, run_eagerly, spec_of


class SequenceLookup(CollectionLookup):
    pooled = False

    def details(self, module: Any) -> tuple[Any, ...]:
        layout = self.tables.layout
        return tuple((feature.key, layout.tables[feature.table].dim) for feature in layout.features)


def _forward(original: Callable[..., Any], module: Any, features: Any) -> Any:
    spec = spec_of(module)
    if obstacle := obstacle_to(spec, features):
        return run_eagerly(obstacle, original, module, features)
    names = [name for of_table in module.embedding_names_by_table() for name in of_table]
    outputs = [(name, key, dim) for name, (key, dim) in zip(names, spec.details)]
    return sequences_of(module, spec, features, outputs, torch.float32)


def sequences_of(
    module: Any, spec: ModuleSpec, features: Any, outputs: Sequence[tuple[str, str, int]], dtype: torch.dtype
) -> dict[str, JaggedTensor]:
    """`outputs` has the name, key and embedding dim of each feature."""
    handle, (ids, offsets, extents, _, inverse), samples = checked_batch(module, spec, features)
    raw, need_indices = raw_bags(features, weighted=False), module.need_indices()
    # Training refuses inverse indices that would change anything. Export, like eager, ignores them.
    bag_per_sample = raw.bags_per_key is None or (inverse is not None and not is_exporting())
    firsts = offsets[extents[:, 0]]
    counts = offsets[extents[:, 0] + extents[:, 1]] - firsts

    def bags(key: str) -> int:
        return samples if bag_per_sample else trace_bag_count(features, key)

    def rows_and_ids(index: int, key: str, dim: int) -> tuple[Tensor, Tensor | None]:
        count = read_size(counts[index], f"ids[{key}]")
        rows = sequence_rows(handle, ids, offsets, extents, index, dim, new_site(), count)
        if dtype != torch.float32:  # even an idle conversion would hide the lookup from `look_up_padded`
            rows = rows.to(dtype)
        return rows, copy_of_run(ids, firsts, index, count) if need_indices else None

    def lengths(index: int, key: str) -> Tensor:
        return sequence_lengths(offsets, extents, index, bags(key)).to(raw.lengths.dtype)

    def padded(index: int, key: str, dim: int, desired_length: int | None, padding: float) -> Tensor:
        length = padded_length(partial(lengths, index, key), desired_length)
        rows = padded_sequence(handle, ids, offsets, extents, index, dim, new_site(), bags(key), length, padding)
        return rows.to(dtype)

    return {
        name: jagged_tensor(
            partial(rows_and_ids, index, key, dim), partial(lengths, index, key), partial(padded, index, key, dim)
        )
        for index, (name, key, dim) in enumerate(outputs)
    }


def install() -> None:
    adapt(EmbeddingCollection, SequenceLookup, _forward)
