"""Optimizers that have no rule of ours, and whose own `step` is traced."""

import itertools

import pytest
import torch
from support import CLOSE, Pair, batch, batches, eager_window_step, graphs_compiled, slow_warnings, training_state
from torch import optim
from torch.utils._pytree import tree_map

import compilepath

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")


class Custom(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            for place, parameter in enumerate(group["params"]):
                if parameter.grad is not None:
                    self.update(parameter, self.state[parameter], group, place)
        return loss


class Lion(Custom):
    calls = 0

    def update(self, parameter, state, group, place):
        if not state:
            state["average"], state["step"] = torch.zeros_like(parameter.data), 0
        state["step"] += 1
        self.calls, group["step"] = self.calls + 1, group.get("step", 0) + 1
        rate = group["lr"] / (place + state["step"] + self.calls / group["step"])
        parameter.data = parameter.data - rate * torch.sign(0.9 * state["average"] + 0.1 * parameter.grad)
        state["average"].lerp_(parameter.grad.clamp(-0.1, 0.1), 0.2)


class Anchored(Custom):
    def update(self, parameter, state, group, place):
        if not state:
            state["first"] = parameter.detach().clone()
        parameter -= group["lr"] * (parameter.grad + (parameter - state["first"]) ** 2)


class Subclass(optim.AdamW):
    def step(self, closure=None):
        self.param_groups[0]["lr"] *= 0.9
        return super().step(closure)


OPTIMIZERS = {
    "nadam": lambda p: optim.NAdam(p, 0.01, eps=1e-3, weight_decay=0.1, decoupled_weight_decay=True),
    "radam": lambda p: optim.RAdam(p, 0.01, eps=1e-3, foreach=True),
    "adamax": lambda p: optim.Adamax(p, 0.01, eps=1e-3, maximize=True),
    "adadelta": lambda p: optim.Adadelta(p, weight_decay=0.1),
    "asgd": lambda p: optim.ASGD(p, t0=3),
    "rprop": optim.Rprop,
    "lion": Lion,
    "anchored": Anchored,
    "subclass": lambda p: Subclass(p, 0.01, eps=1e-3, amsgrad=True),
}


def pair_of(name, route="step", **options):
    return Pair(optimize=lambda model: OPTIMIZERS[name](model.parameters()), route=route, **options)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_trains_as_eager_under_a_schedule(name, request, monkeypatch):
    if name not in ("nadam", "rprop"):
        request.getfixturevalue("without_inductor")
    if name != "rprop":
        monkeypatch.delattr(compilepath.optim.rows, "dense_gradients")
    pair = pair_of(name)
    schedules = [optim.lr_scheduler.ExponentialLR(each, 0.9) for each in pair.optimizers]
    for number in range(9):
        pair.train(batches(1, number))
        for schedule in schedules:
            schedule.step()
    assert pair.optimizer.state_dict()["param_groups"] == pair.reference_optimizer.state_dict()["param_groups"]
    assert graphs_compiled() <= (2 if name in ("radam", "asgd", "anchored") else 1)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_in_the_users_loop_they_need_no_dense_gradient(name, without_inductor, monkeypatch):
    optim.AdamW([torch.zeros(1)])  # from now on its `step` runs the hooks, for a subclass too
    if name != "rprop":
        monkeypatch.delattr(compilepath.optim.rows, "dense_gradients")
    pair = pair_of(name, "wrapper")
    schedules = [optim.lr_scheduler.ExponentialLR(each, 0.9) for each in pair.optimizers]
    for number in range(9):
        pair.train(batches(1, number))
        for schedule in schedules:
            schedule.step()
    assert pair.optimizer.state_dict()["param_groups"] == pair.reference_optimizer.state_dict()["param_groups"]


@pytest.mark.parametrize("name", ["nadam", "lion", "subclass"])
def test_in_the_users_loop_with_a_closure_and_a_gradient_that_was_read(name, without_inductor, monkeypatch):
    pair = pair_of(name, "wrapper")
    for number in range(5):
        if number == 4:
            monkeypatch.delattr(compilepath.optim.rows, "dense_gradients")
        for model, optimizer in zip((pair.compiled, pair.reference), pair.optimizers):

            def closure(model=model, number=number):
                model.zero_grad()
                model(batch(number))[0].backward()
                if number % 2:
                    next(model.parameters()).grad.clamp_(-0.01, 0.01)
                return number

            assert optimizer.step(closure) == number
        pair.check()


@pytest.mark.parametrize(("route", "options"), [("pipeline", {}), ("step", {"kernels": "triton"})])
def test_other_routes(route, options, without_inductor):
    pair_of("lion", route, **options).train(batches(3))


def test_with_clipping_and_accumulation(without_inductor):
    pair = Pair(
        optimize=lambda model: [OPTIMIZERS["nadam"](model.parameters())], max_grad_norm=0.3, accumulation_steps=2
    )
    for number in range(6):
        pair.step(batch(number))
        eager_window_step(pair, number, 2, 0.3)
    pair.check()


def test_a_bad_batch_counts_no_step(without_inductor):
    pair = pair_of("nadam").train(batches(2))
    before, bad = tree_map(torch.clone, training_state(pair.model, pair.optimizer)), batch(3)
    bad.features.values()[0] = 999
    with pytest.raises(compilepath.InvalidBatchError):
        pair.step(bad)
    torch.testing.assert_close(training_state(pair.model, pair.optimizer), before, rtol=0, atol=0)
    pair.train(batches(2))


class Normalised(Custom):
    def update(self, parameter, state, group, place):
        parameter -= group["lr"] * parameter.grad / parameter.grad.norm()


class Averaged(Custom):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.averages = [each.detach().clone() for each in self.param_groups[0]["params"]]

    def update(self, parameter, state, group, place):
        parameter.copy_(self.averages[place].mul_(0.9).sub_(parameter.grad, alpha=0.01))


class Alternating(Custom):
    def update(self, parameter, state, group, place):
        state["step"] = state.get("step", 0) + 1
        parameter -= 0.01 * (parameter.grad if state["step"] % 2 else parameter.grad * parameter)


class Remembering(Custom):
    def update(self, parameter, state, group, place):
        parameter -= 0.01 * parameter.grad / (1 + state.get("last", parameter).norm())
        state["last"] = parameter.grad


class Counting(Custom):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.clock = itertools.count(1)

    def update(self, parameter, state, group, place):
        parameter -= 0.1 * parameter.grad / next(self.clock)


class KnowingIds(Custom):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.decayed = {id(each) for each in self.param_groups[0]["params"] if each.dim() > 1}

    def update(self, parameter, state, group, place):
        parameter -= 0.01 * (parameter.grad + (parameter if id(parameter) in self.decayed else 0))


class Drawing(Custom):
    def update(self, parameter, state, group, place):
        parameter -= 0.1 * torch.rand(()).item() * parameter.grad


UNTRACEABLE = [
    (Normalised, "it calls norm"),
    (Remembering, "it calls norm"),
    (Averaged, "outside its state"),
    (Alternating, "keeps changing"),
    (Counting, "it holds a count"),
    (KnowingIds, "by their id()"),
    (Drawing, "random numbers"),
    (optim.Adafactor, "Adafactor"),
]


class Decaying(Custom):
    def update(self, parameter, state, group, place):
        parameter -= 0.01 * parameter.grad.add_(parameter, alpha=0.1)


@pytest.mark.parametrize(("kind", "reason"), [*UNTRACEABLE, (Decaying, "it changes the gradients")])
def test_in_the_users_loop_others_get_a_dense_gradient_and_the_log_says_why(kind, reason, without_inductor, caplog):
    pair = Pair(optimize=lambda model: kind(model.parameters()), route="wrapper").train(batches(9))
    torch.testing.assert_close(*([each.grad.data for each in model.parameters()] for model in pair.models), **CLOSE)
    assert reason in caplog.text and "dense gradient" in caplog.text


@pytest.mark.parametrize("route", ["step", "wrapper"])
def test_a_tensor_outside_the_optimizer_changes_once_a_step(route, without_inductor):
    counts = torch.zeros(2)

    class Reaching(Custom):
        def update(self, parameter, state, group, place):
            counts.add_(place == 0)
            parameter -= 0.01 * parameter.grad

    Pair(optimize=lambda model: Reaching(model.parameters()), route=route).train(batches(3))
    assert counts.tolist() == [6, 6]


class LookingAhead(optim.SGD):
    def step(self, closure):
        with torch.no_grad():
            for each in self.param_groups[0]["params"]:
                each.mul_(0.9)
        closure()
        return super().step()


class Twice(optim.SGD):
    def step(self, closure):
        super().step(closure)
        return super().step(closure)


@pytest.mark.parametrize("kind", [LookingAhead, Twice])
def test_a_closure_runs_where_the_step_calls_it(kind, without_inductor):
    optim.SGD([torch.zeros(1)])  # from now on its `step` runs the hooks
    pair = Pair(optimize=lambda model: kind(model.parameters(), 0.1), route="wrapper")
    for number in range(3):
        for model, optimizer in zip((pair.compiled, pair.reference), pair.optimizers):
            optimizer.step(lambda m=model, n=number: (m.zero_grad(), m(batch(n))[0].backward()))
    pair.check()


@pytest.mark.parametrize(("kind", "reason"), UNTRACEABLE)
def test_others_step_after_the_graph_and_the_log_says_why(kind, reason, without_inductor, caplog):
    Pair(optimize=lambda model: kind(model.parameters())).train(batches(9))
    assert reason in caplog.text and "runs its own code after the graph" in caplog.text


def test_muon_steps_on_clipped_sums_beside_tables_that_go_by_row(monkeypatch):
    def optimize(model):
        matrices = [each for each in model.head.parameters() if each.dim() == 2]
        others = [each for each in model.parameters() if all(each is not matrix for matrix in matrices)]
        return [optim.Muon(matrices), optim.Adagrad(others, lr=0.1, eps=1e-3)]

    monkeypatch.delattr(compilepath.optim.rows, "dense_gradients")
    pair = Pair(optimize=optimize, close={"rtol": 1e-2, "atol": 1e-4}, max_grad_norm=0.3, accumulation_steps=2)
    for number in range(6):
        pair.step(batch(number))
        eager_window_step(pair, number, 2, 0.3)
    pair.check()
    assert graphs_compiled() == 1


class Delegating(optim.Optimizer):
    def __init__(self, parameters):
        self.inner = optim.SGD(parameters, lr=0.1)
        super().__init__(self.inner.param_groups, {})

    def step(self, closure=None):
        self.inner.step()


@pytest.mark.filterwarnings("always::compilepath.SlowPathWarning")
def test_one_that_holds_another_takes_the_slow_route(without_inductor):
    pair = Pair(optimize=lambda model: Delegating(model.parameters()))
    (message,) = slow_warnings(lambda: pair.train(batches(3)))
    assert "holds a module or another optimizer" in message
