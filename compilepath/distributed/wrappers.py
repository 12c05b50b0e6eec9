"""The sharded modules that put something ahead of a collection: position weights, or managed collision."""

from typing import Any

from torch import Tensor, nn
from torchrec.distributed.fp_embeddingbag import ShardedFeatureProcessedEmbeddingBagCollection
from torchrec.distributed.mc_embedding import ShardedManagedCollisionEmbeddingCollection
from torchrec.distributed.mc_embeddingbag import ShardedManagedCollisionEmbeddingBagCollection
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection

from compilepath._compat import torchrec, torchrec_collisions
from compilepath._compat.modules import hooks_of
from compilepath.frontend.module_lookup import Unfusable
from compilepath.frontend.torchrec.remapper import obstacle_among

_MANAGED = (ShardedManagedCollisionEmbeddingBagCollection, ShardedManagedCollisionEmbeddingCollection)


def collection_in(module: Any) -> Any:
    """The module itself, unless it is one of these. Dynamo can trace this."""
    if type(module) is ShardedFeatureProcessedEmbeddingBagCollection:
        return torchrec.processed_collection(module)
    return torchrec_collisions.tables_of(module) if type(module) in _MANAGED else module


def position_weights(module: Any) -> dict[str, Tensor]:
    """By feature. Dynamo can trace this."""
    processors = torchrec.feature_processors(module)
    if type(processors) is PositionWeightedModuleCollection:
        return processors.position_weights_dict
    return {key: each.position_weight for key, each in processors.items()}


def position_lengths(module: Any) -> dict[str, int] | None:
    """How many position weights each feature has. None if the module has no feature processors."""
    if type(module) is not ShardedFeatureProcessedEmbeddingBagCollection:
        return None
    processors = torchrec.feature_processors(module)
    is_dict = isinstance(processors, nn.ModuleDict)
    for each in processors.values() if is_dict else [processors]:
        if type(each) is not (PositionWeightedModule if is_dict else PositionWeightedModuleCollection):
            raise Unfusable(f"it has a feature processor of class {type(each).__name__}")
        if any(hooks_of(each)):
            raise Unfusable("a feature processor has a module hook")
    return {key: weights.size(0) for key, weights in position_weights(module).items()}


def collision_modules(module: Any, ranks: int) -> dict[str, Any]:
    """By table. Empty if the module has none."""
    if type(module) not in _MANAGED:
        return {}
    collection = torchrec_collisions.collisions_of(module)
    modules = torchrec_collisions.collision_modules(collection)
    if obstacle := obstacle_among(modules):
        raise Unfusable(obstacle)
    if torchrec_collisions.returns_remapped(module):
        raise Unfusable("it returns its remapped features")
    if torchrec_collisions.deduplicates(collection):
        raise Unfusable("it counts each batch's ids without their duplicates")
    if getattr(collection, "post_lookup_tracker_fn", None):
        raise Unfusable("a model tracker follows its lookups")
    if any(each.buckets() % ranks for each in modules.values()):
        raise Unfusable("its buckets cannot be shared equally by the ranks")
    return dict(modules.items())
