"""TorchRec's `EmbeddingCollection`. Each feature is looked up on its own, so an unread one drops out of the graph."""

from collections.abc import Callable
from typing import Any

from torchrec import EmbeddingCollection, JaggedTensor, KeyedJaggedTensor

from compilepath._compat.tracing import fresh_number
from compilepath.adapters import shim
from compilepath.adapters.module_lookup import Lookups
from compilepath.adapters.torchrec_bags import NOT_JAGGED, CollectionLookup, checked_bags
from compilepath.adapters.torchrec_batch import raw_bags, trace_bag_count
from compilepath.adapters.traced import form_of, run_eagerly
from compilepath.ops.jagged import copy_of_run, read_size
from compilepath.ops.sequences import sequence_lengths, sequence_rows


class SequenceLookup(CollectionLookup):
    pooled = False

    def details(self, module: Any) -> tuple[Any, ...]:
        layout = self.tables.layout
        return tuple((feature.key, layout.tables[feature.table].width) for feature in layout.features)


def _forward(original: Callable[..., Any], module: Any, features: Any) -> Any:
    form = form_of(module)
    if form.obstacle or not isinstance(features, KeyedJaggedTensor):
        return run_eagerly(form.obstacle or NOT_JAGGED, original, module, features)
    handle, (ids, starts, slots, _, inverse), samples = checked_bags(module, form, features)
    raw = raw_bags(features, weighted=False)
    firsts = starts[slots[:, 0]]
    counts = starts[slots[:, 0] + slots[:, 1]] - firsts
    names = [name for of_table in module._embedding_names_by_table for name in of_table]
    sequences = {}
    for index, (name, (key, width)) in enumerate(zip(names, form.details)):
        bags = samples if raw.bags_per_key is None or inverse is not None else trace_bag_count(features, key)
        count = read_size(counts[index], f"ids[{key}]")
        rows = sequence_rows(handle, ids, starts, slots, index, width, fresh_number(), count)
        indices = copy_of_run(ids, firsts, index, count) if module._need_indices else None
        lengths = sequence_lengths(starts, slots, index, bags).to(raw.lengths.dtype)
        sequences[name] = JaggedTensor(values=rows, lengths=lengths, weights=indices)
    return sequences


def install() -> None:
    shim.expose(EmbeddingCollection, lambda module: Lookups.of(module, SequenceLookup))
    shim.redirect(EmbeddingCollection, "forward", _forward)
