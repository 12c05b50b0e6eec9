"""TorchRec's `ManagedCollisionCollection`, and the two collections that put one ahead of their tables."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection
from torchrec.modules.mc_modules import ManagedCollisionCollection

from compilepath._compat import torchrec_collisions as private
from compilepath._compat.modules import hooks_of
from compilepath._compat.tracing import read_outside, untraced
from compilepath.embedding import key_bounds
from compilepath.embedding.batch import RawBags
from compilepath.embedding.keys import KeyOrder, positions_in
from compilepath.frontend import shim
from compilepath.frontend.torchrec.bags import NOT_JAGGED
from compilepath.frontend.torchrec.batch import raw_bags, trace_keys
from compilepath.frontend.torchrec.jagged import select_keys
from compilepath.frontend.torchrec.remapper import Remapper, hashed, obstacle_among, replace_runs, require_ids, rows_for
from compilepath.frontend.traced import run_eagerly
from compilepath.kernels.library import define, owner_of

_REMAPPER = "_compilepath_remapper"


class _CollectionRemapper(Remapper):
    def __init__(self, collection: nn.Module) -> None:
        super().__init__()
        self._collection = ref(collection)
        self._keys_by_table = list(private.features_by_table(collection).values())
        self.keys = tuple(key for keys in self._keys_by_table for key in keys)

    @property
    @untraced
    def obstacle(self) -> str:
        modules = private.collision_modules(self._collection())
        reason = obstacle_among(modules)
        if len(set(self.keys)) < len(self.keys):
            reason = "two of its tables read one feature"
        elif len(modules) != len(self._keys_by_table):
            reason = "it has more collision modules than tables"
        return reason and f"ManagedCollisionCollection runs its own forward, because {reason}"

    def remap(self, order: KeyOrder, raw: RawBags, drops_evictions: bool) -> Tensor:
        require_ids(raw.ids)
        positions = iter(positions_in("the batch", order.keys, self.keys))
        first_bags, offsets, _ = key_bounds.on_host(order, raw, ())
        bounds, ids = offsets[first_bags].tolist(), raw.ids.new_empty(len(raw.ids), dtype=torch.int64).copy_(raw.ids)
        # TorchRec pairs modules with tables by position, whatever their names.
        for module, keys in zip(private.collision_modules(self._collection()).values(), self._keys_by_table):
            runs = [(bounds[at], bounds[at + 1]) for _, at in zip(keys, positions)]
            replace_runs(ids, runs, lambda own, module=module: rows_for(module, hashed(module, own)))  # type: ignore[misc]
            if drops_evictions:
                module.evict()  # unsharded, TorchRec resets no row
        return ids


def _remap_ids(remapper: Tensor, keys: Tensor, *arguments: Any) -> Tensor:
    *batch, drops_evictions = arguments
    return owner_of(remapper).remap(owner_of(keys), RawBags(*batch), drops_evictions)


# The batch's ids with those of the collection's features replaced by rows. It raises on a bad batch, on a GPU too.
remap_ids = define(
    "remap_ids(Tensor(a!) remapper, Tensor keys, Tensor ids, Tensor lengths, Tensor? weights, Tensor? bags_per_key, "
    "bool drops_evictions) -> Tensor",
    _remap_ids,
    lambda remapper, keys, ids, *_: ids.new_empty(ids.shape, dtype=torch.int64),
)


def _obstacle_to(collection: Any, features: Any) -> str:
    obstacle = read_outside(collection, (_REMAPPER, "obstacle"))
    if obstacle is None:
        return "a ManagedCollisionCollection was created inside the compiled code"
    return obstacle or ("" if isinstance(features, KeyedJaggedTensor) else NOT_JAGGED)


def _remapped(collection: Any, features: Any, drops_evictions: bool) -> KeyedJaggedTensor:
    """With all the keys of `features`, in their order."""
    keys, remapper = trace_keys(features), read_outside(collection, (_REMAPPER, "token"))
    ids, lengths, weights, bags_per_key, _ = raw_bags(features, weighted=True)
    checked = None if weights is None else weights.detach()
    rows = remap_ids(remapper, keys, ids.detach(), lengths, checked, bags_per_key, drops_evictions)
    return _batch(features.keys(), RawBags(rows, lengths, weights, bags_per_key), features)


def _own_features(collection: Any, remapped: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """As the user gets them. If one is missing, the operator has raised."""
    keys = remapped.keys()
    chosen = select_keys(remapped, [keys.index(k) for k in read_outside(collection, (_REMAPPER, "keys")) if k in keys])
    return _batch(chosen.keys(), raw_bags(chosen, weighted=True), remapped)


def _batch(keys: list[str], raw: RawBags, source: Any) -> KeyedJaggedTensor:
    inverse = source.inverse_indices_or_none()
    return KeyedJaggedTensor(
        keys, raw.ids, raw.weights, raw.lengths, stride_per_key_per_rank=raw.bags_per_key, inverse_indices=inverse
    )


def _collection_forward(original: Callable[..., Any], module: Any, features: Any, *args: Any, **kwargs: Any) -> Any:
    if obstacle := _obstacle_to(module, features):
        return run_eagerly(obstacle, original, module, features, *args, **kwargs)
    return _own_features(module, _remapped(module, features, drops_evictions=False))


def _managed_forward(original: Callable[..., Any], module: Any, features: Any, *args: Any, **kwargs: Any) -> Any:
    collection = private.collisions_of(module)
    if not isinstance(features, KeyedJaggedTensor):
        return run_eagerly(NOT_JAGGED, original, module, features, *args, **kwargs)
    remapped = _remapped(collection, features, drops_evictions=True)
    results = private.tables_of(module)(remapped)
    return results, _own_features(collection, remapped) if private.returns_remapped(module) else None


def _is_plain(module: Any) -> bool:
    """Otherwise its own forward is traced, which leaves the graph around the tables."""
    if shim.is_exporting():
        return False
    collection = private.collisions_of(module)
    is_as_built = type(collection) is ManagedCollisionCollection and not any(hooks_of(collection))
    return is_as_built and read_outside(collection, (_REMAPPER, "obstacle")) == ""


def _keep_eager(name: str) -> None:
    """The graph does not know that `remap_ids` writes what this method reads."""
    reason = (
        f"ManagedCollisionCollection.{name}() runs outside the graph, because it reads state that is kept in Python"
    )
    shim.redirect(ManagedCollisionCollection, name, lambda original, module: run_eagerly(reason, original, module))


def install() -> None:
    known: WeakKeyDictionary[nn.Module, Remapper] = WeakKeyDictionary()
    cls: Any = ManagedCollisionCollection
    shim.expose(
        cls, lambda module: known.get(module) or known.setdefault(module, _CollectionRemapper(module)), _REMAPPER
    )
    # Export traces TorchRec's own code. In evaluation mode it only reads the mapping.
    shim.redirect(cls, "forward", _collection_forward, when=lambda _: not shim.is_exporting())
    shim.redirect(BaseManagedCollisionEmbeddingCollection, "forward", _managed_forward, when=_is_plain)
    for name in ("evict", "open_slots"):
        _keep_eager(name)
