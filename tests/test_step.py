"""What `compile_step` offers besides the optimizers, and its slower route."""

import pytest
import torch
from support import (
    CLOSE,
    Pair,
    Ranker,
    bag_tables,
    batch,
    batches,
    by_row_and_dense,
    eager_window_step,
    graphs_compiled,
    in_backward,
    loop_step,
    one_table_in_backward,
    plain_sgd,
    slow_warnings,
)
from torch import nn, optim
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


def test_slices_of_the_batch_dimension_serve_every_size():
    def loss_fn(model, batch):
        _, scores = model(batch)
        return scores.diff().pow(2).sum() / 10 + scores[1:-1].sum() / 10, scores[2:]

    pair = Pair(loss_fn=loss_fn)
    for seed, samples in enumerate((6, 9, 2, 3, 40)):
        output = pair.step(batch(seed, samples))
        expected = loop_step(lambda each: loss_fn(pair.reference, each), pair.optimizers[1], batch(seed, samples))
        torch.testing.assert_close(list(output), list(expected), **CLOSE)
    pair.check()
    assert graphs_compiled() == 1


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(
    "switch",
    [
        lambda: torch.compiler.set_stance("force_eager"),
        lambda: torch.compiler.set_stance("eager_on_recompile"),
        lambda: torch.compiler.set_stance(force_backend="eager"),
        lambda: torch._dynamo.config.patch(disable=True),
    ],
    ids=["force_eager", "eager_on_recompile", "force_backend", "disable"],
)
@pytest.mark.usefixtures("without_inductor")
def test_the_step_trains_while_torch_compile_is_switched_off(switch, hooked):
    pair = Pair(one_table_in_backward)
    for model in pair.models if hooked else ():
        model.head.weight.register_hook(lambda grad: grad * 2)
    with switch():
        (message,) = slow_warnings(lambda: pair.train(batches(2)))
    assert "torch.compile is switched off" in message


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("stance", ["eager_then_compile", "aot_eager_then_compile"])
@pytest.mark.usefixtures("without_inductor")
def test_a_stance_that_waits_to_learn_sizes_does_not_delay_the_step(stance, hooked):
    pair = Pair(one_table_in_backward)
    for model in pair.models if hooked else ():
        model.head.weight.register_hook(lambda grad: grad * 2)
    with torch.compiler.set_stance(stance):
        assert not slow_warnings(lambda: pair.train(batches(3)))
        assert torch._dynamo.eval_frame._stance.stance == stance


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


def test_a_forward_hook_added_later_is_traced():
    pair = Pair().train(batches(2))
    for model in pair.models:
        model.head.register_forward_hook(lambda module, inputs, output: output * 2)
    pair.train(batches(2))


@pytest.mark.parametrize(
    ("build", "optimize", "reason"),
    [
        (lambda: in_backward(Ranker(), optim.Adamax), plain_sgd, "Adamax"),
        (lambda: in_backward(Breaking()), plain_sgd, "test_step.py"),
    ],
    ids=["other in backward", "graph break"],
)
def test_anything_else_gives_eagers_result_and_one_warning(build, optimize, reason):
    (message,) = slow_warnings(lambda: Pair(build, optimize).train(batches()))
    assert reason in message
