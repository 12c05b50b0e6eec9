"""Every kernel variant against eager, over seeded random tables and batch shapes."""

import random

import direct
import pytest
import torch
from support import CLOSE, KEYS, ROWS, bag_tables, jagged, training_state
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.optim import RowWiseAdagrad

OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {}),
    "adagrad": (torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.1}),
    "rowwise": (RowWiseAdagrad, {"eps": 1e-3, "initial_accumulator_value": 0.1}),
    "sparse_adam": (torch.optim.SparseAdam, {"eps": 1e-2}),
}
TOLERANCES = {
    torch.float32: CLOSE,
    torch.float16: {"rtol": 5e-3, "atol": 5e-3},
    torch.bfloat16: {"rtol": 4e-2, "atol": 4e-2},
}


@pytest.fixture(params=["cpp"])
def kernels(request):
    return request.param


def random_tables(seed, weighted, dtype, optimizer):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    widths = choose.choice([(1, 8), (3, 16), (13, 13), (4, 36), (64, 64), (130, 2)])
    configs = [
        EmbeddingBagConfig(
            ROWS,
            choose.choice(widths),
            f"table{index}",
            feature_names=choose.sample(KEYS, choose.randint(1, 2)),
            pooling=PoolingType.SUM if weighted else choose.choice([PoolingType.SUM, PoolingType.MEAN]),
        )
        for index in range(3)
    ]
    tables = EmbeddingBagCollection(configs, is_weighted=weighted).to(dtype)
    kind, options = OPTIMIZERS[optimizer]
    _apply_optimizer_in_backward(kind, tables.parameters(), {"lr": 0.05, "maximize": seed % 3 == 0, **options})
    return tables


def widened(state):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.float, state)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("variable", [False, True], ids=["fixed", "variable"])
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_variant_trains_like_eager(kernels, dtype, weighted, variable, optimizer):
    seed = random.Random(f"{dtype}{weighted}{variable}{optimizer}").randrange(10_000)
    choose, close = random.Random(seed), TOLERANCES[dtype]
    ours = random_tables(seed, weighted, dtype, optimizer)
    # The twin is float32: eager's own half-precision sums round after every id.
    eager = random_tables(seed, weighted, torch.float32, optimizer)
    eager.load_state_dict(ours.state_dict())
    for bag in eager.embedding_bags.values():
        bag.sparse = optimizer == "sparse_adam"
    id_type = choose.choice([torch.int32, torch.int64])
    for step, longest in enumerate([3, 0, 9, 1]):
        shape = {"samples": choose.choice([1, 2, 7, 19]), "keys": choose.sample([*KEYS, "extra"], 4)}
        sides = []
        for run in (lambda f: direct.pooled(ours, f, kernels), lambda f: eager(f).values()):
            features = jagged(
                seed + step, variable=variable, weighted=weighted, longest=longest, id_type=id_type, **shape
            )
            weights = features.weights().requires_grad_() if weighted else None
            out = run(features)
            out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(step)) / 4)
            sides.append((out, weights if weights is None else weights.grad))
        torch.testing.assert_close(*sides, **close)
    torch.testing.assert_close(widened(training_state(ours, [])), training_state(eager, []), **close)


@pytest.mark.parametrize("widths", [(16,), (16, 16, 16)], ids=["one table", "three tables"])
def test_result_does_not_depend_on_the_thread_count(widths):
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            tables = bag_tables(widths)
            _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.1})
            for seed in range(2):
                direct.pooled(tables, jagged(seed, 700, variable=True, longest=150)).sin().sum().backward()
            results.append(training_state(tables, []))
    finally:
        torch.set_num_threads(before)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


def test_large_batch_with_hot_ids_matches_eager(kernels):
    sides = []
    for run in (lambda t, f: direct.pooled(t, f, kernels), lambda t, f: t(f).values()):
        torch.manual_seed(0)
        tables = EmbeddingBagCollection([EmbeddingBagConfig(5000, 16, "table", feature_names=["a", "b"])])
        _apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 0.01})
        features = jagged(0, 60, longest=20, rows=5000)
        features.values()[::2] = 4999
        run(tables, features).sin().sum().backward()
        sides.append(tables.state_dict())
    torch.testing.assert_close(*sides, **CLOSE)


@pytest.mark.parametrize("id_type", [torch.int32, torch.int64], ids=str)
def test_table_above_two_to_the_31_elements(kernels, id_type):
    rows = 2**31 // 64 + 1000
    tables = EmbeddingBagCollection([EmbeddingBagConfig(rows, 64, "big", feature_names=["a"])], device="meta")
    # Untouched pages are never backed by memory.
    weight = tables.embedding_bags["big"].weight = torch.nn.Parameter(torch.empty(rows, 64, dtype=torch.float16))
    ids = torch.tensor([rows - 1, 999, rows - 1], dtype=id_type)
    weight.data[rows - 1], weight.data[999] = 1, 2
    _apply_optimizer_in_backward(torch.optim.SGD, [weight], {"lr": 0.25})
    out = direct.pooled(tables, KeyedJaggedTensor(["a"], ids, lengths=torch.tensor([2, 1])), kernels)
    assert out.tolist() == [[3] * 64, [1] * 64]
    out.sum().backward()
    assert weight[rows - 1].tolist() == [0.5] * 64 and weight[999].tolist() == [1.75] * 64
