"""TorchRec's quantised collections. The tables of all their FBGEMM modules are one lookup, as a float collection's."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen
from torchrec import KeyedTensor
from torchrec.quant.embedding_modules import EmbeddingBagCollection, EmbeddingCollection

from compilepath._compat import torchrec as private
from compilepath._compat.modules import GLOBAL_MODULE_HOOKS, hooks_of
from compilepath.embedding.tables import TableSet
from compilepath.frontend.fbgemm.quantised import exportable_bytes, read_modules
from compilepath.frontend.fbgemm.tables import run_own_forward
from compilepath.frontend.module_lookup import Exportable, ModuleLookup, Unfusable, adapt
from compilepath.frontend.torchrec.bags import checked_batch, obstacle_to
from compilepath.frontend.torchrec.sequences import sequences_of
from compilepath.frontend.traced import pooled, spec_of
from compilepath.guard import Guard


class _BagsLookup(ModuleLookup):
    pooled = True

    def _parts(self, module: Any) -> list[Any]:
        return (private.quantised_bag_lookups if self.pooled else private.quantised_sequence_lookups)(module)

    def read(self, module: Any, guard: Guard) -> TableSet:
        parts = guard.members(self._parts(module))
        if not parts:
            raise Unfusable("it has no tables")
        for part in parts:
            if type(part) is not IntNBitTableBatchedEmbeddingBagsCodegen or guard.item(vars(part), "forward"):
                raise Unfusable(f"its tables are in a {type(part).__name__} with a forward of its own")
            hooks = [*hooks_of(part), *GLOBAL_MODULE_HOOKS] if module.register_tbes else []
            if any([guard.size(each) for each in hooks]):  # noqa: C419
                raise Unfusable("one of its FBGEMM modules has a module hook")
        keys = (private.quantised_bag_features if self.pooled else private.quantised_sequence_features)(module)
        layout, buffers = read_modules(parts, keys, guard)
        layout = replace(layout, weighted=self.pooled and module.is_weighted(), aligned=self.pooled)
        return TableSet(layout, buffers, self.kernels_on(buffers))

    def details(self, module: Any) -> tuple[Any, ...]:
        return (self.tables.layout.tables[0].output_type,)

    def exportable(self, module: Any) -> Exportable:
        return exportable_bytes(self, module)._replace(parts=self._parts(module))


class _SequenceLookup(_BagsLookup):
    pooled = False

    def details(self, module: Any) -> tuple[Any, ...]:
        layout = self.tables.layout
        names = [name for of_part in private.quantised_sequence_names(module).values() for name in of_part]
        outputs = tuple((name, each.key, layout.tables[each.table].dim) for name, each in zip(names, layout.features))
        return (*super().details(module), outputs)


def _bags_forward(original: Callable[..., Any], module: Any, features: Any) -> Any:
    spec = spec_of(module)
    if obstacle := obstacle_to(spec, features):
        return run_own_forward(obstacle, original, module, features)
    handle, bags, samples = checked_batch(module, spec, features)
    if bags.weights is not None:
        bags = bags._replace(weights=bags.weights.detach())  # FBGEMM's lookup has no backward pass
    values = pooled(handle, bags, samples, spec.dim).to(spec.details[0])
    return KeyedTensor(private.quantised_bag_names(module), private.quantised_bag_dims(module), values)


def _sequences_forward(original: Callable[..., Any], module: Any, features: Any) -> Any:
    spec = spec_of(module)
    if obstacle := obstacle_to(spec, features):
        return run_own_forward(obstacle, original, module, features)
    dtype, outputs = spec.details
    return sequences_of(module, spec, features, outputs, dtype)


def install() -> None:
    adapt(EmbeddingBagCollection, _BagsLookup, _bags_forward)
    adapt(EmbeddingCollection, _SequenceLookup, _sequences_forward)
