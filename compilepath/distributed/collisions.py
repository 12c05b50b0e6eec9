"""Managed collision on a rank's own shards: the ids that it was sent are counted, evicted for and turned into rows."""

from typing import Any
from weakref import ref

import torch
from torch import Tensor

from compilepath._compat import torchrec_collisions as private
from compilepath.distributed.placement import Placement
from compilepath.embedding import undo
from compilepath.frontend.torchrec.remapper import Remapper, replace_runs, rows_for
from compilepath.kernels.library import define, owner_of


class ShardRemapper(Remapper):
    def __init__(self, module: Any, placement: Placement) -> None:
        super().__init__()
        self._module, layout = ref(module), placement.layout
        pieces = placement.pieces[placement.ranks.own]
        self._tables = [layout.tables[layout.features[piece.feature].table].name for piece in pieces]

    def remap(self, ids: Tensor, runs: Tensor, first_piece: int) -> Tensor:
        module, rows = self._module(), ids.clone()
        collection = private.collisions_of(module)
        by_table: dict[str, list[Any]] = {}
        # Stock counts a table's ids feature by feature, and rank by rank within that.
        for table, of_piece in zip(self._tables[first_piece:], runs.tolist()):
            by_table.setdefault(table, []).extend(of_piece)
        for table, own in by_table.items():
            each = private.collision_modules(collection)[table]
            replace_runs(rows, own, lambda raw, each=each: rows_for(each, raw) - private.first_row(each))  # type: ignore[misc]
        evicted = {table: each for table, each in collection.evict().items() if each is not None}
        if evicted:
            undo.note(private.before_reset(module, evicted))
            private.reset_rows(module, evicted)
        return rows


# `runs` is [pieces, sources, 2]: where the ids of the pieces from `first_piece` on begin and end.
remap_shard = define(
    "remap_shard(Tensor(a!) remapper, Tensor ids, Tensor runs, int first_piece) -> Tensor",
    lambda remapper, *arguments: owner_of(remapper).remap(*arguments),
    lambda remapper, ids, *_: torch.empty_like(ids),
)
# Keeps a later call's eviction from resetting rows before these have been looked up.
after_lookup = define("after_lookup(Tensor(a!) remapper, Tensor rows) -> ()", lambda *_: None, lambda *_: None)
