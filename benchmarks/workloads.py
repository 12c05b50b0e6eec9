"""The models and batches that the benchmarks share."""

import torch
from shapes import DENSE_FEATURES, WORKLOADS, Workload, draw_bags
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import RowWiseAdagrad

__all__ = ["DENSE_FEATURES", "WORKLOADS", "Workload"]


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
    ids, lengths, inverse = draw_bags(w, size, random)
    features = KeyedJaggedTensor(
        keys,
        ids,
        lengths=torch.cat(lengths),
        stride_per_key_per_rank=[[len(each)] for each in lengths] if w.user_features else None,
        inverse_indices=(keys, torch.stack(inverse)) if w.user_features else None,
    )
    dense = torch.randn(size, DENSE_FEATURES, generator=random)
    return Batch(dense, features, torch.randint(0, 2, (size,), generator=random).float())
