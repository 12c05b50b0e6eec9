"""`nn.Embedding` and `nn.EmbeddingBag`. test_support_table.py has more of their options."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from support import CLOSE, ROWS, Pair, graphs_compiled, loop_step
from supported import PLAIN_BAGS, EveryBag, Words, adagrad, words
from torch import nn

import compilepath

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")


@pytest.mark.parametrize("route", ["step", "wrapper"])
def test_every_mode_and_option_is_updated_by_row(route, monkeypatch, request):
    if route != "step":
        request.getfixturevalue("without_inductor")
    monkeypatch.delattr(compilepath.optim.rows, "dense_gradients")
    Pair(lambda: EveryBag(sparse=True), adagrad, route).train(PLAIN_BAGS)
    assert graphs_compiled() == 1


@pytest.mark.usefixtures("without_inductor")
def test_a_bad_id_names_the_table():
    pair = Pair(Words).train(words(1))
    with pytest.raises(compilepath.InvalidBatchError, match=rf"id {ROWS}, but its table '.*table' has {ROWS} rows"):
        pair.step(torch.tensor([0, ROWS]))
    pair.train(words())


@pytest.mark.usefixtures("without_inductor")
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


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_padding_is_skipped_whatever_its_row_holds(mode):
    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            self.bag, self.scale = nn.EmbeddingBag(5, 4, mode=mode, padding_idx=2), nn.Parameter(torch.ones(()))
            self.bag.weight.data[2] = torch.inf

        def forward(self, ids, offsets, weights):
            return self.bag(ids, offsets, weights * self.scale if mode == "sum" else None).sin().sum()

    Pair(Padded).train(
        [(torch.arange(n) % 5, torch.tensor([0, 2, 3, 3]).clamp(max=n), torch.rand(n)) for n in (9, 14, 3, 1, 0)]
    )


@pytest.mark.usefixtures("without_inductor")
def test_a_table_too_wide_for_a_kernels_stack_is_left_to_torch():
    class Prefixes(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids).square().mean()

    Pair(lambda: Prefixes(2, 2_500_000)).train([torch.tensor([0, 1, 1])])
