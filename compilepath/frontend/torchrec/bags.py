"""TorchRec's `EmbeddingBagCollection`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor, KeyedTensor

from compilepath._compat import torchrec as private
from compilepath._compat.modules import children_of
from compilepath._compat.tracing import while_tracing
from compilepath.embedding.batch import Bags
from compilepath.embedding.checks import check_sizes, check_structure
from compilepath.embedding.spec import Feature, Layout, TableSpec
from compilepath.embedding.tables import TableSet
from compilepath.frontend import shim
from compilepath.frontend.module_lookup import ModuleLookup, ModuleSpec, Unfusable, adapt, read_tables
from compilepath.frontend.torchrec.batch import key_order, raw_bags, trace_keys, trace_samples
from compilepath.frontend.torchrec.jagged import has_edited_dict
from compilepath.frontend.traced import checked_bags, handle_of, pooled, run_eagerly, spec_of
from compilepath.guard import Guard

NOT_JAGGED = "a collection runs its own forward, because its input is not a KeyedJaggedTensor"


class CollectionLookup(ModuleLookup):
    pooled = True

    def read(self, module: Any, guard: Guard) -> TableSet:
        children = guard.item(children_of(module), "embedding_bags" if self.pooled else "embeddings")
        weights = read_tables(children, nn.EmbeddingBag if self.pooled else nn.Embedding, guard)
        keys_by_table = (private.bag_features_by_table if self.pooled else private.sequence_features_by_table)(module)
        features, column = [], 0
        for index, ((name, weight), keys) in enumerate(zip(weights.items(), keys_by_table)):
            table = children[name]
            if self.pooled and (table.mode == "max" or not table.include_last_offset):
                raise Unfusable(f"table {name!r} pools by {table.mode!r}")
            for key in keys:
                features.append(Feature(key, index, column, self.pooled and table.mode == "mean"))
                column += weight.size(1)
        tables = tuple(TableSpec(name, *weight.shape) for name, weight in weights.items())
        layout = Layout(tables, tuple(features), self.pooled and module.is_weighted(), aligned=self.pooled)
        ordered = list(weights.values())
        sparse = [weight for name, weight in weights.items() if children[name].sparse]
        return TableSet(layout, ordered, self.kernels_on(ordered), sparse)


def obstacle_to(spec: ModuleSpec, features: Any) -> str:
    if not isinstance(features, KeyedJaggedTensor) or (shim.is_exporting() and has_edited_dict(features)):
        return spec.obstacle or NOT_JAGGED
    return spec.obstacle


def checked_batch(module: Any, spec: ModuleSpec, features: Any) -> tuple[Tensor, Bags, int]:
    """Inside a trace: the module's handle, its checked batch, and the number of samples."""
    token = trace_keys(features)
    while_tracing(_refuse_bad_sizes, module, shim.tracing_kernels(), features)
    raw, samples = raw_bags(features, spec.weighted), trace_samples(features, spec.first_key)
    handle = handle_of(module, spec)
    return handle, checked_bags(handle, token, raw, samples, spec.features), samples


def _refuse_bad_sizes(module: Any, choice: str, features: Any) -> None:
    """Traced on, such a batch would fail in some later layer, or cost a compilation that nothing else can use."""
    tables = module._compilepath[choice].tables
    order, raw = key_order(features), raw_bags(features, tables.layout.weighted)
    check_structure(tables.layout, order, raw, tables.device)
    check_sizes(tables.layout, order, raw)


def _forward(original: Callable[..., Any], module: Any, features: Any) -> Any:
    spec = spec_of(module)
    if obstacle := obstacle_to(spec, features):
        return run_eagerly(obstacle, original, module, features)
    handle, bags, samples = checked_batch(module, spec, features)
    values = pooled(handle, bags, samples, spec.dim)
    return KeyedTensor(private.bag_output_names(module), private.bag_output_dims(module), values)


def install() -> None:
    adapt(EmbeddingBagCollection, CollectionLookup, _forward)
