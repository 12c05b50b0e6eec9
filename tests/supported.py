"""A model and batches for each row of docs/support.md, under the row's own words."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import fbgemm_models as fb
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import OptimType, PoolingMode, SparseType
from support import CLOSE, KEYS, ROWS, Ranker, bag_tables, batch, batches, jagged, plain_sgd
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
)
from torchrec.datasets.utils import Batch as TorchRecBatch
from torchrec.models import deepfm, dlrm
from torchrec.models.experimental.transformerdlrm import DLRM_Transformer
from torchrec.modules import feature_processor, feature_processor_, fused_embedding_modules, mc_modules
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.sparse.jagged_tensor import ComputeKJTToJTDict


class Case(NamedTuple):
    build: Callable
    batches: list
    optimize: Callable = plain_sgd
    close: dict = CLOSE


def adagrad(model):
    return torch.optim.Adagrad(model.parameters(), 0.1, eps=1e-3)


def adam(model):
    return torch.optim.AdamW(model.parameters(), eps=1e-3)


def awkward(**options):
    return [*batches(3, **options), lambda: batch(9, longest=0, **options)]


class Reading(nn.Module):
    """Its loss is that of whatever tensors `read(modules, batch)` gives."""

    def __init__(self, read, *parts):
        super().__init__()
        self.read, self.parts, self.gain = read, nn.ModuleList(parts), nn.Parameter(torch.ones(()))

    def forward(self, batch):
        results = self.read(*self.parts, batch)
        return sum((each * self.gain + 0.3).sin().sum() for each in results) / 20, results


# FBGEMM


def on_fbgemm(tables, model=fb.Model, optimize=plain_sgd, close=CLOSE, **shape):
    each = [lambda seed=seed: fb.inputs(seed, **shape) for seed in (0, 5, 7, 9)]
    return Case(lambda: model(tables()), each, optimize, close)


def sizes_from_the_batch(tables, batch):
    features = batch.features
    sizes = features.stride_per_key_per_rank()
    flat = tables(features.values(), features.offsets(), batch_size_per_feature_per_rank=sizes)
    parts = flat.split([size * 8 for (size,) in sizes])
    return [part.view(-1, 8)[inverse] for part, inverse in zip(parts, features.inverse_indices()[1])]


HALF = {"weights_precision": SparseType.FP16, "output_dtype": SparseType.FP16, "stochastic_rounding": False}
FBGEMM = {
    "SGD; mean pooling": on_fbgemm(
        lambda: fb.split_tables(optimizer=OptimType.EXACT_SGD, pooling_mode=PoolingMode.MEAN)
    ),
    "Adagrad; weights, with `feature_requires_grad`": on_fbgemm(
        lambda: fb.split_tables(optimizer=OptimType.EXACT_ADAGRAD),
        lambda tables: fb.Model(tables, torch.tensor([1, 0, 1], dtype=torch.int32)),
        weighted=True,
    ),
    "Row-wise Adagrad; variable batches over several ranks": on_fbgemm(fb.split_tables, ranks=2, weighted=True),
    "Batch sizes that the model also reads": on_fbgemm(fb.split_tables, fb.Splitting, ranks=1),
    "Batch sizes from a `KeyedJaggedTensor`": Case(
        lambda: Reading(sizes_from_the_batch, fb.split_tables((8, 8))), batches(variable=True)
    ),
    "No pooling": on_fbgemm(lambda: fb.split_tables((8, 8), pooling_mode=PoolingMode.NONE)),
    "Mean pooling with weights": on_fbgemm(lambda: fb.split_tables(pooling_mode=PoolingMode.MEAN), weighted=True),
    "Weight decay": on_fbgemm(
        lambda: fb.split_tables((8,), tables_of_features=(0, 0, 0), **fb.DECAYING), ranks=1, weighted=True
    ),
    "Half-precision tables": on_fbgemm(lambda: fb.split_tables(**HALF), close={"rtol": 1e-2, "atol": 1e-2}),
    "`DenseTableBatchedEmbeddingBagsCodegen`": on_fbgemm(fb.dense_tables, optimize=adam, weighted=True),
}


# TorchRec


def sequence_configs():
    keys = (["a", "b"], ["b"], ["c"])
    return [EmbeddingConfig(ROWS, 4, f"table{index}", feature_names=names) for index, names in enumerate(keys)]


def sequence_tables():
    return EmbeddingCollection(sequence_configs(), need_indices=True)


def sequences(tables, batch):
    """One feature padded, one as it is, and the last table never."""
    found = tables(batch.features)
    raw = found["b@table1"]
    return [found["a"].to_padded_dense(3, padding_value=0.5), raw.values() * raw.weights()[:, None], raw.lengths()]


def longest_sequences(tables, batch):
    padded = tables(batch.features)["a"].to_padded_dense()
    return [(padded @ padded.transpose(1, 2)).softmax(2) @ padded]


def fbgemm_on_sequences(tables, batch):
    found = tables(batch.features)["a"]
    rows, offsets = found.values(), found.offsets()
    padded = torch.ops.fbgemm.jagged_2d_to_dense(rows, offsets, 3)
    return [padded, torch.ops.fbgemm.jagged_to_padded_dense(rows * 2, [offsets], [5])]


def one_id_each(seed):
    plain = batch(seed)
    ids = torch.randint(0, ROWS, (3 * len(plain.labels),), generator=torch.Generator().manual_seed(seed))
    return plain._replace(features=KeyedJaggedTensor.from_lengths_sync(KEYS, ids, torch.ones_like(ids)))


def beside_dense(tables, batch):
    found = tables(batch.features)
    rows = found["a"].values()
    return [
        torch.cat([batch.dense, rows, found["c"].values().view(len(batch.dense), -1)], 1),
        rows * batch.dense[:, :1],
    ]


class Positioned(Ranker):
    def __init__(self, processors):
        super().__init__(bag_tables(weighted=True))
        for parameter in (processors if isinstance(processors, nn.Module) else nn.ModuleDict(processors)).parameters():
            nn.init.uniform_(parameter)
        if isinstance(processors, feature_processor.PositionWeightedProcessor):
            self.tables = nn.Sequential(processors, self.tables)
        else:
            self.tables = FeatureProcessedEmbeddingBagCollection(self.tables, processors)


class Recency(feature_processor_.FeatureProcessor):
    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.ones(()))

    def forward(self, features):
        return JaggedTensor(features.values(), (features.values() * -self.rate / ROWS).exp(), features.lengths())


def per_key_positions():
    return Positioned({key: feature_processor_.PositionWeightedModule(4 + index) for index, key in enumerate(KEYS)})


def fused_bags():
    model = Ranker(bag_tables((8, 4, 8)))
    configs = model.tables.embedding_bag_configs()
    model.tables = fused_embedding_modules.FusedEmbeddingBagCollection(configs, torch.optim.SGD, {"lr": 0.1})
    return model


def with_fused_optimizer(model):
    model.tables.fused_optimizer().param_groups[0]["lr"] = 0.5
    return [plain_sgd(model.head), model.tables.fused_optimizer()]


def fused_sequences():
    """TorchRec builds this one for CUDA only, although nothing in it needs a GPU. So it is given tables on the CPU."""
    arguments = (sequence_configs(), torch.optim.SGD, {"lr": 0.1}, torch.device("meta"))
    tables = fused_embedding_modules.FusedEmbeddingCollection(*arguments, need_indices=True)
    tables.embeddings.clear()
    inner = fb.split_tables((4, 4, 4), pooling_mode=PoolingMode.NONE, tables_of_features=[0, 0, 1, 2])
    tables._emb_modules[0]._emb_module = tables.inner = inner
    return Reading(sequences, tables)


def towers():
    def tower(*keys):
        return EmbeddingTower(bag_tables(keys=keys), Values())

    return Reading(lambda each, batch: [each(batch.features)], EmbeddingTowerCollection([tower("a", "b"), tower("c")]))


class Values(nn.Module):
    def forward(self, keyed):
        return keyed.values()


def regrouped(left, right, regroup, batch):
    first, second = batch.features.split([2, 1])
    keyed = [left(first), right(second)]
    groups = [*regroup(keyed).values(), *KeyedTensor.regroup(keyed, [["b", "c"], ["a"]])]
    return [group * torch.arange(group.size(1), device=group.device) / 8 for group in groups]


def regrouping():
    tables = bag_tables((8, 4), keys=["a", "b"]), bag_tables((4,), keys=["c"])
    return Reading(regrouped, *tables, KTRegroupAsDict([["c", "a", "b"], ["a"]], ["all", "one"]))


def rearranged(tables, batch):
    first, rest = batch.features.to(batch.dense.device).permute([2, 0, 1]).split([1, 2])
    return [tables(KeyedJaggedTensor.concat([rest, first])).values()]


def taken_apart(tables, to_dict, batch):
    parts = to_dict(batch.features)
    rebuilt = KeyedJaggedTensor.from_jt_dict({"a": parts["b"], "b": batch.features["c"], "c": parts["a"]})
    return [tables(rebuilt).values(), batch.features.to_dict()["b"].to_padded_dense(2)]


class Doubling(EmbeddingBagCollection):
    def forward(self, features):
        keyed = super().forward(features)
        return KeyedTensor(keyed.keys(), keyed.length_per_key(), keyed.values() * 2)


class Managed(Ranker):
    def __init__(self):
        super().__init__()
        configs, cpu = self.tables.embedding_bag_configs(), torch.device("cpu")
        modules = {
            config.name: mc_modules.MCHManagedCollisionModule(ROWS, cpu, mc_modules.LFU_EvictionPolicy(), 2)
            for config in configs
        }
        self.tables = ManagedCollisionEmbeddingBagCollection(
            self.tables, mc_modules.ManagedCollisionCollection(modules, configs)
        )

    def pooled(self, features):
        return self.tables(features)[0].values()


def hooked():
    model = Ranker()
    model.tables.embedding_bags["table0"].register_forward_hook(lambda module, inputs, output: output * 2)
    return model


def synced(seed):
    plain = batch(seed)
    plain.features.sync().to_dict()
    return plain


TORCHREC = {
    "`EmbeddingBagCollection`": Case(Ranker, awkward(variable=True)),
    "`EmbeddingCollection`, with `need_indices`": Case(
        lambda: Reading(sequences, sequence_tables()), awkward(), adagrad
    ),
    "`JaggedTensor.to_padded_dense()` with no length": Case(
        lambda: Reading(longest_sequences, sequence_tables()), awkward()
    ),
    "One id per sample, used beside dense features": Case(
        lambda: Reading(beside_dense, sequence_tables()), [lambda seed=seed: one_id_each(seed) for seed in range(3)]
    ),
    "FBGEMM's `jagged_2d_to_dense` and `jagged_to_padded_dense`": Case(
        lambda: Reading(fbgemm_on_sequences, sequence_tables()), batches()
    ),
    "`FeatureProcessedEmbeddingBagCollection` with `PositionWeightedModule`": Case(per_key_positions, awkward()),
    "The same with `PositionWeightedModuleCollection`": Case(
        lambda: Positioned(feature_processor_.PositionWeightedModuleCollection({"a": 4, "c": 6})), awkward()
    ),
    "The same with your own processors": Case(lambda: Positioned({key: Recency() for key in KEYS}), awkward()),
    "`PositionWeightedProcessor`": Case(
        lambda: Positioned(feature_processor.PositionWeightedProcessor(dict.fromkeys(KEYS, 5))), batches()
    ),
    "`FusedEmbeddingBagCollection`": Case(fused_bags, batches(keys=["c", "x", "a", "b"]), with_fused_optimizer),
    "`FusedEmbeddingCollection`": Case(fused_sequences, batches(keys=["c", "x", "a", "b"])),
    "`EmbeddingTowerCollection`": Case(towers, batches()),
    "`KeyedJaggedTensor`: `permute`, `split`, `concat`, `to`": Case(
        lambda: Reading(rearranged, bag_tables()), [lambda seed=seed: synced(seed) for seed in range(4)]
    ),
    "Indexing, `to_dict`, `from_jt_dict`, `ComputeKJTToJTDict`": Case(
        lambda: Reading(taken_apart, bag_tables(), ComputeKJTToJTDict()), awkward()
    ),
    "`KeyedTensor.regroup`, `KTRegroupAsDict`": Case(regrouping, awkward()),
    "A subclass whose `forward` calls the parent's": Case(
        lambda: Ranker(Doubling(bag_tables().embedding_bag_configs())), batches()
    ),
    "A collection with a hook on one of its tables": Case(hooked, batches()),
    "`ManagedCollisionEmbeddingBagCollection`": Case(Managed, batches(5, rows=10**6)),
}


# torchrec.models


def with_loss(model):
    def read(inner, batch):
        return [inner(batch.dense, batch.features)]

    return Reading(read, model)


def on_model(build, convert=lambda plain: plain):
    def built():
        model = build(bag_tables())
        model(convert(batch(0)))  # some layers are lazy
        return model

    each = [lambda seed=seed: convert(batch(seed, variable=True)) for seed in range(3)]
    return Case(built, each, close={"rtol": 1e-3, "atol": 1e-4})


def as_model_input(plain):
    return SimpleNamespace(float_features=plain.dense, idlist_features=plain.features, label=plain.labels.sigmoid())


DLRM = (3, [8], [4, 1])
MODELS = {
    "`DLRM`, `DLRMTrain`": on_model(
        lambda tables: dlrm.DLRMTrain(dlrm.DLRM(tables, *DLRM)), lambda plain: TorchRecBatch(*plain[:2], plain[2] > 0)
    ),
    "`DLRMWrapper`": on_model(lambda tables: dlrm.DLRMWrapper(tables, *DLRM), as_model_input),
    "`DLRM_DCN`": on_model(lambda tables: with_loss(dlrm.DLRM_DCN(tables, *DLRM, 1, 2))),
    "`DLRM_Projection`": on_model(lambda tables: with_loss(dlrm.DLRM_Projection(tables, *DLRM, [8], [16]))),
    "`DLRM_Transformer`": on_model(lambda tables: with_loss(DLRM_Transformer(tables, *DLRM, 2, 1))),
    "`SimpleDeepFMNN`, `SimpleDeepFMNNWrapper`": on_model(
        lambda tables: deepfm.SimpleDeepFMNNWrapper(3, tables, 4, 4), as_model_input
    ),
}


# torch.nn


class Words(nn.Module):
    def __init__(self, tied=False, **options):
        super().__init__()
        self.table, self.tied = nn.Embedding(ROWS, 4, **options), tied

    def forward(self, ids):
        rows = self.table(ids)
        return (rows @ self.table.weight.T if self.tied else rows).sin().mean()


class Checkpointed(Words):
    def forward(self, ids):
        return checkpoint(lambda: self.table(ids).sin(), use_reentrant=False).mean() + self.table(ids[1:]).mean()


def words(count=3):
    return [torch.randint(0, 9, (3 + seed,), generator=torch.Generator().manual_seed(seed)) for seed in range(count)]


class EveryBag(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        options = [{"mode": mode, "padding_idx": padding} for mode in ("sum", "mean") for padding in (None, 1)]
        self.bags = nn.ModuleList(nn.EmbeddingBag(ROWS, 4, sparse=sparse, **each) for each in options)
        self.largest = nn.EmbeddingBag(ROWS, 4, mode="max", padding_idx=0, include_last_offset=True)
        self.rows = nn.Embedding(ROWS, 4, padding_idx=-ROWS, sparse=sparse)
        self.gain = nn.Parameter(torch.ones(()))
        nn.init.uniform_(self.rows.weight)

    def forward(self, ids, offsets, weights, grid):
        results = [bag(ids, offsets[:-1], weights * self.gain if bag.mode == "sum" else None) for bag in self.bags]
        results += [self.largest(ids, offsets), self.bags[3](grid), self.rows(grid).sum(1)]
        return sum((each - 1).pow(2).mean() for each in results), results


def plain_bags(seed, longest=4):
    features = jagged(seed, 4 + seed, keys=["a"], weighted=True, longest=longest)
    grid = torch.randint(0, 4, (4 + seed, 3), generator=torch.Generator().manual_seed(seed))
    return features.values(), features.offsets().long(), features.weights(), grid


PLAIN_BAGS = [*map(plain_bags, range(3)), plain_bags(5, longest=0)]
TORCH = {
    "`nn.EmbeddingBag`: sum, mean, max, `padding_idx`, per-sample weights": Case(
        lambda: EveryBag(sparse=False), PLAIN_BAGS, adagrad
    ),
    "`nn.Embedding` with `sparse=True` and SparseAdam": Case(
        lambda: Words(sparse=True, padding_idx=2), words(), lambda model: torch.optim.SparseAdam(model.parameters())
    ),
    "A table under AdamW": Case(Words, words(), adam),
    "A table that the loss also reads directly": Case(lambda: Words(tied=True, sparse=True), words(), adam),
    "`max_norm`, on the CPU": Case(lambda: Words(max_norm=0.5, sparse=True), words(), adagrad),
    "A lookup under activation checkpointing": Case(lambda: Checkpointed(sparse=True), words(), adagrad),
    "`scale_grad_by_freq`": Case(lambda: Words(scale_grad_by_freq=True), words()),
    "float64 with `sparse=True`": Case(lambda: Words(sparse=True).double(), words()),
}

CASES = {**FBGEMM, **TORCHREC, **MODELS, **TORCH}
