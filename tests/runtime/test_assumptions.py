"""What a graph was compiled for does not outlive its truth."""

import pytest
import torch
from plain import WIDTH, Scorer, is_one_graph, sample, samples, scorers, squares
from support import ROWS, Pair, Ranker, batch, graphs_compiled, slow_warnings
from supported import PLAIN_BAGS, EveryBag
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")


def normalised(model, x, labels):
    return squares(model, model.norm(x), labels)


@pytest.mark.parametrize(("route", "sizes"), [("step", (9, 0, 7)), ("step", (0, 9)), ("pipeline", (9, 0))])
def test_an_empty_batch_leaves_batch_norm_as_in_eager(route, sizes):
    scorers(normalised, route, norm=lambda: nn.BatchNorm1d(WIDTH)).train(samples(*sizes))


@pytest.mark.parametrize("route", ["step", "backend"])
def test_squeeze_drops_a_batch_of_one(route):
    class Squeezing(Ranker):
        def forward(self, batch):
            loss, scores = super().forward(batch)
            return loss, scores.squeeze(), self.pooled(batch.features).squeeze(0).detach()

    Pair(Squeezing, route=route).train([lambda size=size: batch(size, size) for size in (5, 1, 7, 1)])


@pytest.mark.parametrize("sizes", [(2, 9, 1), (9, 2, 1)])
def test_a_shift_by_one_keeps_its_gradient_at_every_size(sizes):
    scorers(lambda model, x, labels: (x * 2)[:-1].sin().sum() / 10).train(samples(*sizes))


@pytest.mark.parametrize("route", ["step", "wrapper"])
def test_a_product_of_one_sample_with_itself(route):
    def all_pairs(model, x, labels):
        return torch.einsum("ij,kj->ik", x * 2, x).sin().sum() / 10

    scorers(all_pairs, route).train(samples(9, 1, 2, 1))


def test_a_fused_loop_still_waits_for_a_gradient_that_is_written_in_place():
    def spread(x):
        return (x + torch.arange(x.numel()).view(x.shape) * 0.37).sin().sum() / 20

    def two_uses(model, x, labels):
        diagonal = x.diagonal(1, 0, 1).log_softmax(0)
        return (
            spread(diagonal[None] * diagonal[:, None]) + spread(F.normalize(x + 2, dim=0).mT.flatten(1)) + x.sum() / 99
        )

    scorers(two_uses, "pipeline").train([(torch.randint(ROWS, (2, 9)), None)])


def test_code_for_an_empty_slice_is_not_taken_from_the_cache_for_a_longer_one():
    def inner_samples(model, x, labels):
        inner = model.mix(x.mT).mT[1:-1]
        diagonal = (inner / max(len(inner), 1)).diagonal(1, 1, 2)
        return (diagonal + torch.arange(diagonal.numel()).view(diagonal.shape) * 0.37).sin().sum() + x.sum() / 99

    pair = scorers(inner_samples, mix=lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=1))
    pair.train([(torch.randint(ROWS, shape), None) for shape in ((2, 9), (2, 2), (4, 2))])


def test_what_attention_saves_serves_every_length_in_the_users_loop():
    def attending(model, x, labels):
        future = torch.ones(x.size(1), x.size(1)).triu(1).bool()
        return model.attention(x, x, x, attn_mask=future, need_weights=False)[0].sin().sum() / 50

    pair = scorers(attending, "wrapper", attention=lambda: nn.MultiheadAttention(WIDTH, 2, batch_first=True))
    pair.train([(torch.randint(ROWS, shape), None) for shape in ((4, 9), (8, 3), (9, 2), (3, 5))])


@pytest.mark.parametrize("sizes", [(9, 0, 1), (0, 9)])
def test_the_models_own_test_for_an_empty_batch_is_heeded(sizes):
    def careful(model, x, labels):
        return x.sum() / max(len(x), 1) + (x[:1].sum() + x[1:].sum() if len(x) else model.head.bias.sum())

    scorers(careful).train(samples(*sizes))


def test_the_largest_of_nothing_raises_and_padding_nothing_works():
    pair = scorers(lambda model, x, labels: x.amax(0).sum()).train(samples(9))
    with pytest.raises(IndexError, match="non-zero size"):
        pair.step(*sample(0))
    pair.train(samples(7))
    scorers(lambda model, x, labels: F.pad(x, (0, 0, 1, 1), value=0.5).sin().sum()).train(samples(9, 0, 1))


@pytest.mark.parametrize("route", ["step", "wrapper"])
def test_a_float_that_must_be_compiled_in_is_followed_and_named(route):
    def clamped(model, x, labels):
        return squares(model, x.clamp(max=model.limit), labels)

    pair = scorers(clamped, route, limit=0.0)

    def train():
        for number in range(5):
            pair.model.limit = pair.reference.limit = 0.9 - 0.25 * number
            pair.train(samples(9))

    (message,) = slow_warnings(train)
    assert "limit" in message and "test_assumptions.py" in message and "x.clamp(max=model.limit)" in message


def test_a_step_counter_becomes_a_symbol():
    def warming_up(model, x, labels):
        model.steps += 1
        return squares(model, x, labels) * min(1, model.steps / 6)

    pair = scorers(warming_up, steps=0).train(samples(*[9] * 10))
    assert pair.model.steps == 10 and graphs_compiled() <= 3


def test_a_group_or_its_parameters_may_be_replaced_in_place():
    pair = scorers().train(samples(9))
    for optimizer in pair.optimizers:
        optimizer.param_groups[0] = {**optimizer.param_groups[0], "lr": 0.01}
    pair.train(samples(7))
    assert is_one_graph(pair.step, *sample(7))

    pair = Pair(optimize=lambda model: torch.optim.SGD([model.head.bias], lr=0.1)).train([batch(0)])
    for model, optimizer in zip(pair.models, pair.optimizers):
        optimizer.param_groups[0]["params"][0] = model.head.weight
    pair.train([batch(1)])


@pytest.mark.usefixtures("without_inductor")
def test_a_variable_batch_may_have_bags_and_no_samples():
    def summed(model, batch):
        return model(batch)[1].sum()

    pair = Pair(loss_fn=summed)
    pair.step(batch(0, 0, variable=True))
    pair.check()


@pytest.mark.usefixtures("without_inductor")
def test_the_backend_alone_takes_a_batch_of_one_second():
    def one_sample():
        return torch.tensor([3]), torch.tensor([0, 1]), torch.ones(1), torch.tensor([[1, 2, 3]])

    Pair(lambda: EveryBag(sparse=False), route="backend").train([PLAIN_BAGS[0], one_sample])


@pytest.mark.parametrize("route", ["step", "wrapper"])
@pytest.mark.usefixtures("without_inductor")
def test_optimizer_state_may_be_cleared_right_after_it_was_made(route):
    def optimize(model):
        table, *dense = model.parameters()
        return [torch.optim.SparseAdam([table], eps=1e-3), torch.optim.Adam(dense, eps=1e-3)]

    pair = Pair(lambda: Scorer(table=lambda: nn.Embedding(ROWS, 4, sparse=True)), optimize, route)
    for size in (9, 7, 12):
        pair.train(samples(size))
        for optimizer in (*pair.optimizer, *pair.reference_optimizer):
            optimizer.state.clear()
