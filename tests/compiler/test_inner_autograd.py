"""Autograd used beyond one backward pass: inside the model, and several times over one forward pass."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import Pair, graphs_compiled, slow_warnings
from torch import nn
from torch.autograd import grad as gradient_of

import compilepath

ROWS = 50


class Scorer(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.users, self.head, self.loss = nn.Embedding(ROWS, 8), nn.Linear(8, 1), loss

    def error(self, rows):
        return self.head(rows.tanh()).square().mean()

    def forward(self, ids):
        return self.loss(self, ids)


def perturbed_rows(model, ids):
    rows = model.users(ids)
    loss = model.error(rows)
    (grad,) = torch.autograd.grad(loss, rows, retain_graph=True)
    return loss + model.error(rows + F.normalize(grad))


def direction(loss, rows):
    return F.normalize(gradient_of(loss, rows, retain_graph=True)[0])


def helper_after_a_break(model, ids):
    rows = model.users(ids)
    loss = model.error(rows)
    torch._dynamo.graph_break()
    loss = loss + rows.sin().mean()
    return loss + model.error(rows + direction(loss, rows))


def own_backward(model, ids):
    loss = model.error(model.users(ids))
    loss.backward(retain_graph=True)
    return loss + model.error(model.users(ids) + F.normalize(model.users.weight.grad[ids]))


def gradient_penalty(model, ids):
    loss = model.error(model.users(ids))
    return loss + torch.autograd.grad(loss, model.head.weight, create_graph=True)[0].square().sum()


def late_hook(model, ids):
    rows = model.users(ids)
    loss = model.error(rows)
    torch._dynamo.graph_break()
    rows.register_hook(lambda grad: -3 * grad)
    return loss + rows.sin().mean()


class Adversary(nn.Module):
    def forward(self, model, ids):
        rows = model.users(ids)
        loss = model.error(rows)
        torch._dynamo.graph_break()
        return self._attack(model, loss + rows.sin().mean(), rows)

    @staticmethod
    def _attack(model, loss, rows):
        return loss + model.error(rows + direction(loss, rows))


def batches(count=4):
    return [torch.randint(ROWS, (5 + n,), generator=torch.Generator().manual_seed(n)) for n in range(count)]


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.05, eps=1e-4)


@pytest.mark.parametrize("route", ["step", "wrapper"])
@pytest.mark.parametrize(
    "loss", [perturbed_rows, helper_after_a_break, own_backward, gradient_penalty, late_hook, Adversary()]
)
def test_a_model_that_calls_autograd_trains_as_in_eager_and_says_so(loss, route):
    pair = Pair(lambda: Scorer(loss), adam, route)
    assert sum("trains uncompiled" in each for each in slow_warnings(lambda: pair.train(batches()))) == 1


def test_a_break_alone_and_evaluation_stay_compiled(without_inductor):
    class WithFit(Scorer):
        def fit(self, ids):
            self(ids).backward()

    def broken(model, ids):
        rows = model.users(ids)
        torch._dynamo.graph_break()
        return model.error(rows)

    def only_in_training(model, ids):
        return perturbed_rows(model, ids) if model.training else model.error(model.users(ids))

    assert not slow_warnings(lambda: Pair(lambda: WithFit(broken), adam, "wrapper").train(batches()))
    pair = Pair(lambda: Scorer(only_in_training), adam, "wrapper")
    slow_warnings(lambda: pair.train(batches()))
    before, (ids,) = graphs_compiled(), batches(1)
    with torch.no_grad():
        torch.testing.assert_close(pair.compiled.eval()(ids), pair.reference.eval()(ids))
    assert graphs_compiled() == before + 1


def test_a_backward_pass_of_the_models_own_joins_a_window_that_graphs_began():
    def loss(model, ids):
        if model.attacks:
            model.error(model.users(ids) * 2).backward()
        return model.error(model.users(ids))

    pair = Pair(lambda: Scorer(loss), adam, accumulation_steps=2)
    for number, ids in enumerate(batches(6)):
        pair.model.attacks = pair.reference.attacks = number in (1, 2, 5)
        slow_warnings(functools.partial(pair.step, ids))
        (pair.reference(ids) / 2).backward()
        if number % 2:
            pair.reference_optimizer.step()
            pair.reference_optimizer.zero_grad()
            pair.check()


def test_explain_names_the_call():
    model = Scorer(perturbed_rows)
    (fallback,) = compilepath.explain(model, batches(2), adam(model)).fallbacks
    assert "perturbed_rows()" in fallback.reason and "autograd.grad" in fallback.reason


class TwoTasks(nn.Module):
    """Has each kind of layer that gets our own backward kernels."""

    def __init__(self):
        super().__init__()
        self.items, self.gru = nn.Embedding(4096, 16, padding_idx=0), nn.GRU(16, 16, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        self.tower = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, history):
        attended = self.attention(self.items(history), src_key_padding_mask=history == 0)
        user = self.gru(attended * (history != 0).unsqueeze(-1))[0][:, -1]
        return F.cross_entropy(user @ self.items.weight.T, history[:, 0]), self.tower(user).square().mean()


@pytest.mark.parametrize("route", ["wrapper", "backend"])
def test_each_task_runs_its_own_backward_pass_over_one_forward_pass(route):
    pair = Pair(TwoTasks, lambda model: torch.optim.SGD(model.parameters(), 0.05, momentum=0.5), route)
    for samples in (20, 33, 27):
        history = torch.randint(1, 4096, (samples, 6)) * (torch.arange(6) <= torch.randint(6, (samples, 1)))
        for model, optimizer in zip((pair.compiled, pair.reference), pair.optimizers):
            optimizer.zero_grad()
            losses = model(history)
            norms = [gradient_of(loss, model.gru.weight_hh_l0, retain_graph=True)[0].norm() for loss in losses]
            for loss, norm in zip(losses, norms):
                (loss / (1 + norm)).backward(retain_graph=True)
            optimizer.step()
    pair.check()
