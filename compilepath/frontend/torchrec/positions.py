"""TorchRec's position weights, for all features in one gather."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from compilepath._compat import torchrec as private
from compilepath._compat.modules import hooks_of
from compilepath.embedding.ops.jagged import segment_of_each
from compilepath.frontend import shim
from compilepath.frontend.torchrec.batch import raw_bags
from compilepath.frontend.torchrec.jagged import key_bounds


def _with_position_weights(features: Any, weights_of: Mapping[str, Tensor]) -> KeyedJaggedTensor:
    keys = features.keys()
    present = [weights_of[key] for key in keys if key in weights_of]
    longest = [weights_of[key].size(0) if key in weights_of else -1 for key in keys]
    first_bags, offsets = key_bounds(features, longest)
    ids, lengths, _, bags_per_key, _ = raw_bags(features, weighted=False)
    # The first weight is the 1 of every key that has none of its own.
    every_weight = torch.cat([torch.ones(1, device=ids.device), *present])
    firsts, total = [], 1
    for size in longest:
        firsts.append(total if size >= 0 else 0)
        total += max(size, 0)
    first = torch.tensor(firsts, device=ids.device)[segment_of_each(offsets[first_bags], ids.size(0))]
    position = torch.arange(ids.size(0), device=ids.device) - offsets[segment_of_each(offsets, ids.size(0))]
    weights = every_weight[torch.where(first > 0, first + position, 0).clamp(max=total - 1)]  # if the check failed
    return KeyedJaggedTensor(
        keys,
        ids,
        weights,
        lengths,
        stride_per_key_per_rank=bags_per_key,
        inverse_indices=features.inverse_indices_or_none(),
    )


def _collection_forward(original: Callable[..., Any], module: Any, features: Any) -> Any:
    return _with_position_weights(features, module.position_weights_dict)


def _counts_positions(processor: Any) -> bool:
    return not private.is_pre_processed(processor)


def _has_plain_processors(module: Any) -> bool:
    processors = private.feature_processors(module)
    return isinstance(processors, nn.ModuleDict) and all(
        type(each) is PositionWeightedModule and _counts_positions(each) and not any(hooks_of(each))
        for each in processors.values()
    )


def _processed_forward(original: Callable[..., Any], module: Any, features: Any) -> Any:
    weights_of = {key: processor.position_weight for key, processor in private.feature_processors(module).items()}
    return private.processed_collection(module)(_with_position_weights(features, weights_of))


def install() -> None:
    shim.redirect(PositionWeightedModuleCollection, "forward", _collection_forward, when=_counts_positions)
    shim.redirect(FeatureProcessedEmbeddingBagCollection, "forward", _processed_forward, when=_has_plain_processors)
