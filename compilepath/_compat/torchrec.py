"""The private attributes of TorchRec's objects. Importing this does not import TorchRec.

A batch's other fields have public getters that neither compute nor cache: `keys`, `values`, `weights_or_none`,
`lengths_or_none`, `offsets_or_none` and `inverse_indices_or_none`.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

from compilepath._compat.tracing import untraced
from compilepath.errors import UnsupportedTorchError

_unprobed: list[tuple[str, str]] = []


def private(owner: str, name: str) -> Callable[[Any], Any]:
    """A getter, which Dynamo can trace, for an attribute that instances of `package.module:Class` have."""
    _unprobed.append((owner, name))
    return untraced(lambda instance: getattr(instance, name))


def probe() -> None:
    """Once TorchRec has been imported: raises unless each attribute is still set by its class's constructor."""
    while _unprobed:
        owner, name = _unprobed[-1]
        try:
            classes = pkgutil.resolve_name(owner).__mro__
        except (ImportError, AttributeError):
            classes = ()
        constructors = (getattr(cls.__init__, "__wrapped__", cls.__init__) for cls in classes)
        if not any(name in each.__code__.co_names for each in constructors if hasattr(each, "__code__")):
            raise UnsupportedTorchError(f"this release of TorchRec has no {owner}.{name}, which compilepath needs")
        _unprobed.pop()


# [keys, ranks], or None for a fixed batch. The public getter turns it into lists.
stride_tensor = private("torchrec:KeyedJaggedTensor", "_stride_per_key_per_rank")

KEY_INDICES = "_key_indices"  # the method of a batch that caches each key's position

_BAGS, _SEQUENCES = "torchrec:EmbeddingBagCollection", "torchrec:EmbeddingCollection"
bag_features_by_table = private(_BAGS, "_feature_names")
bag_output_names = private(_BAGS, "_embedding_names")
bag_output_dims = private(_BAGS, "_lengths_per_embedding")
sequence_features_by_table = private(_SEQUENCES, "_feature_names")

_FUSED = "torchrec.modules.fused_embedding_modules:FusedEmbedding"
fused_lookups = private(f"{_FUSED}BagCollection", "_emb_modules")  # one for each group of tables
fused_table_groups = private(f"{_FUSED}BagCollection", "_key_to_tables")
fused_output_names = private(f"{_FUSED}BagCollection", "_embedding_names")
fused_output_dims = private(f"{_FUSED}BagCollection", "_length_per_key")
fused_shared_features = private(f"{_FUSED}Collection", "_shared_features")

_QUANTISED = "torchrec.quant.embedding_modules:Embedding"
quantised_bag_lookups = private(f"{_QUANTISED}BagCollection", "_emb_modules")
quantised_bag_features = private(f"{_QUANTISED}BagCollection", "_feature_names")  # those of each lookup in turn
quantised_bag_names = private(f"{_QUANTISED}BagCollection", "_embedding_names")
quantised_bag_dims = private(f"{_QUANTISED}BagCollection", "_length_per_key")
quantised_sequence_lookups = private(f"{_QUANTISED}Collection", "_emb_modules")
quantised_sequence_features = private(f"{_QUANTISED}Collection", "_feature_names")
quantised_sequence_names = private(f"{_QUANTISED}Collection", "_embedding_names_by_batched_tables")

_PROCESSED = "torchrec.modules.fp_embedding_modules:FeatureProcessedEmbeddingBagCollection"
feature_processors = private(_PROCESSED, "_feature_processors")
processed_collection = private(_PROCESSED, "_embedding_bag_collection")

regroup_names = private("torchrec.modules.regroup:KTRegroupAsDict", "_keys")
regroup_groups = private("torchrec.modules.regroup:KTRegroupAsDict", "_groups")

placeholder_parameters = private("torchrec.optim:SGD", "_params")
placeholder_arguments = private("torchrec.optim:SGD", "_kwargs")
wrapped_optimizer = private("torchrec.optim:OptimizerWrapper", "_optimizer")


def is_pre_processed(position_weights: Any) -> bool:
    """Whether a pipeline has put the positions in the batch's weights. TorchRec 1.6 cannot."""
    return getattr(position_weights, "_pre_processed", False)
