"""What `compile_step` offers besides the optimizers, and its slower route."""

import warnings

import pytest
import torch
from support import CLOSE, Pair, Ranker, bag_tables, batch, batches, graphs_compiled, in_backward, loop_step, plain_sgd
from torch import nn, optim
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.utils.checkpoint import checkpoint

import compilepath

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")


def test_nothing_heavy_runs_outside_the_graph_and_nothing_of_a_tables_size_is_allocated():
    tables = bag_tables()
    tables.embedding_bags["table0"].weight = nn.Parameter(torch.randn(100_000, 8))
    model = Ranker(tables)
    step = compilepath.compile_step(model, optim.Adagrad(model.parameters()), max_grad_norm=1.0)
    step(batch(0))
    with torch.profiler.profile(profile_memory=True) as profile:
        loss, scores = step(batch(1))
    names = [event.name for event in profile.events()]
    assert sum("CompiledFxGraph" in name for name in names) == 1
    assert not [name for name in names if "embedding" in name or "Optimizer" in name or "autograd" in name]
    assert max(event.cpu_memory_usage for event in profile.events()) < 100_000
    assert not loss.requires_grad and not scores.requires_grad


def test_loss_fn_with_keywords_and_a_dict_output():
    def loss_fn(model, features, *, target):
        pooled = model.pooled(features)
        return {"loss": (pooled - target).pow(2).mean(), "pooled": pooled}

    pair = Pair(loss_fn=loss_fn)
    for seed in range(4):
        features, target = batch(seed).features, torch.tensor(float(seed))
        output = pair.step(features, target=target)
        expected = loop_step(lambda: [*loss_fn(pair.reference, features, target=target).values()], pair.optimizers[1])  # noqa: B023
        torch.testing.assert_close(list(output.values()), expected)
    pair.check()


def test_an_output_with_no_loss_is_explained():
    model = Ranker()
    with pytest.raises(ValueError, match="pass loss_fn"):
        compilepath.compile_step(model, plain_sgd(model), loss_fn=lambda model, batch: model(batch)[1])(batch(0))


@pytest.mark.parametrize(
    "bad", [{"accumulation_steps": 0}, {"max_grad_norm": -1}, {"kernels": "x"}, {"options": {"x": 1}}]
)
def test_bad_arguments_are_refused(bad):
    with pytest.raises(ValueError, match=r"must be|unknown"):
        compilepath.compile_step(Ranker(), None, **bad)


def one_table_in_backward():
    model = Ranker()
    _apply_optimizer_in_backward(optim.SGD, [next(model.tables.parameters())], {"lr": 0.1})
    return model


def by_row_and_dense(model):
    _, by_row, *dense = model.parameters()
    return [optim.Adagrad([by_row], lr=0.1, eps=1e-3), optim.Adam(dense, lr=0.01, eps=1e-3)]


def eager_window_step(pair, number, steps, max_norm):
    loss, _ = pair.reference(batch(number))
    (loss / steps).backward()
    if number % steps == steps - 1:
        if max_norm:
            nn.utils.clip_grad_norm_(pair.reference.parameters(), max_norm)
        for optimizer in pair.reference_optimizer:
            optimizer.step()
            optimizer.zero_grad()
    return loss


@pytest.mark.parametrize(("steps", "max_norm"), [(1, 0.05), (3, None), (2, 0.05)])
def test_clipping_and_accumulation(steps, max_norm):
    pair = Pair(one_table_in_backward, by_row_and_dense, accumulation_steps=steps, max_grad_norm=max_norm)
    bad = batch(0)
    bad.features.values()[0] = -1
    for number in range(7):
        torch.testing.assert_close(pair.step(batch(number))[0], eager_window_step(pair, number, steps, max_norm))
        with pytest.raises(compilepath.InvalidBatchError):
            pair.step(bad)
        pair.check()
    assert graphs_compiled() == 1


def test_a_hook_that_comes_and_goes_in_the_middle_of_an_accumulation_window():
    pair = Pair(one_table_in_backward, by_row_and_dense, accumulation_steps=3, max_grad_norm=0.05)
    with pytest.warns(compilepath.SlowPathWarning, match="hook"):
        for number in range(9):
            if number == 2:
                hooks = [model.head.weight.register_hook(lambda grad: grad * 3) for model in pair.models]
            for hook in hooks if number == 4 else ():
                hook.remove()
            pair.step(batch(number))
            eager_window_step(pair, number, 3, 0.05)
            pair.check()


def normalised():
    return Ranker(head=nn.Sequential(nn.Linear(27, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1)))


def test_batch_norm_and_dropout_in_training_and_evaluation():
    pair = Pair(normalised).train(batches())
    assert graphs_compiled() == 1
    for model in pair.models:
        model.eval()
    pair.train(batches(2))


@pytest.mark.parametrize("route", ["step", "wrapper"])
def test_bf16_autocast(route):
    pair = Pair(lambda: in_backward(Ranker()), route=route, close={"rtol": 2e-2, "atol": 5e-3})
    for seed in range(4):
        with torch.autocast("cpu", torch.bfloat16):
            _, scores = pair.step(batch(seed))
        with torch.autocast("cpu", torch.bfloat16):
            loop_step(pair.reference, pair.reference_optimizer, batch(seed))
        assert scores.dtype == torch.bfloat16
    pair.check()
    assert graphs_compiled() == 1


def test_half_precision_tables_by_row_and_dense():
    def optimize(model):
        by_row, *dense = model.parameters()
        return optim.SGD([{"params": [by_row]}, {"params": dense, "momentum": 0.5}], lr=0.1)

    Pair(lambda: Ranker(bag_tables().half()), optimize, close={"rtol": 1e-2, "atol": 2e-3}).train(batches())


class LearnedWeights(Ranker):
    def __init__(self):
        super().__init__(bag_tables(weighted=True))
        self.gain = nn.Parameter(torch.ones(()))

    def pooled(self, features):
        scaled = type(features)(features.keys(), features.values(), features.weights() * self.gain, features.lengths())
        return self.tables(scaled).values()


@pytest.mark.parametrize("route", ["step", "wrapper"])
def test_gradients_reach_the_weights_of_a_batch_and_what_made_them(route):
    pair = Pair(lambda: in_backward(LearnedWeights()), route=route)
    for seed in range(3):
        ours, eager = (batch(seed, weighted=True) for _ in range(2))
        weights = [each.features.weights().requires_grad_() for each in (ours, eager)]
        pair.step(ours)
        loop_step(pair.reference, pair.reference_optimizer, eager)
        torch.testing.assert_close(weights[0].grad, weights[1].grad, **CLOSE)
    pair.check()
    assert graphs_compiled() == 1


class Checkpointed(Ranker):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.5)

    def pooled(self, features):
        return checkpoint(lambda f: self.drop(self.tables(f).values()).tanh(), features, use_reentrant=False)


@pytest.mark.parametrize("route", ["step", "wrapper"])
def test_activation_checkpointing_around_the_lookup(route):
    Pair(lambda: in_backward(Checkpointed()), route=route).train(batches())


class Annealed(Ranker):
    temperature = 1.0

    def pooled(self, features):
        self.last = super().pooled(features) / self.temperature
        return self.last


def test_attributes_that_change_and_activations_that_are_kept():
    pair = Pair(Annealed)
    for seed in range(5):
        for model in pair.models:
            model.temperature = 1.0 + seed
        pair.train(batches(1, seed))
        torch.testing.assert_close(pair.model.last, pair.reference.last)
    assert graphs_compiled() <= 3


class Breaking(Ranker):
    def pooled(self, features):
        pooled = super().pooled(features)
        return pooled if pooled.sum() > 0 else -pooled


def halve(module, grads):
    return tuple(grad * 0.5 for grad in grads)


def clamp_head(optimizer, *_):
    optimizer.param_groups[0]["params"][-1].data.clamp_(-0.01, 0.01)


HOOKS = {
    "gradient": lambda model, _: model.head.weight.register_hook(lambda grad: grad * 0.5),
    "table gradient": lambda model, _: next(model.tables.parameters()).register_hook(lambda grad: grad.clamp(max=0.01)),
    "accumulated": lambda model, _: model.head.bias.register_post_accumulate_grad_hook(
        lambda p: (p.grad.neg_(), None)[1]
    ),
    "module backward": lambda model, _: model.head.register_full_backward_pre_hook(halve),
    "inner table": lambda model, _: model.tables.embedding_bags["table1"].register_forward_hook(lambda m, i, o: o * 2),
    "step": lambda _, optimizer: optimizer.register_step_post_hook(clamp_head),
}


def slow_warnings(train):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train()
    return [str(each.message) for each in caught if each.category is compilepath.SlowPathWarning]


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_added_later_gives_eagers_result_and_one_warning(hook):
    pair = Pair(one_table_in_backward).train(batches(2))
    for side in zip(pair.models, pair.optimizers):
        HOOKS[hook](*side)
    (message,) = slow_warnings(lambda: pair.train(batches(2)))
    graphs = graphs_compiled()
    assert "hook" in message and not slow_warnings(lambda: pair.train(batches(3, 2)))
    assert graphs_compiled() == graphs


def test_a_forward_hook_added_later_is_traced():
    pair = Pair().train(batches(2))
    for model in pair.models:
        model.head.register_forward_hook(lambda module, inputs, output: output * 2)
    pair.train(batches(2))


class SignSGD(optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.01 * parameter.grad.tanh()


@pytest.mark.parametrize(
    ("build", "optimize", "reason"),
    [
        (Ranker, lambda model: optim.Adamax(model.parameters()), "Adamax"),
        (Ranker, lambda model: SignSGD(model.parameters()), "SignSGD"),
        (lambda: in_backward(Ranker(), optim.Adamax), plain_sgd, "Adamax"),
        (lambda: in_backward(Breaking()), plain_sgd, "test_step.py"),
    ],
    ids=["other", "subclass", "other in backward", "graph break"],
)
def test_anything_else_gives_eagers_result_and_one_warning(build, optimize, reason):
    (message,) = slow_warnings(lambda: Pair(build, optimize).train(batches()))
    assert reason in message
