"""The demo's model where TorchRec is absent: an MLP over FBGEMM's fused tables."""

from collections.abc import Callable
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor, nn

from compilepath.demo.click_log import CPU, DENSE_FEATURES, KEYS, ROWS, WIDTH, Clicks, copy_bags
from compilepath.demo.timing import loop_step

TITLE = "An MLP over FBGEMM's tables (TorchRec is not installed)"


class Ranker(nn.Module):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        place = EmbeddingLocation.DEVICE if device.type == "cuda" else EmbeddingLocation.HOST
        self.tables = SplitTableBatchedEmbeddingBagsCodegen(
            [(ROWS, WIDTH, place, ComputeDevice[device.type.upper()])] * len(KEYS),
            optimizer=OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=0.05,
            pooling_mode=PoolingMode.MEAN,
        )
        self.tables.init_embedding_weights_uniform(-0.01, 0.01)
        self.head = nn.Sequential(nn.Linear(DENSE_FEATURES + len(KEYS) * WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(
        self,
        dense: Tensor,
        labels: Tensor,
        ids: Tensor,
        offsets: Tensor,
        bags_per_key: list[list[int]] | None = None,
        bags_per_sample: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        pooled = self.tables(ids, offsets, batch_size_per_feature_per_rank=bags_per_key)
        if bags_per_sample is not None:  # a variable batch gives one row a bag
            pooled = nn.functional.embedding(bags_per_sample, pooled.view(-1, WIDTH)).view(-1, len(KEYS) * WIDTH)
        logits = self.head(torch.cat([dense, pooled], dim=1))[:, 0]
        return nn.functional.binary_cross_entropy_with_logits(logits, labels), logits


def build(device: torch.device = CPU) -> nn.Module:
    torch.manual_seed(0)
    return Ranker(device).to(device)


def dense_optimizer(model: Any) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.head.parameters(), 3e-3, fused=True)


def _offsets(lengths: Tensor) -> Tensor:
    return nn.functional.pad(lengths.cumsum(0), (1, 0))


def arguments(clicks: Clicks) -> tuple[Any, ...]:
    bags = clicks.bag_of_each_sample().T.contiguous()
    return clicks.dense, clicks.labels, clicks.ids, _offsets(clicks.lengths), clicks.bags_per_key, bags


def expanded(clicks: Clicks) -> tuple[Any, ...]:
    ids, lengths = copy_bags(clicks.ids, clicks.lengths, clicks.bag_of_each_sample().flatten())
    return clicks.dense, clicks.labels, ids, _offsets(lengths)


def stock_step(device: torch.device) -> Callable[..., Any]:
    model = build(device)
    return loop_step(model, dense_optimizer(model))
