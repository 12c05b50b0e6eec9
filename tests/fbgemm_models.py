"""Models on FBGEMM's table modules, and their inputs. Nothing here imports TorchRec."""

import itertools
import random

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    DenseTableBatchedEmbeddingBagsCodegen,
    EmbeddingLocation,
    OptimType,
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)
from torch import nn

ROWS = 40
DECAYING = {"weight_decay": 0.1, "weight_decay_mode": WeightDecayMode.L2}

# FBGEMM's own fake kernels for these differ from the real ones. They are not ours to replace, so no adapter calls them.
DRIFTED = {
    "all_to_one_device": "only the real kernel returns its inputs",
    "group_index_select_dim0": "a saved tensor has another size",
    "kt_regroup_arguments": "the fake results are floats",
    "new_unified_tensor": "the fake result has another size",
    "regroup_keyed_tensor": "it calls kt_regroup_arguments",
    "sum_reduce_to_one": "the fake result is on the meta device",
    "zero_collision_hash": "only the fake kernel returns its input",
}


def split_tables(widths=(8, 4), optimizer=OptimType.EXACT_ROWWISE_ADAGRAD, tables_of_features=(0, 0, 1), **options):
    specs = [(ROWS, width, EmbeddingLocation.HOST, ComputeDevice.CPU) for width in widths]
    tables = SplitTableBatchedEmbeddingBagsCodegen(
        specs, feature_table_map=list(tables_of_features), optimizer=optimizer, learning_rate=0.1, eps=1e-3, **options
    )
    tables.init_embedding_weights_uniform(-1, 1)
    return tables


def dense_tables(**options):
    return DenseTableBatchedEmbeddingBagsCodegen([(ROWS, 8), (ROWS, 4)], [0, 0, 1], use_cpu=True, **options)


class Model(nn.Module):
    def __init__(self, tables, wanted=None):
        super().__init__()
        self.tables, self.wanted, self.gain = tables, wanted, nn.Parameter(torch.ones(()))

    def forward(self, ids, offsets, weights, sizes):
        out = self.tables(ids, offsets, None if weights is None else weights * self.gain, self.wanted, sizes)
        return (out.float() * self.gain - 1).pow(2).mean(), out


class Splitting(Model):
    """Reads the batch sizes itself."""

    def forward(self, ids, offsets, weights, sizes):
        counts = [size * width for (size,), width in zip(sizes, (8, 8, 4))]
        first, _, last = self.tables(ids, offsets, batch_size_per_feature_per_rank=sizes).split(counts)
        return (first.view(-1, 8).mean(0)[:4] * last.view(-1, 4) * self.gain - 1).pow(2).mean()


def inputs(seed, ranks=0, weighted=False, longest=4):
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    sizes = [[choose.randint(1, 6) for _ in range(ranks)] for _ in range(3)] if ranks else None
    bags = sum(map(sum, sizes)) if ranks else 3 * (2 + seed)
    offsets = torch.tensor([0, *itertools.accumulate(choose.randint(0, longest) for _ in range(bags))])
    ids = torch.randint(0, ROWS, (int(offsets[-1]),), generator=generator)
    return ids, offsets, torch.rand(len(ids), generator=generator) if weighted else None, sizes


def with_adam(tables, optimizer):
    """Gives CPU tables the optimizer and its state as FBGEMM lays them out on CUDA. It has no Adam on a CPU."""
    per_row = sum(rows for rows, *_ in tables.embedding_specs)
    tables.optimizer, tables.momentum1_host.data = optimizer, torch.zeros(len(tables.weights_host))
    tables.register_buffer(
        "momentum2_host", torch.zeros(len(tables.weights_host) if optimizer == OptimType.ADAM else per_row)
    )
    return tables
