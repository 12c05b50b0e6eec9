"""Optimizers inside the whole-step graph."""

import copy
import warnings

import pytest
import torch
import torchrec
from support import Pair, Ranker, bag_tables, batch, batches, graphs_compiled, in_backward, loop_step, training_state
from torch import nn, optim
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad

import compilepath
from compilepath.errors import OptimizerStateError

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")

GROUPS = {
    optim.SGD: [
        {},
        {"weight_decay": 0.1, "maximize": True},
        {"momentum": 0.9, "dampening": 0.3},
        {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
    ],
    optim.Adam: [{"fused": True}, {"weight_decay": 0.1, "maximize": True}, {"amsgrad": True, "betas": (0.5, 0.6)}],
    optim.AdamW: [{}, {"weight_decay": 0.5, "amsgrad": True}, {"weight_decay": 0, "eps": 0.1}],
    optim.Adagrad: [{}, {"weight_decay": 0.1, "lr_decay": 0.2, "maximize": True}],
    optim.RMSprop: [{}, {"momentum": 0.5, "weight_decay": 0.1}, {"centered": True, "momentum": 0.5, "maximize": True}],
    RowWiseAdagrad: [{}, {"weight_decay": 0.1, "lr_decay": 0.2}],
}


class Layers(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3, bias=False) for _ in range(count))
        self.unused = nn.Parameter(torch.ones(2, 2))

    def forward(self, batch):
        return sum((layer(batch.dense) - 1).pow(2).mean() for layer in self.layers)


@pytest.mark.parametrize("kind", GROUPS, ids=lambda kind: kind.__name__)
def test_every_dense_option_under_a_schedule(kind):
    def optimize(model):
        groups = [{"params": [layer.weight], **options} for layer, options in zip(model.layers, GROUPS[kind])]
        return kind([*groups, {"params": [model.unused], "weight_decay": 0.1}], lr=0.02)

    pair = Pair(lambda: Layers(len(GROUPS[kind])), optimize)
    schedules = [optim.lr_scheduler.ExponentialLR(optimizer, 0.7) for optimizer in pair.optimizers]
    for seed in range(5):
        pair.train(batches(1, seed))
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # "lr_scheduler.step() before optimizer.step()"
            for schedule in schedules:
                schedule.step()
    assert graphs_compiled() == 1


def sparse_twin(pair):
    for bag in pair.reference.tables.embedding_bags.values():
        bag.sparse = True


@pytest.mark.parametrize("route", ["step", "wrapper"])
@pytest.mark.parametrize("attached", [False, True], ids=["ordinary", "in-backward"])
@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad, RowWiseAdagrad, optim.SparseAdam], ids=lambda k: k.__name__)
def test_tables_are_updated_by_row(kind, attached, route, monkeypatch):
    def optimize(model):
        head = optim.SGD(model.head.parameters(), lr=0.1)
        return [head] if attached else [head, kind(model.tables.parameters(), lr=0.1)]

    def build():
        model = Ranker(bag_tables(weighted=True))
        return in_backward(model, kind) if attached else model

    monkeypatch.delattr(compilepath.optim.rows, "dense_gradients")
    pair = Pair(build, optimize, route)
    if kind is optim.SparseAdam:
        sparse_twin(pair)
    for seed in range(4):
        pair.train(batches(1, seed, variable=True, weighted=True))
        for model, optimizers in zip(pair.models, pair.optimizers):
            table = next(model.tables.parameters())
            (table._in_backward_optimizers[0] if attached else optimizers[1]).param_groups[0]["lr"] *= 0.5
    assert graphs_compiled() == 1


@pytest.mark.parametrize("route", ["step", "wrapper"])
def test_tables_that_no_sweep_serves_get_dense_gradients_and_say_so(route, caplog):
    Pair(optimize=lambda model: RowWiseAdagrad([*model.tables.parameters()], weight_decay=0.1), route=route).train(
        batches()
    )
    assert caplog.text.count("dense") == 1


class Regularised(Ranker):
    def forward(self, batch):
        loss, scores = super().forward(batch)
        first, second, _ = self.tables.parameters()
        return loss + first.pow(2).sum() * 0.1, scores + second.detach()[:3].sum()


@pytest.mark.parametrize("route", ["step", "wrapper"])
def test_a_table_that_the_loss_also_reads(route):
    Pair(lambda: in_backward(Regularised(), optim.Adagrad, eps=1e-3), route=route).train(batches())


def test_keyed_and_combined_optimizers():
    def optimize(model):
        tables = KeyedOptimizerWrapper(dict(model.tables.named_parameters()), lambda ps: RowWiseAdagrad(ps, lr=0.1))
        head = KeyedOptimizerWrapper(dict(model.head.named_parameters()), lambda ps: optim.Adam(ps, lr=0.01))
        return CombinedOptimizer([("tables", tables), ("head", head)])

    Pair(optimize=optimize).train(batches())


def test_dense_parameters_with_in_backward_optimizers():
    def build():
        model = Ranker()
        _apply_optimizer_in_backward(optim.Adagrad, model.parameters(), {"lr": 0.1})
        return model

    Pair(build, lambda model: []).train(batches())


def test_a_placeholder_optimizer_trains_like_the_real_one():
    pair = Pair(optimize=lambda model: optim.SGD(model.head.parameters(), lr=0.1))
    in_backward(pair.model, torchrec.optim.Adagrad)
    in_backward(pair.reference, optim.Adagrad, eps=1e-8)
    pair.train(batches())


def test_a_tensor_learning_rate_changed_in_place():
    pair = Pair(optimize=lambda model: optim.SGD(model.parameters(), lr=torch.tensor(0.1)))
    for seed in range(3):
        pair.train(batches(1, seed))
        for optimizer in pair.optimizers:
            optimizer.param_groups[0]["lr"].mul_(0.5)


def test_changes_between_steps_are_followed():
    def optimize(model):
        return [optim.Adagrad(model.tables.parameters(), lr=0.1), optim.SGD([model.head.weight], lr=0.1)]

    def freeze(model, optimizers):
        next(model.tables.parameters()).requires_grad_(False)

    def move(model, optimizers):
        for parameter in model.parameters():
            parameter.data = parameter.data * 0.5

    def replace(model, optimizers):
        bag = model.tables.embedding_bags["table1"]
        bag.weight = nn.Parameter(torch.ones(50, 8))
        optimizers[0].add_param_group({"params": [bag.weight]})
        if torch.__version__ < "2.12":  # whose Adagrad makes no state for a later group
            optimizers[0].state.update(optim.Adagrad([bag.weight]).state)

    def adopt(model, optimizers):
        optimizers[1].add_param_group({"params": [model.head.bias], "momentum": 0.9})

    def decay(model, optimizers):
        optimizers[0].param_groups[0]["weight_decay"] = 0.1

    pair = Pair(optimize=optimize).train(batches(2))
    torch.testing.assert_close(pair.model.head.bias.grad, pair.reference.head.bias.grad)  # it is in no optimizer
    for change in (freeze, move, replace, adopt, decay):
        for side in zip(pair.models, pair.optimizers):
            change(*side)
        pair.train(batches(2))


def test_checkpoints_move_between_eager_and_compiled():
    pair = Pair(
        optimize=lambda m: [RowWiseAdagrad(m.tables.parameters(), lr=0.1), optim.Adam(m.head.parameters(), lr=0.01)]
    )
    pair.train(batches(2))
    for seed in range(3):
        loop_step(pair.reference, pair.reference_optimizer, batch(seed))
    for source, target in ((1, 0), (0, 1)):
        pair.models[target].load_state_dict(copy.deepcopy(pair.models[source].state_dict()))
        for giver, taker in zip(pair.optimizers[source], pair.optimizers[target]):
            taker.load_state_dict(copy.deepcopy(giver.state_dict()))
        pair.train(batches(2, 5))
        pair.step(batch(9))
    assert graphs_compiled() == 1


def test_state_that_no_longer_fits_its_table_is_an_error():
    model = in_backward(Ranker(), optim.Adagrad)
    step = compilepath.compile_step(model, None)
    step(batch(0))
    before = copy.deepcopy(training_state(model, [])[0])
    table = next(model.tables.parameters())
    state = table._in_backward_optimizers[0].state[table]
    state["sum"] = state["sum"].to("meta")
    with pytest.raises(OptimizerStateError, match="on meta"):
        step(batch(1))
    torch.testing.assert_close(model.state_dict(), before)
