"""The time of a training step on FBGEMM tables of each precision, with row-wise Adagrad.

python benchmarks/precision.py [WORKLOAD] [--rounds 10]
"""

import argparse
import warnings

import torch
from contenders import describe_machine
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    SparseType,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor, nn
from workloads import DENSE_FEATURES, WORKLOADS, Workload, build_batch

import compilepath
from compilepath.demo.timing import take_turns


class Ranker(nn.Module):
    def __init__(self, w: Workload, precision: SparseType) -> None:
        super().__init__()
        specs = [(w.rows, w.width, EmbeddingLocation.HOST, ComputeDevice.CPU)] * w.features
        self.tables = SplitTableBatchedEmbeddingBagsCodegen(
            specs, optimizer=OptimType.EXACT_ROWWISE_ADAGRAD, weights_precision=precision, stochastic_rounding=True
        )
        self.tables.init_embedding_weights_uniform(-0.01, 0.01)
        inputs = DENSE_FEATURES + w.features * w.width
        self.head = nn.Sequential(nn.Linear(inputs, w.hidden), nn.ReLU(), nn.Linear(w.hidden, 1))

    def forward(self, dense: Tensor, ids: Tensor, offsets: Tensor, labels: Tensor) -> Tensor:
        logits = self.head(torch.cat([dense, self.tables(ids, offsets)], dim=1))[:, 0]
        return nn.functional.binary_cross_entropy_with_logits(logits, labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    fixed = [name for name, w in WORKLOADS.items() if not w.user_features and not w.dlrm]
    parser.add_argument("workload", nargs="?", choices=fixed, default="heavy")
    parser.add_argument("--rounds", type=int, default=10, help="turns of eight steps that each precision takes")
    options = parser.parse_args()
    warnings.simplefilter("error", compilepath.SlowPathWarning)  # timing a fallback would mislead
    w = WORKLOADS[options.workload]

    def arguments(seed: int) -> tuple[Tensor, ...]:
        batch = build_batch(w, seed)
        return batch.dense_features, batch.sparse_features.values(), batch.sparse_features.offsets(), batch.labels

    models = {each.value: Ranker(w, each) for each in (SparseType.FP32, SparseType.FP16, SparseType.BF16)}
    steps = {
        name: (compilepath.compile_step(model, torch.optim.Adam(model.head.parameters(), 1e-3)), arguments)
        for name, model in models.items()
    }
    take_turns(steps, 1)
    print(describe_machine())
    for name, milliseconds in take_turns(steps, options.rounds, first=8).items():
        tables = models[name].tables
        size = tables.weights_host.nbytes + tables.momentum1_host.nbytes
        print(f"{name}: {milliseconds:.2f} ms a step, {size / 2**20:.0f} MiB of tables and state")


if __name__ == "__main__":
    main()
