"""The tiled loss on a GPU."""

from typing import NamedTuple

import pytest
import torch
from torch import nn
from twins import Twins

from compilepath.compiler.rewrites import catalogue_loss as rewrite
from compilepath.dense import catalogue_tiles

pytestmark = pytest.mark.filterwarnings("error::compilepath.errors.SlowPathWarning")

ITEMS, SAMPLES = 40, 10


class Batch(NamedTuple):
    features: torch.Tensor
    target: torch.Tensor

    def to(self, device):
        return self._make(each.to(device) for each in self)


class Retrieval(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Linear(4, ITEMS)
        self.loss = nn.CrossEntropyLoss(torch.rand(ITEMS), ignore_index=0, label_smoothing=0.1)

    def forward(self, batch):
        return (self.loss(self.items(batch.features) / 0.5, batch.target),)


def batch():
    return Batch(torch.randn(SAMPLES, 4), torch.randint(1, ITEMS, (SAMPLES,)) * (torch.arange(SAMPLES) % 3 > 0))


def test_the_tiled_loss_replays_and_never_makes_the_host_wait(gpu, monkeypatch):
    from tape import count_graphs

    graphs, tiles = count_graphs(monkeypatch), []
    monkeypatch.setattr(rewrite, "MANY_ITEMS", ITEMS)
    monkeypatch.setattr(catalogue_tiles, "_tile_rows", lambda count, table: tiles.append(count) or 4)
    twins = Twins(gpu, lambda device: Retrieval().to(device), mode="reduce-overhead")
    twins.train([batch() for _ in range(3)])
    twins.train([batch() for _ in range(3)], steady=True)
    twins.refuse(batch()._replace(target=torch.full((SAMPLES,), ITEMS)), f"cross_entropy got index {ITEMS}")
    twins.train([batch()])
    twins.check()
    assert graphs == {"recorded": 1, "replayed": 5} and set(tiles) == {SAMPLES}
