"""The C++ kernels round no worse than eager, spread NaN and infinity as it does, and refuse any bad integers."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import direct
import pytest
import torch
from support import bag_tables, jagged
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn import functional
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

from compilepath import InvalidBatchError
from compilepath.dense import launch as dense
from compilepath.dense import ops
from compilepath.embedding.ops.lookup import check_bags
from compilepath.optim.planner import Access, Method, Stage, UpdatePlan
from compilepath.optim.rows import RowUpdater

x86 = pytest.mark.skipif(not dense.is_served(), reason="these kernels are for x86")
NOT_FINITE = (torch.inf, -torch.inf, torch.nan)


def assert_as_accurate(ours, eager, exact):
    """Within three times eager's own error, or a few roundings where eager happens to have none."""
    for mine, its, truth in zip(ours, eager, exact, strict=True):
        error, allowed = ((each.double() - truth).norm() for each in (mine, its))
        assert error <= 3 * allowed.nan_to_num(torch.inf) + 4 * torch.finfo(mine.dtype).eps * truth.norm()


def layer_results(layers, x, weight, bias, grad, relu=False):
    leaves = [each.detach().requires_grad_() for each in (x, weight, bias)]
    if layers:
        out = ops.layers(leaves[0], leaves[1:2], leaves[2:], [int(relu)])
    else:
        out = functional.linear(*leaves).relu() if relu else functional.linear(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def stepped(x, weight, bias, grad, rate, relu=False):
    weight, bias = weight.clone(), bias.clone()
    outputs = ops.layer_outputs(x, [weight], [bias], [int(relu)])
    ops.train_layers(grad, x, outputs, [weight], [bias], [int(relu)], torch.tensor([1, 0, rate]), [0, 0], False, [])
    return [weight, bias]


@x86
@pytest.mark.parametrize("zeros", [False, True], ids=["dense", "half zeros"])
@pytest.mark.parametrize(
    ("samples", "inputs", "outputs"),
    [(0, 20, 8), (1, 20, 8), (257, 100, 17), (3000, 130, 40), (70_001, 100, 17), (1_000_000, 3, 1), (20, 8000, 100)],
)
def test_layers_are_as_accurate_as_eager(lanes, samples, inputs, outputs, zeros):
    x, grad = torch.rand(samples, inputs), torch.rand(samples, outputs) / max(samples, 1)
    weight, bias = torch.rand(outputs, inputs) + 0.5, torch.rand(outputs) + 0.5
    if zeros:
        x, grad = (each * (torch.rand_like(each) < 0.5) for each in (x, grad))
    given = (x, weight, bias, grad)
    exact, eager = layer_results(False, *(each.double() for each in given)), layer_results(False, *given)
    assert_as_accurate(layer_results(True, *given), eager, exact)
    # A step of some tens of roundings may land on the next float, but no further.
    for ours, before, its_grad in zip(stepped(*given, 1e-5), (weight, bias), eager[2:]):
        expected = before.add(its_grad, alpha=-1e-5)
        torch.testing.assert_close(ours, expected, rtol=0, atol=2**-23)
        assert (ours != expected).sum() <= 1 + expected.numel() // 100


@x86
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize(("samples", "inputs", "outputs"), [(1, 5, 2), (40, 130, 130), (300, 130, 20), (4100, 100, 16)])
def test_layers_spread_nan_and_infinity_as_eager(lanes, samples, inputs, outputs, relu):
    shapes = [(samples, inputs), (outputs, inputs), (outputs,), (samples, outputs)]
    for spoiled, value, place in itertools.product(range(4), NOT_FINITE, (0, -1)):
        given = [torch.randint(-2, 3, shape).float() * (torch.rand(shape) < 0.5) for shape in shapes]
        given[3][:, 1] = 0  # a unit that is off for the whole batch
        given[spoiled].view(-1)[place] = value
        expected = layer_results(False, *given, relu)
        expected += [given[1] - 0.5 * expected[2], given[2] - 0.5 * expected[3]]
        ours = layer_results(True, *given, relu) + stepped(*given, 0.5, relu)
        torch.testing.assert_close(ours, expected, equal_nan=True)


@x86
def test_an_infinite_rate_reaches_units_that_were_off():
    x, weight, bias, grad = torch.ones(20, 128), torch.ones(16, 128), torch.ones(16), torch.zeros(20, 16)
    assert all(each.isnan().all() for each in stepped(x, weight, bias, grad, torch.inf))


@x86
@pytest.mark.parametrize("pairs", [torch.triu_indices(7, 7, 1), torch.tensor([[0, 0, 2, 1], [1, 1, 2, 0]])])
def test_pairs_spread_nan_and_infinity_as_eager(pairs):
    for spoiled, value, place in itertools.product(range(2), NOT_FINITE, (0, -1)):
        x, grad = given = torch.randn(3, 7, 5), torch.randn(3, pairs.size(1))
        given[spoiled].view(-1)[place] = value
        outputs = ops.pair_products(x.requires_grad_(), *pairs), torch.bmm(x, x.mT)[:, pairs[0], pairs[1]]
        torch.testing.assert_close(*((out, torch.autograd.grad(out, x, grad)) for out in outputs), equal_nan=True)


@x86
@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 1, 4), (2, 3, 0), (1, 2, 1)])
def test_pairs_of_empty_and_single_sizes(shape):
    x, pairs = torch.randn(shape, requires_grad=True), torch.triu_indices(shape[1], shape[1], 1)
    outputs = ops.pair_products(x, *pairs), torch.bmm(x, x.mT)[:, pairs[0], pairs[1]]
    torch.testing.assert_close(*((out, torch.autograd.grad(out.sum(), x)) for out in outputs))


def one_table(keys="a", pooling=PoolingType.SUM, weighted=False):
    config = EmbeddingBagConfig(5, 8, "table", feature_names=list(keys), pooling=pooling)
    tables = EmbeddingBagCollection([config], is_weighted=weighted)
    nn.init.uniform_(next(tables.parameters()), 0.5, 1)
    return tables


def table_results(run, tables, features, grad):
    tables, features = copy.deepcopy((tables, features))
    leaves = [*tables.parameters(), *([features.weights().requires_grad_()] if tables.is_weighted() else [])]
    out = run(tables, features)
    return [out.detach(), *(each + 0 for each in torch.autograd.grad(out, leaves, grad.to(out.dtype)))]


def eager_pooled(tables, features):
    return tables(features).values()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("keys", "samples", "length"), [("a", 70_000, 1), ("a", 2, 100_000), ("abcdefghijklmnopqrst", 5000, 1)]
)
def test_hot_ids_and_long_bags_are_as_accurate_as_eager(keys, samples, length, dtype):
    tables, bags = one_table(keys, PoolingType.MEAN).to(dtype), len(keys) * samples
    features = KeyedJaggedTensor(list(keys), torch.randint(2, (bags * length,)), lengths=torch.full((bags,), length))
    grad = torch.full((samples, 8 * len(keys)), 0.1).to(dtype).float()  # equal terms all round the same way
    exact = table_results(eager_pooled, copy.deepcopy(tables).double(), features, grad)
    ours, eager = (table_results(run, tables, features, grad) for run in (direct.pooled, eager_pooled))
    assert_as_accurate([each.to(dtype) for each in ours], eager, exact)


@pytest.mark.parametrize("variable", [False, True], ids=["fixed", "variable"])
@pytest.mark.parametrize("weighted", [False, True], ids=["mean", "weighted"])
def test_tables_spread_nan_and_infinity_as_eager(weighted, variable):
    for seed, spoiled, value in itertools.product(range(4), range(2 + weighted), NOT_FINITE):
        tables = one_table("ab", PoolingType.SUM if weighted else PoolingType.MEAN, weighted)
        features = jagged(seed, keys="ab", variable=variable, weighted=weighted, longest=2, rows=5)
        grad, weights = torch.randn(6, 16), features.weights_or_none()
        if weighted:
            weights[::2] = 0
        (next(tables.parameters()).data, grad, weights)[spoiled][seed : seed + 1] = value
        sides = (table_results(run, tables, features, grad) for run in (direct.pooled, eager_pooled))
        torch.testing.assert_close(*sides, equal_nan=True)


def row_updater(tables, features, grad):
    """With what its methods take."""
    (table,) = tables.parameters()
    direct.pooled(tables, features).backward(grad)
    plan = UpdatePlan(Stage.OPTIMIZER, [torch.optim.Adagrad([table])], [Access(table)])
    updater = RowUpdater(plan.slots_for(Method.ROWS, in_backward=False))
    updater.prepare()
    return updater, (table.grad.contents.called, table.grad.contents.calls)


def test_the_squared_norm_of_many_rows_is_as_accurate_as_eager():
    count = 200_000
    tables = EmbeddingBagCollection([EmbeddingBagConfig(count, 8, "table", feature_names=["a"])])
    features = KeyedJaggedTensor(["a"], torch.arange(count), lengths=torch.ones(count, dtype=torch.int64))
    grad = torch.rand(count, 8)
    updater, calls = row_updater(tables, features, grad)
    assert_as_accurate([updater.squared_norm(*calls)], [grad.norm() ** 2], [grad.double().norm() ** 2])


def test_clipping_by_a_nan_norm_reaches_every_row_as_in_eager():
    tables, features = one_table(), KeyedJaggedTensor(["a"], torch.tensor([1]), lengths=torch.tensor([1]))
    updater, calls = row_updater(tables, features, torch.ones(1, 8))
    updater.update(*calls, scale=torch.tensor(torch.nan))
    assert updater.tables[0].isnan().all() and updater.slots[0].tensors[0].isnan().all()


TOP = 2**63 - 1


@pytest.mark.parametrize(
    ("position", "values", "dtype", "message"),
    [
        (0, [0, 1, -TOP - 1], torch.int64, "has id -9"),
        (0, [0, 1, TOP], torch.int64, "has id 9"),
        (0, [0, 1, 2**32], torch.int64, "has id 4"),
        (0, [0, 1, -(2**31)], torch.int32, "has id -2"),
        (0, [0, 1, 255], torch.uint8, "has id 255"),
        (0, [0, 1, -1], torch.int16, "has id -1"),
        (1, [TOP, TOP, 5], torch.int64, "lengths sum to"),
        (1, [2**31 - 1, 2**31 - 1, 5], torch.int32, "lengths sum to"),
        (1, [255, 2, 2], torch.uint8, "lengths sum to 259"),
        (1, [-TOP - 1, -TOP - 1, 3], torch.int64, "negative"),
        (3, [[TOP, TOP, 5]], torch.int64, "stride_per_key_per_rank sums to"),
        (3, [[-TOP - 1, -TOP - 1, 3]], torch.int64, "negative"),
        (4, [[0, 1, -TOP - 1]], torch.int64, "inverse_indices hold"),
        (4, [[0, 1, TOP]], torch.int64, "inverse_indices hold"),
    ],
)
def test_the_check_refuses_extreme_integers(position, values, dtype, message):
    ids, variable = torch.arange(3), {"stride_per_key_per_rank": [[1, 1, 1]]}
    features = KeyedJaggedTensor(["a"], ids, lengths=ids * 0 + 1, inverse_indices=(["a"], ids[None]), **variable)
    tables = one_table()
    arguments = list(direct.check_arguments(direct.lookup_of(tables), features))
    assert check_bags(*arguments)[2]
    arguments[2 + position] = torch.tensor(values, dtype=dtype)
    with pytest.raises(InvalidBatchError, match=message):
        check_bags(*arguments)


@x86
def test_python_threads_share_no_working_memory():
    def prepared(seed):
        torch.manual_seed(seed)
        tables, weights = bag_tables(), [torch.randn(130, 24) / 5, torch.randn(128, 130) / 10]
        _apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 0.1})
        direct.lookup_of(tables)
        return tables, weights, [jagged(seed + step, 100 + 90 * seed, variable=True) for step in range(8)]

    def train(tables, weights, batches):
        for features in batches:
            hidden = ops.layers(direct.pooled(tables, features), weights, [None, None], [1, 1])
            ops.pair_products(hidden.view(-1, 8, 16), *torch.triu_indices(8, 8, 1)).mean().backward()
        return tables.state_dict()

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(train, *zip(*map(prepared, range(3)))))
    torch.testing.assert_close(together, [train(*prepared(seed)) for seed in range(3)], rtol=0, atol=0)
