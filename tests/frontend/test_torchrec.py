"""TorchRec's sequences and jagged tensors. test_support_table.py has its modules and models, one by one."""

import importlib
from pathlib import Path

import pytest
import supported
import torch
from support import KEYS, Pair, batch, batches, graphs_compiled, jagged
from supported import Reading, adagrad, sequence_configs, sequence_tables, sequences
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingCollection, KeyedJaggedTensor

import compilepath
from compilepath.compiler import rewrites
from compilepath.embedding import error_flags, key_bounds
from compilepath.embedding.batch import RawBags
from compilepath.embedding.keys import KeyOrder
from compilepath.embedding.ops.jagged import read_size

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")
interpreted = pytest.mark.usefixtures("without_inductor")


def assert_one_compilation(route="step"):
    assert graphs_compiled() <= (3 if route == "backend" else 1)
    assert not torch._dynamo.utils.counters["graph_break"]


def everything(tables, left, right, regroup, positioned, batch):
    return [
        *sequences(tables, batch),
        *supported.longest_sequences(tables, batch),
        *supported.regrouped(left, right, regroup, batch),
        positioned.pooled(batch.features),
    ]


@pytest.mark.parametrize("route", ["step", "wrapper"])
def test_sequences_splits_and_position_weights_together(route, request):
    if route == "wrapper":  # under Inductor its two graphs take a minute
        request.getfixturevalue("without_inductor")

    def build():
        return Reading(everything, sequence_tables(), *supported.regrouping().parts, supported.per_key_positions())

    pair = Pair(build, adagrad, route).train(supported.awkward())
    with pytest.raises(compilepath.InvalidBatchError, match=r"'a' has a bag of \d+ ids, but only 4"):
        pair.step(batch(0, 20, longest=9))
    pair.train(batches(1))
    assert_one_compilation()


def test_the_target_attention_example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example = importlib.import_module("target_attention")
    pair = Pair(example.TargetAttention, adagrad, close={"rtol": 1e-3, "atol": 1e-4})
    pair.train([lambda seed=seed: example.make_batch(seed, 5 + seed) for seed in range(5)])
    assert_one_compilation()


@interpreted
def test_only_a_feature_that_is_read_unpadded_adds_a_symbol(monkeypatch):
    def read(tables, batch):
        return [*sequences(tables, batch), batch.features.to_dict()["a"].lengths()]

    def record(graph):
        remove(graph)
        names.extend(node.args[1] for node in graph.nodes if node.target is read_size)

    names, remove = [], rewrites.remove_unread_features
    monkeypatch.setattr(rewrites, "remove_unread_features", record)
    Pair(lambda: Reading(read, sequence_tables())).train(batches(2, keys=[*KEYS, "x", "y"]))
    assert names == ["ids[b]"]


@interpreted
def test_layers_that_read_a_lookup_directly_pass_on_the_gradient_from_before_their_step():
    def read(tables, layers, batch):
        return [layers(tables(batch.features)["a"].values())]

    def build():
        return Reading(read, sequence_tables(), nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)))

    Pair(build).train(supported.awkward())


@interpreted
def test_truncated_ids_still_count_for_sparse_adam():
    def build():
        tables = sequence_tables()
        _apply_optimizer_in_backward(torch.optim.SparseAdam, tables.parameters(), {"lr": 0.1, "eps": 1e-3})
        return Reading(sequences, tables)

    pair = Pair(build)
    for table in pair.reference.parts[0].embeddings.values():
        table.sparse = True
    pair.train(batches(longest=8))


@interpreted
def test_sequences_refuse_inverse_indices_that_they_would_ignore():
    pair = Pair(lambda: Reading(sequences, sequence_tables()))
    with pytest.raises(compilepath.InvalidBatchError, match="'a' has inverse_indices"):
        pair.step(batch(0, variable=True))
    plain = batch(0, 5)
    fields = {"stride_per_key_per_rank": [[5]] * 3, "inverse_indices": (KEYS, torch.arange(5).repeat(3, 1))}
    features = KeyedJaggedTensor(KEYS, plain.features.values(), lengths=plain.features.lengths(), **fields)
    pair.train([plain._replace(features=features)])


@interpreted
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


@interpreted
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


@interpreted
def test_explain_reports_subclasses():
    subclass = supported.CASES["A subclass whose `forward` calls the parent's"].build()
    assert "Doubling" in str(compilepath.explain(subclass, [batch(0)]))


@pytest.mark.parametrize("variable", [False, True], ids=["fixed", "variable"])
@pytest.mark.parametrize(
    ("change", "message"),
    [(0, None), (-9, "'c' has a negative"), (1, "lengths.* sum to"), (None, "'c' has a bag of 4 ids, but only 3")],
)
def test_a_device_finds_what_the_host_finds_in_a_batch_that_is_taken_apart(change, message, variable):
    lengths, strides = torch.tensor([5, 0, 1, 2, 4, 1]), torch.tensor([[1], [3], [2]]) if variable else None
    lengths[-1] += change or 0
    raw = RawBags(torch.zeros(13, dtype=torch.int64), lengths, None, strides, None)
    arguments = (KeyOrder.of(KEYS), raw, [-1, 2, 3 if change is None else 4])
    if message is None:
        torch.testing.assert_close(key_bounds.on_device(*arguments), key_bounds.on_host(*arguments))
        return
    for check in (key_bounds.on_host, key_bounds.on_device):
        with pytest.raises(compilepath.InvalidBatchError, match=message):
            check(*arguments)
    with error_flags.collecting([]):
        _, starts, valid = key_bounds.on_device(*arguments)
    assert not valid and not starts.any()
