"""Quantised collections and FBGEMM's inference module give their own results, compiled and exported."""

import copy
import warnings

import pytest
import torch
from export_models import ROWS, Net, assert_exports, jagged
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from quantised_models import flat_batch, float_bags, float_sequences, int_n_bit, quantised
from support import Pair, Ranker, batch, graphs_compiled
from torchrec import KeyedJaggedTensor
from torchrec.inference.modules import quantize_embeddings
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import compilepath
from compilepath.errors import ExportError
from compilepath.export.outputs import plain_output

SIZES = ((5, 3), (9, 2), (37, 7))
INT8, INT4, INT2, FP16, FP32 = (SparseType[name] for name in ("INT8", "INT4", "INT2", "FP16", "FP32"))


def keyed(**kind):
    return lambda samples, longest: (jagged(samples, longest, **kind),)


def flat(**kind):
    return lambda samples, longest: flat_batch(samples, longest, **kind)


def position_weighted():
    positions = PositionWeightedModuleCollection(dict.fromkeys("abc", 8))
    for weight in positions.parameters():
        weight.data.uniform_()
    processed = FeatureProcessedEmbeddingBagCollection(float_bags(weighted=True).tables, positions)
    inner = Net(lambda net, features: net.tables(features), tables=processed)
    return quantised(Net(lambda net, features: net.inner(features), inner=inner))


CASES = {
    "bags": (lambda: quantised(float_bags()), keyed(keys="cdba")),
    "unregistered": (lambda: quantize_embeddings(float_bags(), torch.quint4x2, inplace=True), keyed()),
    "weighted": (lambda: quantised(float_bags(True), output_dtype=torch.float16), keyed(weighted=True)),
    "positions": (position_weighted, keyed()),
    "sequences": (lambda: quantised(float_sequences()), keyed()),
    "sum": (lambda: int_n_bit(row_alignment=16), flat()),
    "mean": (
        lambda: int_n_bit((FP16, INT2), (4, 16), pooling_mode=PoolingMode.MEAN, output_dtype=FP32),
        flat(weighted=True),
    ),
    "unpooled": (lambda: int_n_bit((INT4, FP32), (8, 8), pooling_mode=PoolingMode.NONE, output_dtype=FP32), flat()),
}


@torch.no_grad()
def assert_compiles(compiled, reference, arguments):
    before = graphs_compiled()
    with warnings.catch_warnings():
        warnings.simplefilter("error", compilepath.SlowPathWarning)
        for size in SIZES:
            expected = plain_output(reference(*arguments(*size)))
            torch.testing.assert_close(plain_output(compiled(*arguments(*size))), expected)
    assert graphs_compiled() - before == 1


@pytest.mark.parametrize("case", CASES)
def test_compiles_as_one_graph(without_inductor, case):
    build, arguments = CASES[case]
    model = build()
    assert_compiles(compilepath.compile(Net(lambda net, *args: net.inner(*args), inner=model)), model, arguments)


@pytest.mark.parametrize("case", CASES)
def test_exports(case):
    build, arguments = CASES[case]
    exported = assert_exports(build(), arguments)
    assert sum(each.nbytes for each in exported.program.state_dict.values()) == sum(t["bytes"] for t in exported.tables)


def test_the_backend_serves_quantised_bags():
    model = quantised(float_bags())
    assert_compiles(torch.compile(model, backend="compilepath", fullgraph=True), model, keyed())


def expanded(features):
    keys, inverse = features.inverse_indices()
    per_key = features.to_dict()
    bags = [
        (values[bag], weights[bag])
        for key in per_key
        for values, weights in [(per_key[key].to_dense(), per_key[key].to_dense_weights())]
        for bag in inverse[keys.index(key)]
    ]
    values, weights = map(torch.cat, zip(*bags))
    return KeyedJaggedTensor(features.keys(), values, weights, torch.tensor([len(ids) for ids, _ in bags]))


@pytest.mark.parametrize("weighted", [False, True])
def test_a_variable_batch_gives_the_result_of_the_expanded_one(without_inductor, weighted):
    model, arguments = quantised(float_bags(weighted)), keyed(variable=True, weighted=True)
    assert_compiles(compilepath.compile(model), lambda features: model(expanded(features)), arguments)
    exported, (features,) = compilepath.export(model, arguments(5, 3)), arguments(11, 4)
    torch.testing.assert_close(
        exported.program.module()(*exported.flatten(features)), model(expanded(features)).values()
    )


def test_the_layers_above_frozen_quantised_tables_train(without_inductor):
    pair = Pair(lambda: quantize_embeddings(Ranker(), torch.qint8, inplace=True).train())
    pair.train(map(batch, range(3)))
    assert "frozen" in str(compilepath.explain(pair.models[0], batch(0)))


@torch.no_grad()
def test_new_weights_are_served(without_inductor):
    model, other = (quantised(float_bags()) for _ in range(2))
    compiled = compilepath.compile(model)
    compiled(jagged(5))
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(compiled(jagged(5)).values(), other(jagged(5)).values())
    tables, other = int_n_bit(), int_n_bit()
    compiled = compilepath.compile(tables)
    compiled(*flat_batch(5, 3))
    tables.weights_host = other.weights_host.clone()
    torch.testing.assert_close(compiled(*flat_batch(5, 3)), other(*flat_batch(5, 3)))


@torch.no_grad()
def test_an_id_outside_its_table(without_inductor):
    tables, (ids, offsets), features = int_n_bit(), flat_batch(5, 3), jagged(5)
    ids[0] = features.values()[0] = ROWS
    torch.testing.assert_close(compilepath.compile(tables)(ids, offsets), tables(ids.clone(), offsets))
    with pytest.raises(compilepath.InvalidBatchError, match=f"{ROWS}"):
        compilepath.compile(quantised(float_bags()))(features)


@torch.no_grad()
def test_pruned_tables_run_their_own_forward_and_are_not_exported(without_inductor):
    tables = int_n_bit(index_remapping=[torch.randperm(ROWS).int() for _ in range(2)] + [torch.arange(ROWS).int()])
    ids, offsets = flat_batch(5, 3)
    arguments = (ids.abs(), offsets)
    with pytest.warns(compilepath.SlowPathWarning, match="pruned"):
        torch.testing.assert_close(compilepath.compile(tables)(*copy.deepcopy(arguments)), tables(*arguments))
    with pytest.raises(ExportError, match="pruned"):
        compilepath.export(tables, arguments)
