"""TorchRec's `EmbeddingBagCollection`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor, KeyedTensor

from compilepath._compat.modules import children_of
from compilepath._compat.tracing import fresh_number, while_tracing
from compilepath.embedding.batch import Bags
from compilepath.embedding.checks import check_sizes, check_structure
from compilepath.embedding.ops.lookup import check_bags, pool
from compilepath.embedding.spec import Feature, Layout, TableSpec
from compilepath.embedding.tables import TableSet
from compilepath.frontend import shim
from compilepath.frontend.module_lookup import Lookups, ModuleLookup, ModuleSpec, Unfusable, read_tables
from compilepath.frontend.torchrec.batch import key_order, raw_bags, trace_keys, trace_samples
from compilepath.frontend.traced import handle_of, run_eagerly, spec_of
from compilepath.guard import Guard

NOT_JAGGED = "a collection runs its own forward, because its input is not a KeyedJaggedTensor"


class CollectionLookup(ModuleLookup):
    pooled = True

    def read(self, module: Any, guard: Guard) -> TableSet:
        children = guard.item(children_of(module), "embedding_bags" if self.pooled else "embeddings")
        weights = read_tables(children, nn.EmbeddingBag if self.pooled else nn.Embedding, guard)
        features, column = [], 0
        for index, ((name, weight), keys) in enumerate(zip(weights.items(), module._feature_names)):
            table = children[name]
            if self.pooled and (table.mode == "max" or not table.include_last_offset):
                raise Unfusable(f"table {name!r} pools by {table.mode!r}")
            for key in keys:
                features.append(Feature(key, index, column, self.pooled and table.mode == "mean"))
                column += weight.size(1)
        tables = tuple(TableSpec(name, *weight.shape) for name, weight in weights.items())
        layout = Layout(tables, tuple(features), self.pooled and module._is_weighted, aligned=self.pooled)
        ordered = list(weights.values())
        sparse = [weight for name, weight in weights.items() if children[name].sparse]
        return TableSet(layout, ordered, self.kernels_on(ordered), sparse)


def checked_bags(module: Any, spec: ModuleSpec, features: Any) -> tuple[Tensor, Bags, int]:
    """Inside a trace: the module's handle, its checked batch, and the number of samples."""
    token = trace_keys(features)
    while_tracing(_refuse_bad_sizes, module, shim.tracing_kernels(), features)
    raw, samples = raw_bags(features, spec.weighted), trace_samples(features, spec.first_key)
    handle, weights = handle_of(module, spec), None if raw.weights is None else raw.weights.detach()
    offsets, extents, _ = check_bags(handle.detach(), token, *raw._replace(weights=weights), samples, spec.features)
    return handle, Bags(raw.ids, offsets, extents, raw.weights, raw.inverse), samples


def _refuse_bad_sizes(module: Any, choice: str, features: Any) -> None:
    """Traced on, such a batch would fail in some later layer, or cost a compilation that nothing else can use."""
    tables = module._compilepath[choice].tables
    order, raw = key_order(features), raw_bags(features, tables.layout.weighted)
    check_structure(tables.layout, order, raw, tables.device)
    check_sizes(tables.layout, order, raw)


def _forward(original: Callable[..., Any], module: Any, features: Any) -> Any:
    spec = spec_of(module)
    if spec.obstacle or not isinstance(features, KeyedJaggedTensor):
        return run_eagerly(spec.obstacle or NOT_JAGGED, original, module, features)
    handle, bags, samples = checked_bags(module, spec, features)
    pooled = pool(handle, *bags, [], [samples, spec.dim], fresh_number())
    return KeyedTensor(keys=module._embedding_names, length_per_key=module._lengths_per_embedding, values=pooled)


def install() -> None:
    shim.expose(EmbeddingBagCollection, lambda module: Lookups.of(module, CollectionLookup))
    shim.redirect(EmbeddingBagCollection, "forward", _forward)
