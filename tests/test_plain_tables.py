"""`nn.Embedding` and `nn.EmbeddingBag`. test_support_table.py has more of their options."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from support import CLOSE, ROWS, Pair, graphs_compiled, loop_step
from supported import PLAIN_BAGS, EveryBag, Words, adagrad, words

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
