"""The workloads in plain torch, for a GPU without FBGEMM's CUDA build.

All tables are stretches of one `nn.EmbeddingBag` with sparse gradients, which is the fastest way to write them so.
torch has no row-wise Adagrad, so Adagrad takes its place.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from shapes import DENSE_FEATURES, Workload, draw_bags
from torch import Tensor, nn

_BAGS_ROUNDED_TO = 1024  # a variable batch is filled up with empty bags, so that its shapes repeat


class PlainBatch(NamedTuple):
    dense: Tensor
    ids: Tensor
    offsets: Tensor
    inverse: Tensor | None  # [features, samples], into all the bags
    labels: Tensor

    def to(self, device: torch.device) -> "PlainBatch":
        return self._make(each if each is None else each.to(device) for each in self)


def _layers(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())))


class Head(nn.Module):
    def __init__(self, w: Workload) -> None:
        super().__init__()
        self.bottom = _layers(DENSE_FEATURES, 512, 256, 64, w.width) if w.dlrm else None
        self.register_buffer("pairs", torch.triu_indices(w.features + 1, w.features + 1, 1))
        widths = (w.width + self.pairs.size(1), 512, 256) if w.dlrm else (DENSE_FEATURES + w.features * w.width, 64)
        self.top = nn.Sequential(_layers(*widths), nn.Linear(widths[-1], 1))

    def forward(self, dense: Tensor, pooled: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if self.bottom is not None:
            dense = self.bottom(dense)
            vectors = torch.cat([dense[:, None], pooled], 1)
            pooled = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        logits = self.top(torch.cat([dense, pooled.flatten(1)], 1))[:, 0]
        return nn.functional.binary_cross_entropy_with_logits(logits, labels), logits.detach()


class PlainModel(nn.Module):
    def __init__(self, w: Workload) -> None:
        super().__init__()
        self.features, self.head = w.features, Head(w)
        self.tables = nn.EmbeddingBag(w.features * w.rows, w.width, mode="sum", sparse=True)
        nn.init.uniform_(self.tables.weight, -(w.rows**-0.5), w.rows**-0.5)

    def forward(self, batch: PlainBatch) -> tuple[Tensor, Tensor]:
        bags = self.tables(batch.ids, batch.offsets)
        pooled = bags.view(self.features, len(batch.dense), -1) if batch.inverse is None else bags[batch.inverse]
        return self.head(batch.dense, pooled.transpose(0, 1), batch.labels)


def build_model(w: Workload, device: torch.device) -> PlainModel:
    torch.manual_seed(0)
    with device:
        return PlainModel(w)


def build_optimizers(w: Workload, model: PlainModel) -> list[torch.optim.Optimizer]:
    dense, tables = model.head.parameters(), model.tables.parameters()
    if w.dlrm:
        return [torch.optim.SGD(dense, lr=0.1, fused=True), torch.optim.SGD(tables, lr=0.1)]
    return [torch.optim.Adam(dense, lr=1e-3, fused=True), torch.optim.Adagrad(tables, lr=0.01, eps=1e-8)]


def build_batch(w: Workload, seed: int) -> PlainBatch:
    random, size = torch.Generator().manual_seed(seed), w.samples + seed % 5
    ids, lengths, inverse = draw_bags(w, size, random)
    ids += (w.rows * torch.arange(w.features)).repeat_interleave(torch.stack([each.sum() for each in lengths]))
    every_length, expansion = torch.cat(lengths).long(), None
    if w.user_features:
        counts = torch.tensor([len(each) for each in lengths])
        expansion = torch.stack(inverse) + (counts.cumsum(0) - counts)[:, None]
        every_length = nn.functional.pad(every_length, (0, -len(every_length) % _BAGS_ROUNDED_TO))
    dense, labels = torch.randn(size, DENSE_FEATURES, generator=random), torch.randint(0, 2, (size,), generator=random)
    return PlainBatch(dense, ids, every_length.cumsum(0) - every_length, expansion, labels.float())
