"""TorchRec's embedding collections, position weights and regrouping."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.types import ShardedModule
from torchrec.modules.embedding_configs import data_type_to_dtype
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection, FusedEmbeddingCollection
from torchrec.modules.regroup import KTRegroupAsDict

from compilepath._compat.export import runs_only_forward
from compilepath.errors import warn_slow
from compilepath.frontend.export import PACKED, Adapters
from compilepath.frontend.export.errors import ExportError
from compilepath.frontend.export.fbgemm_tables import current_weights, pooling
from compilepath.frontend.export.scope import Patch, forbid
from compilepath.frontend.export.segments import constant, take
from compilepath.frontend.export.tables import PackedTables, Read
from compilepath.frontend.export.torchrec_arguments import positions_in
from compilepath.frontend.export.torchrec_jagged import Feature, inverse_of, is_as_built, regroup_keyed, segments_of

Original = Callable[..., Any]


class _Tables(PackedTables):
    def __init__(self, keys_per_table: Sequence[Sequence[str]], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.features = [(key, table) for table, keys in enumerate(keys_per_table) for key in keys]

    def reads(self, features: Any) -> list[Read]:
        positions = positions_in("the batch", features.keys(), [key for key, _ in self.features])
        return [Read(position, table) for position, (_, table) in zip(positions, self.features)]


def _are_plain(tables: Any, cls: Any) -> bool:
    for name, table in tables.items():
        plain = type(table) is cls and runs_only_forward(table) and table.max_norm is None
        if not plain or (cls is nn.EmbeddingBag and (table.padding_idx is not None or not table.include_last_offset)):
            warn_slow(f"table {name!r} has been customised, so its collection is exported one lookup per feature.")
            return False
    return True


def _pack(module: Any) -> nn.Module | None:
    if isinstance(module, ShardedModule):
        raise ExportError(
            f"{type(module).__name__} holds only this rank's shards. Load its checkpoint into an unsharded model "
            "and export that: see 'Sharded checkpoints' in docs/export.md"
        )
    if isinstance(module, EmbeddingBagCollection) and _are_plain(module.embedding_bags, nn.EmbeddingBag):
        bags = module.embedding_bags.values()
        return _Tables(module._feature_names, [bag.weight for bag in bags], [bag.mode for bag in bags])
    if isinstance(module, EmbeddingCollection) and _are_plain(module.embeddings, nn.Embedding):
        return _Tables(module._feature_names, [table.weight for table in module.embeddings.values()])
    if isinstance(module, FusedEmbeddingBagCollection | FusedEmbeddingCollection):
        fused = [lookups._emb_module for lookups in module._emb_modules]
        keys = [table.feature_names for tables in module._key_to_tables.values() for table in tables]
        weights, modes = zip(*((weight, pooling(part)) for part in fused for weight in current_weights(part)))
        return _Tables(keys, weights, modes, widen=True)
    return None


def _bags(original: Original, module: Any, features: Any) -> Any:
    tables = getattr(module, PACKED, None)
    if tables is None or not is_as_built(features):
        return original(module, features)
    fused = isinstance(module, FusedEmbeddingBagCollection)
    inverse, rows = None if fused else inverse_of(features), None  # the fused collection never expands
    if inverse is not None:
        wanted = [key.split("@")[0] for key, _ in tables.features]
        rows = take(inverse[1], constant(positions_in("inverse_indices", inverse[0], wanted), inverse[1]))
    weights = features.weights() if module._is_weighted else None
    values = tables.pool(tables.reads(features), segments_of(features), features.values(), weights, rows)
    widths = module._length_per_key if fused else module._lengths_per_embedding
    return KeyedTensor(module._embedding_names, widths, values)


def _sequences(original: Original, module: Any, features: Any) -> Any:
    tables = getattr(module, PACKED, None)
    if tables is None or not is_as_built(features):
        return original(module, features)
    reads = tables.reads(features)
    tables.check(reads, segments_of(features), features.values())
    if isinstance(module, FusedEmbeddingCollection):
        configs = [table for group in module._key_to_tables.values() for table in group]
        shared = module._shared_features
        names = [f"{key}@{configs[table].name}" if key in shared else key for key, table in tables.features]
    else:
        names = [name for per_table in module._embedding_names_by_table for name in per_table]

    def embed(table: int, ids: torch.Tensor) -> torch.Tensor:
        return tables.rows(table, ids).float()

    return {
        name: Feature(features, read.key, partial(embed, read.table), module._need_indices)
        for name, read in zip(names, reads)
    }


def _with_position_weights(features: Any, by_key: dict[str, Any]) -> Any:
    """Keys without position weights get ones. Inverse indices stay, as they do in compiled training."""
    segments, keys = segments_of(features), features.keys()
    used = [key for key in keys if key in by_key]
    first_rows, filled = {}, 1
    for key in used:
        first_rows[key], filled = filled, filled + by_key[key].size(0)
    table = torch.cat([torch.ones(1, device=features.device()), *(by_key[key] for key in used)])
    limit = segments.per_id([by_key[key].size(0) if key in by_key else 0 for key in keys])
    places = segments.places()
    forbid((places >= limit) & (limit != 0), "a bag is longer than its feature's position weights")
    rows = places.masked_fill(places >= limit, 0) + segments.per_id([first_rows.get(key, 0) for key in keys])
    return KeyedJaggedTensor(
        keys=keys,
        values=features.values(),
        weights=take(table, rows),
        lengths=features.lengths(),
        stride=features.stride(),
        stride_per_key_per_rank=features._stride_per_key_per_rank,
        inverse_indices=features._inverse_indices,
    )


def _position_collection(original: Original, module: Any, features: Any) -> Any:
    _refuse_pre_processed(module)
    return _with_position_weights(features, dict(module.position_weights.items()))


def _processed_bags(original: Original, module: Any, features: Any) -> Any:
    processors = module._feature_processors
    if not isinstance(processors, nn.ModuleDict) or not all(
        type(processor) is PositionWeightedModule and runs_only_forward(processor) and not processor._pre_processed
        for processor in processors.values()
    ):
        return original(module, features)
    weights = {key: processor.position_weight for key, processor in processors.items()}
    return module._embedding_bag_collection(_with_position_weights(features, weights))


def _refuse_pre_processed(module: Any) -> None:
    if module._pre_processed:
        raise ExportError("position weights that were switched to pre_process_input cannot be exported")


def _regroup_as_dict(original: Original, module: Any, keyed_tensors: Sequence[Any]) -> dict[str, torch.Tensor]:
    groups = regroup_keyed(None, keyed_tensors, module._groups)
    dtype = getattr(module, "_emb_dtype", None)
    return {
        key: part if dtype is None else part.to(data_type_to_dtype(dtype)) for key, part in zip(module._keys, groups)
    }


def register(adapters: Adapters) -> None:
    forwards: dict[type, Original] = {
        EmbeddingBagCollection: _bags,
        FusedEmbeddingBagCollection: _bags,
        EmbeddingCollection: _sequences,
        FusedEmbeddingCollection: _sequences,
        PositionWeightedModuleCollection: _position_collection,
        FeatureProcessedEmbeddingBagCollection: _processed_bags,
        KTRegroupAsDict: _regroup_as_dict,
    }
    adapters.packers.append(_pack)
    adapters.patches += [Patch(cls, "forward", traced) for cls, traced in forwards.items()]
