"""Every kind of model gives eager's result, at sizes that its example did not have."""

import pytest
import torch
from export_models import KEYS, ROWS, Net, assert_exports, bag_config, bags, jagged, sequences
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    DenseTableBatchedEmbeddingBagsCodegen,
    EmbeddingLocation,
    PoolingMode,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from supported import fused_sequences
from torch import nn
from torchrec import DataType, EmbeddingBagCollection, JaggedTensor, KeyedJaggedTensor, KeyedTensor, PoolingType
from torchrec.datasets.utils import Batch
from torchrec.models.deepfm import SimpleDeepFMNN
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRM_Projection, DLRMTrain
from torchrec.models.experimental.transformerdlrm import DLRM_Transformer
from torchrec.modules.feature_processor import PositionWeightedProcessor
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.sparse.jagged_tensor import permute_multi_embedding

from compilepath import SlowPathWarning, export
from compilepath.testing import assert_export_round_trips

MEAN = PoolingType.MEAN


def features(**options):
    return lambda samples, longest: (jagged(samples, longest, **options),)


def with_dense(**options):
    def arguments(samples, longest):
        return torch.linspace(-1, 1, samples * 6).view(samples, 6), jagged(samples, longest, **options)

    return arguments


def randomized(module):
    for parameter in module.parameters():
        nn.init.uniform_(parameter, -1, 1)
    return module


@pytest.mark.parametrize("variable", [False, True])
def test_mixed_widths_pooling_and_shared_tables_and_features(variable):
    tables = [bag_config("x", "ca", 8), bag_config("y", "a", pooling=MEAN), bag_config("z", "bc", 8)]
    assert_exports(EmbeddingBagCollection(tables), features(keys=("c", "unused", "a", "b"), variable=variable))


@pytest.mark.parametrize("variable", [False, True])
def test_weighted_bags(variable):
    assert_exports(bags("ba", weighted=True), features(weighted=True, variable=variable))


def test_half_precision_tables():
    model = EmbeddingBagCollection(
        [bag_config("x", "a", data_type=DataType.FP16), bag_config("y", "b", pooling=MEAN), bag_config("z", "c")]
    )
    model.embedding_bags["y"].bfloat16()
    assert_exports(model, features())


@pytest.mark.parametrize("example", [(1, 1), (1, 0), (3, 0)])
@pytest.mark.parametrize("variable", [False, True])
def test_an_example_of_one_sample_or_no_ids_fixes_no_size(example, variable):
    model = Net(lambda net, x, f: net.tables(f).values() * x.sum(1, keepdim=True), tables=bags(weighted=True))
    assert_exports(model, with_dense(weighted=True, variable=variable), example)


def test_one_user_broadcast_over_candidates():
    model = Net(lambda net, x, f: (net.tables(f).values()[:, :6].expand(len(x), -1) * x).sum(1), tables=bags())
    assert_exports(model, lambda samples, longest: (with_dense()(samples, longest)[0], jagged(1, longest)))


def test_a_table_that_is_also_read_directly():
    model = Net(
        lambda net, f: net.tables(f)["a"] @ net.tables.embedding_bags["t_b"].weight.T + net.tables(f)["c"].sum(),
        tables=bags(),
    )
    assert_exports(model, features())


def test_a_customised_table_keeps_its_behaviour():
    model = bags()
    model.embedding_bags["t_a"].register_forward_hook(lambda module, args, output: output * 3)
    model.embedding_bags["t_b"].padding_idx = 2
    with pytest.warns(SlowPathWarning, match="t_a"):
        assert_exports(model, features(variable=True))


def test_collections_see_entries_replaced_in_the_cached_dict():
    def run(net, f):
        f.to_dict()["a"] = f["b"]
        return net.tables(f)

    assert_exports(Net(run, tables=bags()), features())


def test_fused_bags():
    tables = [bag_config("x", "ca", 8), bag_config("y", "b", pooling=MEAN), bag_config("z", "a")]
    assert_exports(FusedEmbeddingBagCollection(tables, torch.optim.SGD, {"lr": 0.1}), features())


def test_fused_bags_take_equal_batch_sizes_per_key():
    def with_strides(samples):
        plain = jagged(samples)
        return KeyedJaggedTensor(KEYS, plain.values(), lengths=plain.lengths(), stride_per_key_per_rank=[[samples]] * 3)

    model = FusedEmbeddingBagCollection([bag_config("x", "abc")], torch.optim.SGD, {"lr": 0.1})
    exported, batch = export(model, (with_strides(4),)), with_strides(7)
    torch.testing.assert_close(exported.program.module()(*exported.flatten(batch)), model(batch).values())


def test_a_batch_may_be_written_to_after_it_was_permuted():
    def run(net, batch):
        permuted = batch.permute([2, 0, 1])
        batch.weights().mul_(2)
        return net.tables(permuted).values() + net.tables(batch).values()

    def arguments(samples):
        return (jagged(samples, weighted=True),)

    model = Net(run, tables=bags(weighted=True))
    exported, (batch,) = export(model, arguments(4)), arguments(7)
    inputs = [each.clone() for each in exported.flatten(batch)]
    torch.testing.assert_close(exported.program.module()(*inputs), model(batch))


def test_fused_sequences():
    assert_exports(fused_sequences().parts[0], features())


def test_many_features_of_alternating_dims():
    keys = [f"f{i}" for i in range(12)]
    tables = [bag_config(key, [key], 4 + 4 * (i % 2)) for i, key in enumerate(keys)]
    assert_exports(EmbeddingBagCollection(tables), features(keys=keys))


@pytest.mark.parametrize("kind", ["modules", "collection", "processor"])
def test_position_weights(kind):
    tables = bags(weighted=True)
    if kind == "processor":
        processor = PositionWeightedProcessor(dict.fromkeys(KEYS, 8))
        model = Net(lambda net, f: net.tables(net.processor(f)), tables=tables, processor=processor)
    elif kind == "modules":
        model = FeatureProcessedEmbeddingBagCollection(tables, {key: PositionWeightedModule(8) for key in KEYS})
    else:
        model = FeatureProcessedEmbeddingBagCollection(tables, PositionWeightedModuleCollection({"a": 8, "c": 9}))
    assert_exports(randomized(model), features())


def test_position_weights_on_a_variable_batch_equal_the_expanded_batch():
    """Eager fails on the variable batch itself."""
    processors = {key: PositionWeightedModule(8) for key in KEYS}
    model = randomized(FeatureProcessedEmbeddingBagCollection(bags(weighted=True), processors))
    exported, batch = export(model, (jagged(5, variable=True),)), jagged(9, variable=True)
    flat, inverse = exported.flatten(batch), dict(zip(*batch.inverse_indices()))
    rows = [batch[key].to_dense()[bag] for key in KEYS for bag in inverse[key]]
    expanded = KeyedJaggedTensor(list(KEYS), torch.cat(rows), lengths=torch.tensor([len(row) for row in rows]))
    torch.testing.assert_close(exported.program.module()(*flat), model(expanded).values())


@pytest.mark.parametrize("variable", [False, True])
def test_sequences_with_their_ids(variable):
    assert_exports(sequences(need_indices=True), features(variable=variable))


def test_sequences_longer_than_the_example_had():
    def run(net, f):
        found = net.tables(f)
        scaled = JaggedTensor(found["c"].values() * 2, lengths=found["c"].lengths())
        return (
            found["a"].to_padded_dense(5, -1.0),
            found["b@first"].to_padded_dense(),
            scaled.to_padded_dense(),
            f["b"].to_padded_dense(2),
            JaggedTensor(f.values(), offsets=f.offsets()).to_padded_dense(),
        )

    assert_exports(Net(run, tables=sequences()), features())


def test_two_sequence_features_that_share_lengths():
    def arguments(samples, longest):
        one = jagged(samples, longest, keys=("a",))
        values = torch.cat([one.values(), one.values().flip(0), one.values()])
        return (KeyedJaggedTensor(list(KEYS), values, lengths=one.lengths().repeat(3)),)

    def run(net, f):
        a, c = net.tables(f)["a"], net.tables(f)["b@second"]
        joined = JaggedTensor(torch.cat([a.values(), c.values()], 1), lengths=a.lengths())
        return joined.to_padded_dense(4), a.values() + c.values(), a.to_padded_dense() * c.to_padded_dense()

    assert_exports(Net(run, tables=sequences()), arguments)


@pytest.mark.parametrize("options", [{"weighted": True}, {"variable": True}], ids=["weighted", "variable"])
def test_keyed_jagged_tensor_methods(options):
    def run(net, f):
        first, rest = f.split([1, 2])
        return (
            f["b"],
            f["b"].offsets(),
            f.to_dict(),
            f.permute([2, 0, 1]),
            f.permute([1, 1]),
            rest,
            KeyedJaggedTensor.concat([rest, first]),
            KeyedJaggedTensor.from_jt_dict({"z": f["c"]}).values(),
            f.values().split(f.length_per_key()),
            torch.zeros(f.stride()),
        )

    assert_exports(Net(run), features(**options))


def test_variable_batch_fields_survive():
    exported = assert_exports(Net(lambda net, f: KeyedJaggedTensor.concat([f])), features(variable=True))
    output = exported.program.module()(*exported.flatten(jagged(9, variable=True)))
    assert output.keys() == {"values", "lengths", "stride_per_key_per_rank", "inverse_indices"}


def test_regrouping():
    def run(net, f):
        parts = [net.first(f), net.second(f)]
        groups = [["c", "a"], ["b"]]
        return KeyedTensor.regroup(parts, groups), net.regroup(parts), permute_multi_embedding(parts, groups)

    regroup = KTRegroupAsDict([["b", "c"], ["a", "b"]], ["x", "y"])
    assert_exports(Net(run, first=bags("ab"), second=bags("c"), regroup=regroup), features())


def test_fbgemm_jagged_operators():
    def run(net, f):
        ops, offsets = torch.ops.fbgemm, f.offsets()
        dense = ops.jagged_2d_to_dense(f.weights().unsqueeze(1), offsets, 4)
        return (
            ops.asynchronous_exclusive_cumsum(f.lengths()),
            ops.offsets_range(offsets.long(), f.values().numel()),
            ops.jagged_1d_to_dense(f.values(), offsets, 3, -1),
            ops.dense_to_jagged(dense, [offsets])[0],
            ops.permute_2D_sparse_data(torch.tensor([2, 0]).int(), f.lengths().view(3, -1), f.values(), f.weights()),
        )

    assert_exports(Net(run), features(weighted=True))


def fbgemm_tables(dense=False, dims=(4, 8), **options):
    if dense:
        specs = [(ROWS, dim) for dim in dims]
        return DenseTableBatchedEmbeddingBagsCodegen(specs, [0, 0, 1], use_cpu=True, **options)
    specs = [(ROWS, dim, EmbeddingLocation.HOST, ComputeDevice.CPU) for dim in dims]
    tables = SplitTableBatchedEmbeddingBagsCodegen(specs, [0, 0, 1], **options)
    tables.init_embedding_weights_uniform(-1, 1)
    return tables


@pytest.mark.parametrize(
    ("options", "weighted"),
    [
        ({}, True),
        ({"pooling_mode": PoolingMode.MEAN}, False),
        ({"pooling_mode": PoolingMode.MEAN}, True),
        ({"pooling_mode": PoolingMode.NONE, "dims": (4, 4)}, False),
        ({"weights_precision": SparseType.FP16}, True),
        ({"dense": True}, False),
    ],
    ids=["weighted", "mean", "weighted mean", "unpooled", "half", "dense"],
)
def test_fbgemm_tables(options, weighted):
    def arguments(samples, longest):
        f = jagged(samples, longest, weighted=weighted)
        return f.values(), f.offsets().long(), f.weights_or_none()

    assert_exports(fbgemm_tables(**options), arguments)


def test_fbgemm_tables_from_an_example_of_one_sample():
    def arguments(samples, longest):
        dense, f = with_dense()(samples, longest)
        return dense, f.values(), f.offsets().long()

    model = Net(lambda net, x, *args: torch.cat([x, net.tables(*args)], 1), tables=fbgemm_tables())
    assert_exports(model, arguments, (1, 1))


def test_fbgemm_variable_batch_from_a_keyed_jagged_tensor():
    def run(net, f):
        counts = f.stride_per_key_per_rank()
        flat = net.tables(f.values(), f.offsets().long(), batch_size_per_feature_per_rank=counts)
        sizes = [row[0] * dim for row, dim in zip(counts, (4, 4, 8))]
        return flat, flat.split(sizes)[2].view(-1, 8)

    assert_exports(Net(run, tables=fbgemm_tables()), features(variable=True, inverse=False))


def test_fbgemm_variable_batch_over_two_ranks_as_an_argument():
    def arguments(samples, longest):
        f = jagged(samples + 1, longest, variable=True)
        counts = [[count // 2, count - count // 2] for count in f.stride_per_key()]
        return f.values(), f.offsets().long(), None, None, counts

    assert_exports(fbgemm_tables(), arguments)


@pytest.mark.parametrize("example", [(5, 3), (1, 0)])
def test_plain_torch_lookups(example):
    def arguments(samples, longest):
        f = jagged(samples, longest, keys=("a",))
        history = torch.arange(samples * (longest + 1)).view(samples, -1) % ROWS
        return f.values(), f.offsets().long(), history

    def run(net, ids, offsets, history):
        pooled = net.last(ids, offsets) + net.most(ids, offsets[:-1]) + net.most(history)
        return net.norm(pooled + net.rows(history).mean(1)).reshape(len(history), -1)

    parts = {
        "last": nn.EmbeddingBag(ROWS, 4, include_last_offset=True, padding_idx=3),
        "most": nn.EmbeddingBag(ROWS, 4, mode="max"),
        "rows": nn.Embedding(ROWS, 4, max_norm=1.0),
        "norm": nn.BatchNorm1d(4),
    }
    assert_exports(Net(run, **parts), arguments, example)


def test_attention_over_a_padded_history():
    def run(net, f):
        history = net.tables(f)["a"]
        mask = torch.arange(6) > history.lengths().unsqueeze(1)
        return net.encoder(history.to_padded_dense(6), src_key_padding_mask=mask)[:, 0]

    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    assert_exports(Net(run, tables=sequences(), encoder=encoder), features())


@pytest.mark.parametrize(
    "build",
    [
        lambda: DLRM_DCN(bags(), 6, [4], [4, 1], 2, 2),
        lambda: DLRM_Projection(bags(), 6, [4], [4, 1], [8], [8]),
        lambda: DLRM_Transformer(bags(), 6, [4], [4, 1], nhead=2, ntransformer_layers=1),
        lambda: SimpleDeepFMNN(6, bags(), 5, 3),
    ],
    ids=["dcn", "projection", "transformer", "deepfm"],
)
def test_torchrec_models(build):
    model, example = build(), with_dense()(5, 3)
    model(*example)  # some layers are lazy
    assert_export_round_trips(model, example)


@pytest.mark.parametrize("variable", [False, True])
def test_dlrm_on_a_batch_dataclass(variable):
    def arguments(samples, longest):
        return (Batch(*with_dense(variable=variable)(samples, longest), torch.arange(samples) % 2),)

    exported = assert_exports(DLRMTrain(DLRM(bags(), 6, [4], [4, 1])), arguments)
    assert exported.program.graph_signature.user_inputs[:2] == ("batch_dense_features", "batch_sparse_features_values")


@pytest.mark.parametrize("writes_ids", [False, True])
def test_the_ids_of_many_plain_tables_are_checked_at_once(writes_ids):
    def run(net, ids):
        ids = ids + 0
        rows = [table(ids[:, index]) for index, table in enumerate(net.tables)]
        if writes_ids:
            ids.zero_()
        return sum(rows)

    model = Net(run, tables=nn.ModuleList(nn.Embedding(5 + index, 2) for index in range(6)))
    program, ids = export(model, torch.zeros(3, 6, dtype=torch.int64)).program, torch.arange(4, 10).repeat(2, 1)
    assert len(program.graph.find_nodes(op="call_function", target=torch.ops.aten.any.default)) == (
        6 if writes_ids else 1
    )
    torch.testing.assert_close(program.module()(ids), model(ids))
    for column, change in ((0, 1), (5, 1), (2, -7)):
        with pytest.raises(RuntimeError, match="outside its table"):
            program.module()(ids + change * (torch.arange(6) == column))
