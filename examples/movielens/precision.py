"""Held-out AUC on MovieLens of one ranker trained in float32 and in bfloat16, and served in int8 and int4.

python examples/movielens/precision.py ml-100k/u.data

MovieLens is the work of GroupLens Research, University of Minnesota: https://grouplens.org/datasets/movielens/
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    SparseType,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from ratings import RatingsError, read_ratings
from torch import nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor, KeyedTensor
from train import ADAGRAD, WIDTH, Ranker, auc
from visits import KEYS, Visits

import compilepath


class FusedTables(nn.Module):
    """A collection's tables in FBGEMM's module, which keeps Adagrad's state in float32 and rounds stochastically."""

    def __init__(self, tables: EmbeddingBagCollection, precision: SparseType) -> None:
        super().__init__()
        weights = [tables.embedding_bags[key].weight.detach() for key in KEYS]
        self.fused = SplitTableBatchedEmbeddingBagsCodegen(
            [(*weight.shape, EmbeddingLocation.HOST, ComputeDevice.CPU) for weight in weights],
            optimizer=OptimType.EXACT_ADAGRAD,
            learning_rate=ADAGRAD["lr"],
            eps=ADAGRAD["eps"],
            pooling_mode=PoolingMode.MEAN,
            weights_precision=precision,
        )
        for target, weight in zip(self.fused.split_embedding_weights(), weights):
            target.copy_(weight)

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        sizes = features.stride_per_key_per_rank()
        bags = self.fused(features.values(), features.offsets(), batch_size_per_feature_per_rank=sizes).view(-1, WIDTH)
        counts = torch.tensor([size for (size,) in sizes])
        rows = features.inverse_indices()[1].T.contiguous() + (counts.cumsum(0) - counts)
        return KeyedTensor(list(KEYS), [WIDTH] * len(KEYS), bags[rows].flatten(1))


def trained(visits: Visits, precision: SparseType, epochs: int) -> nn.Module:
    torch.manual_seed(0)
    model = Ranker(int(visits.users.max()) + 1, int(visits.movies.max()) + 1)
    model.tables = FusedTables(model.tables, precision)
    step = compilepath.compile_step(model, torch.optim.Adam(model.head.parameters(), lr=1e-3))
    for epoch in range(epochs):
        for batch in visits.batches(32, seed=epoch):
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == SparseType.BF16):
                step(*batch)
    return model


def served(model: nn.Module, visits: Visits, tables: Any) -> tuple[Callable[..., Any], int]:
    """The exported program, and the bytes of its tables."""
    exported = compilepath.export(model, next(visits.batches(32)), tables=tables)
    program = exported.program.module()
    return lambda *batch: program(*exported.flatten(*batch)), sum(table["bytes"] for table in exported.tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="u.data, ratings.dat, ratings.csv, a RecBole .inter, or their folder")
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    try:
        visits = Visits(read_ratings(options.path))
    except RatingsError as error:
        raise SystemExit(str(error)) from None
    liked = visits.liked[visits.is_held_out]
    if len(set(liked)) < 2:
        raise SystemExit(f"{options.path}: too few ratings for an AUC")
    for precision, stored in ((SparseType.FP32, (None, "int8", "int4")), (SparseType.BF16, (None,))):
        model = trained(visits, precision, options.epochs)
        for tables in stored:
            score, size = served(model, visits, tables)
            scores = torch.cat([score(*batch)[1] for batch in visits.batches(1024, held_out=True)])
            label = f"trained in {precision.value}, served in {tables or precision.value}"
            print(f"{label}: held-out AUC {auc(scores.numpy(), liked):.5f}, tables {size / 1024:.0f} KiB", flush=True)


if __name__ == "__main__":
    main()
