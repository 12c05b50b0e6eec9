"""The models and batches that the benchmarks share."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import RowWiseAdagrad

DENSE_FEATURES = 13


@dataclass(frozen=True)
class Workload:
    features: int
    rows: int
    width: int
    samples: int
    bag: int  # mean ids in a bag; 1 means exactly one
    user_features: int = 0  # stored once per user, with `user_bag` ids each
    user_bag: int = 0
    dlrm: bool = False  # DLRM under SGD, or else an MLP under Adam with row-wise Adagrad tables
    skewed: bool = True  # the nth hottest id is drawn in proportion to 1/n
    hidden: int = 64  # the width of the MLP


WORKLOADS = {
    "criteo": Workload(26, 100_000, 16, 128, 1, dlrm=True),
    "ranking": Workload(100, 50_000, 32, 256, 5),
    "variable": Workload(48, 50_000, 32, 512, 2, user_features=24, user_bag=40),
    "heavy": Workload(32, 100_000, 64, 1024, 30),
}
SAMPLES_PER_USER = 8


class MLPRanker(nn.Module):
    def __init__(self, tables: nn.Module, width: int, hidden: int = 64) -> None:
        super().__init__()
        self.tables = tables
        self.head = nn.Sequential(nn.Linear(DENSE_FEATURES + width, hidden), nn.ReLU(), nn.Linear(hidden, 1))

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([batch.dense_features, self.tables(batch.sparse_features).values()], dim=1)
        logits = self.head(inputs)[:, 0]
        return nn.functional.binary_cross_entropy_with_logits(logits, batch.labels), logits.detach()


def build_model(w: Workload, device: torch.device | str = "cpu") -> nn.Module:
    torch.manual_seed(0)
    configs = [EmbeddingBagConfig(w.rows, w.width, f"table_{i}", feature_names=[f"f{i}"]) for i in range(w.features)]
    tables = EmbeddingBagCollection(configs)
    if w.dlrm:
        model = DLRMTrain(DLRM(tables, DENSE_FEATURES, [512, 256, 64, w.width], [512, 256, 1])).to(device)
        _apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 0.1})
    else:
        model = MLPRanker(tables, w.features * w.width, w.hidden).to(device)
        _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.01, "eps": 1e-8})
    return model


def build_optimizer(w: Workload, model: nn.Module) -> torch.optim.Optimizer:
    dense = [p for name, p in model.named_parameters() if "embedding_bags" not in name]
    return torch.optim.SGD(dense, lr=0.1, fused=True) if w.dlrm else torch.optim.Adam(dense, lr=1e-3, fused=True)


def build_batch(w: Workload, seed: int, size: int | None = None) -> Batch:
    """Without `size`, the number of samples wanders a little from batch to batch."""
    random = torch.Generator().manual_seed(seed)
    size = w.samples + seed % 5 if size is None else size
    keys = [f"f{i}" for i in range(w.features)]
    lengths, inverse = [], []
    for index in range(w.features):
        bags, mean = size, w.bag
        if index < w.user_features:
            users = torch.poisson(torch.tensor(size / SAMPLES_PER_USER), generator=random)
            bags, mean = min(size, 1 + int(users)), w.user_bag
        means = torch.full((bags,), float(mean))
        lengths.append((means if mean == 1 else torch.poisson(means, generator=random)).int())
        inverse.append(torch.arange(size) * bags // max(size, 1))
    draws = torch.rand(int(sum(each.sum() for each in lengths)), generator=random, dtype=torch.float64)
    # The multiplier scatters the hot ids over the table.
    ids = ((draws * math.log(w.rows)).exp().long() * 1_000_003 if w.skewed else (draws * w.rows).long()) % w.rows
    features = KeyedJaggedTensor(
        keys,
        ids,
        lengths=torch.cat(lengths),
        stride_per_key_per_rank=[[len(each)] for each in lengths] if w.user_features else None,
        inverse_indices=(keys, torch.stack(inverse)) if w.user_features else None,
    )
    dense = torch.randn(size, DENSE_FEATURES, generator=random)
    return Batch(dense, features, torch.randint(0, 2, (size,), generator=random).float())
