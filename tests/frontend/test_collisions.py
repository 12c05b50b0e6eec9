"""Managed collision, unsharded."""

import copy
import functools

import pytest
import torch
from support import CLOSE, KEYS, Pair, batch, graphs_compiled, in_backward, loop_step, slow_warnings
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)

import compilepath
from compilepath.embedding.id_map import IdMap

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")
interpreted = pytest.mark.usefixtures("without_inductor")
POLICIES = [mc_modules.LFU_EvictionPolicy, mc_modules.LRU_EvictionPolicy, mc_modules.DistanceLFU_EvictionPolicy]
TABLES = {"shared": ["c", "a"], "single": ["b"]}


class Hashed(nn.Module):
    def __init__(self, policy=POLICIES[2], pooled=True, weighted=False, returns=False, **options):
        super().__init__()
        kind = EmbeddingBagConfig if pooled else EmbeddingConfig
        configs = [kind(12, 4, name, feature_names=keys) for name, keys in TABLES.items()]
        modules = {
            name: mc_modules.MCHManagedCollisionModule(12, torch.device("cpu"), policy(), interval, **options)
            for interval, name in enumerate(TABLES, 2)
        }
        managed = ManagedCollisionEmbeddingBagCollection if pooled else ManagedCollisionEmbeddingCollection
        tables = EmbeddingBagCollection(configs, weighted) if pooled else EmbeddingCollection(configs)
        self.tables = managed(tables, mc_modules.ManagedCollisionCollection(modules, configs), returns)
        self.pooled, self.head, self.classes = pooled, nn.Linear(15, 1), nn.Embedding(9, 1)

    def forward(self, batch):
        rows, remapped = self.tables(batch.features)
        parts = [rows[key] if self.pooled else rows[key].to_padded_dense(3).sum(1) for key in KEYS]
        scores = self.head(torch.cat([batch.dense, *parts], 1)) + self.classes(batch.labels.abs().long())
        extra = () if remapped is None else (remapped.values(), remapped.lengths())
        return (scores[:, 0] - batch.labels).pow(2).mean(), scores, *extra


def raw(seed, samples=None, **options):
    """Ids of either sign, far beyond any table."""
    each = batch(seed, samples, **options)
    each.features.values().sub_(7).mul_(10**13)
    return each


def stream(count, first=0, **options):
    return [functools.partial(raw, seed, **options) for seed in range(first, first + count)]


def hidden_state(model):
    """What the next evictions depend on, besides the state dict."""
    state = []
    for module in model.tables._managed_collision_collection._managed_collision_modules.values():
        filled = module._current_history_buffer_offset
        history = [getattr(module, "_history_accumulator", torch.zeros(0)), *module._history_metadata.values()]
        counters = [module._current_iter, module._last_eviction_iter, module._input_history_buffer_size]
        state.append([*counters, module._evicted, [each[:filled] for each in history]])
    return copy.deepcopy([model.state_dict(), state])


def assert_same(pair):
    torch.testing.assert_close(hidden_state(pair.model), hidden_state(pair.reference), **CLOSE)


def test_evictions_and_modes_share_one_graph():
    pair = Pair(lambda: in_backward(Hashed(returns=True)), lambda model: torch.optim.SGD(model.head.parameters(), 0.1))
    pair.train(stream(7))
    for training in (False, True):
        for model in pair.models:
            model.tables.train(training)
        pair.train(stream(3, 7))
    assert_same(pair)
    assert graphs_compiled() == 1


@interpreted
@pytest.mark.parametrize(
    ("route", "model", "batches"),
    [
        ("step", {"policy": POLICIES[0], "pooled": False}, {}),
        ("step", {"policy": POLICIES[1], "weighted": True}, {"weighted": True, "keys": list("xbca")}),
        ("step", {"input_hash_func": torch.remainder, "input_hash_size": 23}, {"variable": True, "keys": list("cab")}),
        ("pipeline", {"policy": lambda: POLICIES[0](mc_modules.average_threshold_filter)}, {}),
        ("wrapper", {"returns": True, "pooled": False}, {"keys": list("axbc")}),
    ],
)
def test_every_policy_collection_and_route(route, model, batches):
    assert_same(Pair(lambda: Hashed(**model), route=route).train(stream(7, **batches)))
    assert graphs_compiled() == (2 if route == "pipeline" else 1)


@interpreted
def test_a_collection_that_is_called_twice_counts_both_batches_in_order():
    class Twice(Hashed):
        def forward(self, first, second):
            self.tables(first.features)  # whose result nothing reads
            return super().forward(second)

    assert_same(Pair(Twice).train([lambda seed=seed: (raw(seed), raw(seed + 20)) for seed in range(4)]))


@interpreted
@pytest.mark.parametrize("route", ["step", "pipeline", "wrapper"])
def test_a_bad_batch_changes_nothing(route):
    faults = {
        "the lengths sum to": lambda each: each.features.lengths().add_(1),
        "99": lambda each: each.labels.fill_(99),  # found after the modules have counted, or evicted
    }
    pair = Pair(Hashed, route=route)
    for seed in range(7):
        for message, spoil in faults.items():
            spoil(bad := raw(30 + seed))
            with pytest.raises(compilepath.InvalidBatchError, match=message):
                pair.step(bad)
        assert_same(pair)
        pair.train(stream(1, seed))


@interpreted
@pytest.mark.parametrize(
    ("options", "message"),
    [({"keys": list("ab")}, "feature 'c' is missing"), ({"id_type": torch.float32}, "ids must be integers")],
)
def test_a_bad_batch_is_named(options, message):
    with pytest.raises(compilepath.InvalidBatchError, match=message):
        Pair(Hashed).step(raw(0, **options))


@interpreted
def test_checkpoints_move_both_ways():
    pair = Pair(Hashed).train(stream(6))
    for seed in range(10, 16):
        pair.step(raw(seed))
        loop_step(pair.reference, pair.reference_optimizer, raw(seed + 10))
    ours, stocks = (copy.deepcopy(model.state_dict()) for model in pair.models)
    for state in (ours, stocks):
        for model in pair.models:
            model.load_state_dict(state)
        assert_same(pair.train(stream(6, 30)))
    assert graphs_compiled() == 1


@interpreted
def test_another_collision_module_leaves_the_graph_and_says_why():
    def build():
        model = Hashed()
        modules = model.tables._managed_collision_collection._managed_collision_modules
        modules["single"].register_forward_hook(lambda *_: None)
        return model

    pair = Pair(build, route="wrapper")
    assert any("table 'single' has a module hook" in each for each in slow_warnings(lambda: pair.train(stream(4))))
    assert_same(pair)


@interpreted
def test_explain_finds_one_graph_and_leaves_the_mapping_alone():
    model = Hashed()
    before = hidden_state(model)
    report = compilepath.explain(model, [raw(seed) for seed in range(4)], torch.optim.SGD(model.parameters(), 0.1))
    assert len(report.graphs) == 1 and not report.fallbacks
    torch.testing.assert_close(hidden_state(model), before)


@pytest.mark.parametrize("pooled", [True, False])
def test_an_export_has_the_mapping_of_its_day(pooled):
    model = Hashed(pooled=pooled)
    for seed in range(6):
        model(raw(seed))
    exported, frozen = compilepath.export(model, (raw(0),)), copy.deepcopy(model).eval()
    for seed in range(6, 12):
        model(raw(seed))
        each = raw(seed, seed - 5)
        torch.testing.assert_close(exported.program.module()(*exported.flatten(each)), frozen(each), **CLOSE)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 64, 1000])
def test_the_kernel_finds_what_torchrec_finds(size):
    last = torch.iinfo(torch.int64).max
    known = torch.cat([torch.randperm(2 * size)[: size // 2].sort().values - 3, torch.full((size - size // 2,), last)])
    rows, ids = torch.randperm(size), torch.cat([torch.arange(-5, 2 * size + 5), torch.tensor([last, -last - 1])])
    features = {"": mc_modules.JaggedTensor(ids, lengths=torch.tensor([len(ids)]))}
    expected = mc_modules._mch_remap(features, known, rows, -1)[""].values()
    assert torch.equal(IdMap(known, rows, -1).rows_of(ids), expected)
