"""Bad batches are refused and train nothing; unusual ones give eager's result."""

import copy

import pytest
import torch
from support import KEYS, ROWS, Pair, Ranker, bag_tables, batch, batches, graphs_compiled, in_backward, training_state
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.optim import RowWiseAdagrad

from compilepath import InvalidBatchError

each_route = pytest.mark.parametrize("route", ["step", "wrapper", "backend"])


class Stateful(Ranker):
    """Its BatchNorm and dropout run before the lookup, and part of its loss never meets the tables."""

    def __init__(self):
        super().__init__(bag_tables(weighted=True))
        self.before = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.2))
        in_backward(self, RowWiseAdagrad, eps=1e-3)

    def forward(self, batch):
        aside = self.before(batch.dense).sub(1).pow(2).mean()
        loss, scores = super().forward(batch)
        return loss + aside, scores


def adam(model):
    return torch.optim.Adam([*model.head.parameters(), *model.before.parameters()], lr=0.01)


def rebuilt(features, **changes):
    fields = {
        "keys": features.keys(),
        "values": features.values(),
        "lengths": features.lengths(),
        "weights": features.weights_or_none(),
        "stride_per_key_per_rank": features.stride_per_key_per_rank() or None,
        "inverse_indices": features.inverse_indices_or_none(),
    }
    return KeyedJaggedTensor(**{**fields, **changes})


def with_last(tensor, value):
    tensor = tensor.clone()
    tensor.view(-1)[-1] = value
    return tensor


FAULTS = {
    f"'c' has id {ROWS}, .* {ROWS} rows": lambda f: {"values": with_last(f.values(), ROWS)},
    "'c' has id -1": lambda f: {"values": with_last(f.values(), -1)},
    "'c' has id -5": lambda f: {"values": with_last(f.values(), -5)},
    f"'c' has id {2**32}": lambda f: {"values": with_last(f.values(), 2**32)},
    "'c' has a negative entry in lengths": lambda f: {"lengths": with_last(f.lengths(), -2)},
    "lengths sum to .* 'c'": lambda f: {"lengths": with_last(f.lengths(), 99)},
    "lengths sum to .* left after": lambda f: {"lengths": torch.zeros_like(f.lengths())},
    "the weights have shape .*'a'": lambda f: {"weights": f.weights()[:-1]},
    "no weights .*'a'": lambda f: {"weights": None},
    "integers, not torch.float32 .*'a'": lambda f: {"values": f.values().float()},
    "'b' is missing from the keys of the batch": lambda f: {"keys": ["a", "x", "c"]},
    "'a' appears 2 times": lambda f: {"keys": ["a", "a", "c"]},
    "'c' has .* inverse_indices hold 77": lambda f: {"inverse_indices": (KEYS, with_last(f.inverse_indices()[1], 77))},
    "'c' has .* inverse_indices hold -1": lambda f: {"inverse_indices": (KEYS, with_last(f.inverse_indices()[1], -1))},
    "'c' is missing from the keys of inverse": lambda f: {"inverse_indices": (["a", "b"], f.inverse_indices()[1][:2])},
    "'b' has .* no inverse_indices": lambda f: {"inverse_indices": None},
    "stride_per_key_per_rank sums to": lambda f: {"stride_per_key_per_rank": [[1], [1], [1]]},
    "'a' has a negative stride": lambda f: {
        "stride_per_key_per_rank": [[n + 1, -1] for (n,) in f.stride_per_key_per_rank()]
    },
}


@each_route
def test_a_bad_batch_is_refused_and_changes_nothing(route):
    pair = Pair(Stateful, adam, route, **({"fullgraph": True} if route == "backend" else {}))
    good = batch(7, 9, variable=True, weighted=True)
    for round_ in range(2):  # first before any good batch, so while tracing and with no optimizer state yet
        before = copy.deepcopy(training_state(pair.model, pair.optimizer))
        for message, changes in FAULTS.items():
            bad = good._replace(features=rebuilt(good.features, **changes(good.features)))
            ids, random_state = bad.features.values().clone(), torch.get_rng_state()
            with pytest.raises(InvalidBatchError, match=message):
                pair.step(bad)
            torch.testing.assert_close(training_state(pair.model, pair.optimizer), before, rtol=0, atol=0)
            assert torch.equal(bad.features.values(), ids)
            assert route != "step" or torch.equal(torch.get_rng_state(), random_state)
        pair.train(batches(2, 2 * round_, variable=True, weighted=True))
    assert graphs_compiled() <= (3 if route == "backend" else 1)


def spread_out(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


@each_route
def test_other_spellings_of_a_batch_give_the_same_result(route):
    pair = Pair(lambda: in_backward(Ranker()), route=route)
    pair.train(batches(2))
    graphs = graphs_compiled()
    pair.train(batches(2, keys=["c", "a", "b"]) + batches(1, keys=["b", "extra", "c", "a"]))
    assert route == "backend" or graphs_compiled() == graphs

    clean = batch(5)
    f = clean.features
    unusual = rebuilt(f, values=spread_out(f.values().int()), lengths=None, offsets=spread_out(f.offsets().long()))
    expected = pair.reference(clean)[0]
    torch.testing.assert_close(pair.step(clean._replace(features=unusual))[0], expected)


@each_route
@pytest.mark.parametrize("variable", [False, True], ids=["fixed", "variable"])
def test_one_compilation_serves_every_size(route, variable):
    pair = Pair(lambda: in_backward(Ranker()), route=route)
    shapes = [(3, 0), (3, 2), (2, 4), (64, 1), (9, 0), (5000, 2), (2, 1), (17, 40)]
    pair.train([batch(seed, size, longest=longest, variable=variable) for seed, (size, longest) in enumerate(shapes)])
    assert graphs_compiled() <= (2 if route == "backend" else 1)
    pair.train([batch(seed, 1, longest=seed, variable=variable) for seed in range(3)] + batches(1, variable=variable))
    assert graphs_compiled() <= (3 if route == "backend" else 2)


def test_a_first_batch_of_one_sample_and_a_variable_batch_after_fixed_ones():
    pair = Pair().train([batch(0, 1), *batches(3)])
    assert graphs_compiled() <= 2
    pair.train(batches(2, variable=True) + batches(1))


class Shared(Ranker):
    """A feature read by two tables, a table read by two features, two calls, and a table in two modules."""

    def __init__(self):
        super().__init__(bag_tables((8, 4), keys=[("a", "b"), ("b",)]))
        self.other = bag_tables((8,), keys=[("c",)])
        self.other.embedding_bags["table0"].weight = self.tables.embedding_bags["table0"].weight
        in_backward(self, torch.optim.Adagrad, eps=1e-3)

    def pooled(self, features):
        twice = self.tables(features).values() + self.tables(features).values()
        return twice * (1 + self.other(features).values().sum(1, keepdim=True))


@pytest.mark.parametrize("route", ["step", "wrapper"])
def test_every_use_of_a_table_joins_one_update(route):
    Pair(Shared, route=route).train(batches())


class Hashing(Ranker):
    def pooled(self, features):
        hashed = KeyedJaggedTensor(features.keys(), features.values() % ROWS, lengths=features.lengths())
        return self.tables(hashed).values()


def test_a_batch_built_inside_the_model():
    Pair(Hashing).train(batches(rows=1000))
    assert graphs_compiled() == 1


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = bag_tables((8,), keys=[("a",)]), bag_tables((8,), keys=[("b",)])

    def forward(self, features):
        return (self.users(features).values() @ self.items(features).values().T - 1).pow(2).mean()


def test_keys_of_different_sizes_need_no_inverse_indices_in_different_modules():
    features = [batch(seed, 30, variable=True).features for seed in (0, 3, 5, 6)]
    Pair(TwoTowers).train([rebuilt(each, inverse_indices=None) for each in features])
    assert graphs_compiled() == 1
