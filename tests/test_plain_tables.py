"""`nn.Embedding` and `nn.EmbeddingBag`."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from support import CLOSE, ROWS, Pair, graphs_compiled, jagged, loop_step
from torch import nn

import compilepath

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")


class EveryKind(nn.Module):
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


def inputs(seed, longest=4):
    features = jagged(seed, 4 + seed, keys=["a"], weighted=True, longest=longest)
    grid = torch.randint(0, 4, (4 + seed, 3), generator=torch.Generator().manual_seed(seed))
    return features.values(), features.offsets().long(), features.weights(), grid


@pytest.mark.parametrize(("route", "sparse"), [("step", True), ("wrapper", True), ("backend", False)])
def test_every_mode_and_option_is_updated_by_row(route, sparse, monkeypatch):
    monkeypatch.delattr(compilepath.optim.rows, "dense_gradients")
    pair = Pair(lambda: EveryKind(sparse), lambda model: torch.optim.Adagrad(model.parameters(), 0.1, eps=1e-3), route)
    pair.train([*map(inputs, range(4)), inputs(5, longest=0)])
    assert graphs_compiled() <= (3 if route == "backend" else 1)


class Words(nn.Module):
    def __init__(self, tied=False, **options):
        super().__init__()
        self.table, self.tied = nn.Embedding(ROWS, 4, **options), tied

    def forward(self, ids):
        rows = self.table(ids)
        return (rows @ self.table.weight.T if self.tied else rows).sin().mean()


def words(count=3):
    return [torch.randint(0, 9, (3 + seed,), generator=torch.Generator().manual_seed(seed)) for seed in range(count)]


def test_sparse_adam():
    Pair(lambda: Words(sparse=True, padding_idx=2), lambda model: torch.optim.SparseAdam(model.parameters())).train(
        words()
    )


@pytest.mark.parametrize("options", [{}, {"tied": True}, {"tied": True, "sparse": True}, {"max_norm": 0.5}], ids=str)
def test_what_needs_a_dense_gradient_gets_one(options):
    Pair(lambda: Words(**options), lambda model: torch.optim.AdamW(model.parameters(), eps=1e-3)).train(words())
    assert graphs_compiled() == 1


@pytest.mark.filterwarnings("ignore::compilepath.SlowPathWarning")
@pytest.mark.parametrize("route", ["step", "wrapper"])
def test_a_sparse_table_that_kernels_cannot_serve(route):
    Pair(lambda: Words(sparse=True).double(), route=route).train(words())


def test_a_bad_id_names_the_table():
    pair = Pair(Words).train(words(1))
    with pytest.raises(compilepath.InvalidBatchError, match=rf"id {ROWS}, but its table '.*table' has {ROWS} rows"):
        pair.step(torch.tensor([0, ROWS]))
    pair.train(words())


def test_copies_are_independent_and_tables_are_freed():
    pair = Pair(Words, route="wrapper").train(words(1))
    for twin in (copy.deepcopy(pair.model), pickle.loads(pickle.dumps(pair.model))):
        loop_step(compilepath.compile(twin), torch.optim.SGD(twin.parameters(), lr=1), words()[0])
        assert not torch.allclose(twin.table.weight, pair.model.table.weight, **CLOSE)
        pickle.dumps(twin)
    pair.check()
    table = weakref.ref(pair.model.table.weight)
    del pair
    torch.compiler.reset()
    gc.collect()
    assert table() is None
