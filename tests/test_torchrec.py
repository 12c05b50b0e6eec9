"""TorchRec's other modules, its jagged tensors and its models."""

import pytest
import torch
from support import KEYS, ROWS, Batch, Pair, Ranker, bag_tables, batch, batches, graphs_compiled, in_backward, jagged
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor, KeyedTensor
from torchrec.models import deepfm, dlrm
from torchrec.models.experimental.transformerdlrm import DLRM_Transformer
from torchrec.modules import feature_processor, fused_embedding_modules, mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict

import compilepath

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")
each_route = pytest.mark.parametrize("route", ["step", "wrapper", "backend"])


def assert_one_compilation(route="step"):
    assert graphs_compiled() <= (3 if route == "backend" else 1)
    assert not torch._dynamo.utils.counters["graph_break"]


def sequence_configs():
    keys = (["a", "b"], ["b"], ["c"])
    return [EmbeddingConfig(ROWS, 4, f"table{index}", feature_names=names) for index, names in enumerate(keys)]


class Sequences(nn.Module):
    """Reads one feature padded, one as it is, and never the last table."""

    def __init__(self, tables=None):
        super().__init__()
        self.tables = tables or EmbeddingCollection(sequence_configs(), need_indices=True)
        self.head = nn.Linear(4, 3)

    def forward(self, batch):
        sequences = self.tables(batch.features)
        padded, raw = sequences["a"].to_padded_dense(3, padding_value=0.5), sequences["b@table1"]
        loss = (self.head(padded).sum(1) - batch.dense).pow(2).mean()
        return loss + (raw.values() * raw.weights()[:, None] / ROWS).sin().sum() / 10, padded, raw.lengths()


@each_route
def test_sequences(route):
    pair = Pair(Sequences, lambda model: torch.optim.Adagrad(model.parameters(), eps=1e-3), route)
    pair.train([*batches(), batch(9, longest=0), batch(9, longest=30)])
    assert_one_compilation(route)


def test_truncated_ids_still_count_for_sparse_adam():
    pair = Pair(lambda: in_backward(Sequences(), torch.optim.SparseAdam, eps=1e-3))
    for table in pair.reference.tables.embeddings.values():
        table.sparse = True
    pair.train(batches(longest=8))


def test_sequences_refuse_inverse_indices_that_they_would_ignore():
    pair = Pair(Sequences)
    with pytest.raises(compilepath.InvalidBatchError, match="'a' has inverse_indices"):
        pair.step(batch(0, variable=True))
    plain = batch(0, 5)
    fields = {"stride_per_key_per_rank": [[5]] * 3, "inverse_indices": (KEYS, torch.arange(5).repeat(3, 1))}
    features = KeyedJaggedTensor(KEYS, plain.features.values(), lengths=plain.features.lengths(), **fields)
    pair.train([plain._replace(features=features)])


def test_a_compiled_collection_returns_ordinary_jagged_tensors():
    tables = EmbeddingCollection(sequence_configs())
    compiled = compilepath.compile(tables, fullgraph=True)
    for seed in range(3):
        sides = []
        for module in (compiled, tables):
            features = jagged(seed, 9, variable=True)
            features._inverse_indices = None
            sides.append({key: (each.values(), each.offsets()) for key, each in module(features).items()})
        torch.testing.assert_close(*sides)
    assert_one_compilation()


class Positioned(Ranker):
    def __init__(self, processors):
        super().__init__(bag_tables(weighted=True))
        for parameter in (processors if isinstance(processors, nn.Module) else nn.ModuleDict(processors)).parameters():
            nn.init.uniform_(parameter)
        if isinstance(processors, feature_processor.PositionWeightedProcessor):
            self.tables = nn.Sequential(processors, self.tables)
        else:
            self.tables = FeatureProcessedEmbeddingBagCollection(self.tables, processors)


PROCESSORS = {
    "per key": lambda: {key: PositionWeightedModule(4 + index) for index, key in enumerate(KEYS)},
    "collection": lambda: PositionWeightedModuleCollection({"a": 4, "c": 6}),
    "processor": lambda: feature_processor.PositionWeightedProcessor(dict.fromkeys(KEYS, 5)),
}


@pytest.mark.parametrize("kind", PROCESSORS)
def test_position_weights(kind):
    pair = Pair(lambda: Positioned(PROCESSORS[kind]())).train(batches())
    if kind != "processor":
        with pytest.raises(compilepath.InvalidBatchError, match=r"'a' has a bag of \d+ ids, but only 4"):
            pair.step(batch(0, 20, longest=9))
        pair.train([batch(0, longest=0)])
    assert_one_compilation()


def fused_bags():
    model = Ranker(bag_tables((8, 4, 8)))
    configs = model.tables.embedding_bag_configs()
    model.tables = fused_embedding_modules.FusedEmbeddingBagCollection(configs, torch.optim.SGD, {"lr": 0.1})
    return model


def fused_sequences():
    tables = fused_embedding_modules.FusedEmbeddingCollection(
        sequence_configs(), torch.optim.SGD, {"lr": 0.1}, need_indices=True
    )
    return Sequences(tables)


@pytest.mark.parametrize("build", [fused_bags, fused_sequences])
def test_fused_collections(build):
    Pair(build, lambda model: torch.optim.SGD(model.head.parameters(), lr=0.1)).train(
        batches(keys=["c", "x", "a", "b"])
    )
    assert_one_compilation()


def fields(jagged):
    return jagged.values(), jagged.weights_or_none(), jagged.lengths(), jagged.offsets()


def jagged_operations(features, other):
    first, nothing, rest = features.split([1, 0, 2])
    reordered, chosen, joined = features.permute([2, 0, 1]), features.permute([1, 1]), type(other).concat([rest, other])
    batches = (first, rest, reordered, chosen, joined)
    rebuilt = KeyedJaggedTensor(
        features.keys(),
        features.values() + 1,
        lengths=features.lengths(),
        stride_per_key_per_rank=features.stride_per_key_per_rank() if features.variable_stride_per_key() else None,
    )
    return (
        [fields(each) for each in (*batches, features["b"], features.to_dict()["c"], joined["x"], rebuilt["c"])],
        [features["a"].to_padded_dense(2), features["b"].to_padded_dense_weights(padding_value=-1)],
        [features.stride(), features.length_per_key(), features.offset_per_key(), joined.stride_per_key()],
    ), [each.keys() for each in (*batches, nothing)]


@pytest.mark.parametrize("variable", [False, True], ids=["fixed", "variable"])
def test_jagged_operations(variable):
    def arguments(seed):
        both = [jagged(seed, 5 + seed, keys=keys, variable=variable, weighted=True).sync() for keys in (KEYS, ["x"])]
        for each in both:
            each._inverse_indices = each._stride = None
        return both

    compiled = compilepath.compile(jagged_operations, fullgraph=True)
    for seed in range(4):
        (ours, our_keys), (eager, eager_keys) = compiled(*arguments(seed)), jagged_operations(*arguments(seed))
        torch.testing.assert_close(ours, eager)
        assert our_keys == eager_keys
    assert_one_compilation()


class Regrouping(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = bag_tables((8, 4), keys=[("a",), ("b",)]), bag_tables((4,), keys=[("c",)])
        self.regroup = KTRegroupAsDict([["c", "a", "b"], ["a"]], ["all", "one"])

    def forward(self, batch):
        left, right = batch.features.split([2, 1])
        keyed = [self.left(left), self.right(right)]
        groups = [*self.regroup(keyed).values(), *KeyedTensor.regroup(keyed, [["b", "c"], ["a"]])]
        return sum(
            (group * torch.arange(group.size(1)) - batch.dense[:, :1]).pow(2).mean() for group in groups
        ) / 50, groups


@each_route
def test_split_and_regroup(route):
    Pair(Regrouping, route=route).train(batches())
    assert_one_compilation(route)


class Clicks(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch: Batch):
        return (self.model(batch.dense, batch.features)[:, 0] - batch.labels).pow(2).mean()


MODELS = {
    "dlrm": lambda tables: dlrm.DLRM(tables, 3, [8], [4, 1]),
    "dcn": lambda tables: dlrm.DLRM_DCN(tables, 3, [8], [4, 1], 1, 2),
    "projection": lambda tables: dlrm.DLRM_Projection(tables, 3, [8], [4, 1], [8], [16]),
    "transformer": lambda tables: DLRM_Transformer(tables, 3, [8], [4, 1], nhead=2, ntransformer_layers=1),
    "deepfm": lambda tables: deepfm.SimpleDeepFMNN(3, tables, 4, 4),
}


@pytest.mark.parametrize("name", MODELS)
def test_torchrecs_models(name):
    def build():
        model = Clicks(MODELS[name](bag_tables()))
        model(batch(0))  # some layers are lazy
        return model

    Pair(build, close={"rtol": 1e-3, "atol": 1e-4}).train(batches(variable=True))
    assert_one_compilation()


class Doubling(EmbeddingBagCollection):
    def forward(self, features):
        keyed = super().forward(features)
        return KeyedTensor(keyed.keys(), keyed.length_per_key(), keyed.values() * 2)


def test_a_subclass_keeps_its_own_forward():
    pair = Pair(lambda: Ranker(Doubling(bag_tables().embedding_bag_configs()))).train(batches())
    assert_one_compilation()
    assert "Doubling" in str(compilepath.explain(pair.model, [batch(0)]))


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


@pytest.mark.filterwarnings("ignore::compilepath.SlowPathWarning")
def test_managed_collision_keeps_its_own_behaviour():
    pair = Pair(Managed).train(batches(5, rows=10**6))
    assert "ManagedCollisionEmbeddingBagCollection" in str(compilepath.explain(pair.model, [batch(0)]))
    pair.check()
