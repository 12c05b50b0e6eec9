"""TorchRec's `EmbeddingCollection`. Each feature is looked up on its own, so an unread one drops out of the graph."""

from collections.abc import Callable
from typing import Any

from torchrec import EmbeddingCollection, JaggedTensor, KeyedJaggedTensor

from compilepath._compat.tracing import fresh_number
from compilepath.embedding.ops.jagged import copy_of_run, read_size
from compilepath.embedding.ops.sequences import sequence_lengths, sequence_rows
from compilepath.frontend import shim
from compilepath.frontend.module_lookup import Lookups
from compilepath.frontend.torchrec.bags import NOT_JAGGED, CollectionLookup, checked_bags
from compilepath.frontend.torchrec.batch import raw_bags, trace_bag_count
from compilepath.frontend.traced import run_eagerly, spec_of


class SequenceLookup(CollectionLookup):
    pooled = False

    def details(self, module: Any) -> tuple[Any, ...]:
        layout = self.tables.layout
        return tuple((feature.key, layout.tables[feature.table].dim) for feature in layout.features)


def _forward(original: Callable[..., Any], module: Any, features: Any) -> Any:
    spec = spec_of(module)
    if spec.obstacle or not isinstance(features, KeyedJaggedTensor):
        return run_eagerly(spec.obstacle or NOT_JAGGED, original, module, features)
    handle, (ids, offsets, extents, _, inverse), samples = checked_bags(module, spec, features)
    raw = raw_bags(features, weighted=False)
    firsts = offsets[extents[:, 0]]
    counts = offsets[extents[:, 0] + extents[:, 1]] - firsts
    names = [name for of_table in module._embedding_names_by_table for name in of_table]
    sequences = {}
    for index, (name, (key, dim)) in enumerate(zip(names, spec.details)):
        bags = samples if raw.bags_per_key is None or inverse is not None else trace_bag_count(features, key)
        count = read_size(counts[index], f"ids[{key}]")
        rows = sequence_rows(handle, ids, offsets, extents, index, dim, fresh_number(), count)
        indices = copy_of_run(ids, firsts, index, count) if module._need_indices else None
        lengths = sequence_lengths(offsets, extents, index, bags).to(raw.lengths.dtype)
        sequences[name] = JaggedTensor(values=rows, lengths=lengths, weights=indices)
    return sequences


def install() -> None:
    shim.expose(EmbeddingCollection, lambda module: Lookups.of(module, SequenceLookup))
    shim.redirect(EmbeddingCollection, "forward", _forward)
