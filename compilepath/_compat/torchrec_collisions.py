"""The private parts of TorchRec's managed-collision modules."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from compilepath._compat.patches import swapped
from compilepath._compat.torchrec import private

_COLLECTION = "torchrec.modules.mc_modules:ManagedCollisionCollection"
collision_modules = private(_COLLECTION, "_managed_collision_modules")
features_by_table = private(_COLLECTION, "_table_to_features")

# A sharded one has the same three.
_MANAGED = "torchrec.modules.mc_embedding_modules:BaseManagedCollisionEmbeddingCollection"
collisions_of = private(_MANAGED, "_managed_collision_collection")
tables_of = private(_MANAGED, "_embedding_module")
returns_remapped = private(_MANAGED, "_return_remapped_features")

_SHARDED = "torchrec.distributed.mc_embedding_modules:BaseShardedManagedCollisionEmbeddingCollection"
_shards_by_table = private(_SHARDED, "_table_to_tbe_and_index")
deduplicates = private("torchrec.distributed.mc_modules:ShardedManagedCollisionCollection", "_use_index_dedup")

_MODULE = "torchrec.modules.mc_modules:MCHManagedCollisionModule"
_steps, _last_eviction, _interval, _history_metadata, _policy, first_row = (
    private(_MODULE, name)
    for name in (
        *("_current_iter", "_last_eviction_iter", "_eviction_interval"),
        *("_history_metadata", "_eviction_policy", "_output_global_offset"),
    )
)


def mapping_of(module: Any) -> tuple[Tensor, Tensor]:
    """The raw ids that have a row, ascending, and those rows."""
    return module._mch_sorted_raw_ids, module._mch_remapped_ids_mapping


def before_profile(module: Any) -> Callable[[], None]:
    """Returns what takes the next `profile` back. Unless that evicts, it only counts and appends to the history."""
    written, random_state = [module._current_iter_tensor], None
    if _steps(module) == -1 or _steps(module) + 1 - _last_eviction(module) == _interval(module):
        written = [each for each in (*module.buffers(), vars(module).get("_history_accumulator")) if each is not None]
        random_state = torch.get_rng_state() if _policy(module)._threshold_filtering_func else None
    tensors = [(each, each.clone()) for each in written]
    dicts = [(each, each.copy()) for each in (vars(module), module._buffers, _history_metadata(module))]

    def undo() -> None:
        for tensor, saved in tensors:
            tensor.copy_(saved)
        for entries, before in dicts:
            entries.clear()
            entries.update(before)
        if random_state is not None:
            torch.set_rng_state(random_state)

    return undo


def reset_rows(sharded: Any, evicted: dict[str, Tensor]) -> None:
    """Gives these rows of its shards new weights, and clears their optimizer state."""
    with ExitStack() as undo:
        for tables in {_shards_by_table(sharded)[table][0] for table in evicted}:
            reset = functools.partial(_reset_state, tables, tables.reset_embedding_weight_momentum)
            undo.enter_context(swapped(tables, "reset_embedding_weight_momentum", reset))
        sharded._evict(evicted)


def _reset_state(tables: Any, original: Callable[..., None], **arguments: Tensor) -> None:
    try:
        original(**arguments)
    except NotImplementedError:  # FBGEMM has this kernel only for CUDA
        for state in tables.split_optimizer_states()[int(arguments["logical_table_ids"])]:
            state[arguments["pruned_indices"]] = 0


def before_reset(sharded: Any, evicted: dict[str, Tensor]) -> Callable[[], None]:
    """Returns what takes `reset_rows` back."""
    saved, random_state = [], torch.get_rng_state()
    for table, rows in evicted.items():
        tables, index = _shards_by_table(sharded)[table]
        for each in (tables.split_embedding_weights()[int(index)], *tables.split_optimizer_states()[int(index)]):
            saved.append((each, rows, each[rows]))

    def undo() -> None:
        for tensor, rows, before in saved:
            tensor[rows] = before
        torch.set_rng_state(random_state)

    return undo
