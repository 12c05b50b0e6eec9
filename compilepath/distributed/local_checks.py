"""Checks the ids of tables that were left unsharded, ahead of the graph, so that every rank hears of a bad one."""

from typing import Any

from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, KeyedJaggedTensor

from compilepath.distributed.input_dist import check_batch
from compilepath.errors import InvalidBatchError
from compilepath.frontend.module_lookup import ModuleSpec
from compilepath.frontend.torchrec.batch import key_order, raw_bags

# By exact class: a subclass may hash its ids first.
CHECKED = (nn.Embedding, nn.EmbeddingBag, EmbeddingBagCollection, EmbeddingCollection)


class LocalCheck:
    def __init__(self, name: str, module: nn.Module, choice: str) -> None:
        self.name, self._module, self._choice = name, module, choice

    def __call__(self, given: Any) -> None:
        module: Any = self._module
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            if isinstance(given, Tensor) and given.numel():
                self._check_ids(given, module.weight.size(0))
        elif isinstance(given, KeyedJaggedTensor):
            lookup = module._compilepath[self._choice]
            if not ModuleSpec(*lookup.spec).obstacle:
                check_batch(lookup.tables, key_order(given), raw_bags(given, lookup.tables.layout.weighted))

    def _check_ids(self, ids: Tensor, rows: int) -> None:
        if ids.is_floating_point():
            raise InvalidBatchError(f"the ids for table {self.name!r} must be integers, not {ids.dtype}")
        for extreme in map(int, ids.aminmax()):
            if not 0 <= extreme < rows:
                raise InvalidBatchError(f"the batch has id {extreme}, but table {self.name!r} has {rows} rows")
