"""The demo's model where TorchRec is installed: its DLRM, unmodified."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.datasets.utils import Batch
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import RowWiseAdagrad

from compilepath.demo import stock
from compilepath.demo.click_log import CPU, DENSE_FEATURES, KEYS, ROWS, WIDTH, Clicks
from compilepath.demo.timing import loop_step

TITLE = "TorchRec's DLRM"


def build(device: torch.device = CPU) -> nn.Module:
    torch.manual_seed(0)
    configs = [
        EmbeddingBagConfig(ROWS, WIDTH, f"{key}_table", feature_names=[key], pooling=PoolingType.MEAN) for key in KEYS
    ]
    tables = EmbeddingBagCollection(configs).to(device)
    _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.05, "eps": 1e-8})
    return DLRMTrain(DLRM(tables, DENSE_FEATURES, [64, WIDTH], [128, 64, 1])).to(device)


def dense_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(
        [p for name, p in model.named_parameters() if "embedding_bags" not in name], 3e-3, fused=True
    )


def arguments(clicks: Clicks) -> tuple[Any, ...]:
    features = KeyedJaggedTensor(
        KEYS,
        clicks.ids,
        lengths=clicks.lengths,
        stride_per_key_per_rank=clicks.bags_per_key,
        inverse_indices=(KEYS, clicks.inverse),
    )
    return (Batch(clicks.dense, features, clicks.labels),)


def expanded(clicks: Clicks) -> tuple[Any, ...]:
    (batch,) = arguments(clicks)
    return (Batch(clicks.dense, stock.one_bag_per_sample(batch.sparse_features), clicks.labels),)


def stock_step(device: torch.device) -> Callable[..., Any]:
    model = stock.with_fused_tables(build(device), device)
    return loop_step(model, dense_optimizer(model.module))
