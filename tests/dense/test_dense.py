"""The CPU kernels for linear layers and pairwise products, and the rewrites that choose them."""

import random
from itertools import pairwise

import pytest
import torch
from support import Pair
from torch import nn
from torch.nn import functional

import compilepath
from compilepath.dense import launch as dense
from compilepath.dense import ops

pytestmark = pytest.mark.skipif(not dense.is_served(), reason="these kernels are for x86")

SIZES = [1, 2, 3, 5, 6, 7, 8, 13, 16, 17, 33, 64, 131, 300]


def with_gradients(output, leaves, seed):
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(seed)).to(output.dtype)
    leaves = [each for each in leaves if each is not None and each.requires_grad]
    return output, torch.autograd.grad(output, leaves, grad.mT.contiguous().mT if seed % 3 else grad)


def random_layers(seed):
    choose = random.Random(seed)
    widths = [choose.choice(SIZES) for _ in range(choose.randint(2, 4))]
    outer = choose.choice([(0,), (1,), (800,), (3, 5), *((size,) for size in SIZES)])
    # Small whole numbers make every sum exact, so no ReLU sits on its edge.
    x = torch.randint(-2, 3, (*outer, widths[0] + 3)).float()[..., 3:].requires_grad_(choose.random() < 0.7)
    weights = [torch.randint(-1, 2, (out, width)).float() for width, out in pairwise(widths)]
    biases = [torch.randint(-2, 3, (out,)).float() if choose.random() < 0.7 else None for out in widths[1:]]
    for each in (*weights, *biases):
        if each is not None:
            each.requires_grad_(each is weights[-1] or choose.random() < 0.8)
    return x, weights, biases, [choose.randint(0, 1) for _ in weights]


def test_layers_match_torch_over_shapes_and_threads(lanes):
    threads = torch.get_num_threads()
    for seed in range(120):
        x, weights, biases, relus = random_layers(seed)
        expected = x.double()
        for weight, bias, relu in zip(weights, biases, relus):
            expected = functional.linear(expected, weight.double(), None if bias is None else bias.double())
            expected = expected.relu() if relu else expected
        leaves, results = [x, *weights, *biases], []
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(with_gradients(ops.layers(x, weights, biases, relus), leaves, seed))
        torch.set_num_threads(threads)
        torch.testing.assert_close(*results, rtol=0, atol=0)
        output, grads = with_gradients(expected, leaves, seed)
        for ours, exact in zip((results[0][0], *results[0][1]), (output.float(), *grads)):
            torch.testing.assert_close(ours, exact, rtol=1e-5, atol=1e-5 * max(1, exact.norm().item()))


def test_a_fused_step_equals_a_step_with_the_gradients(lanes):
    coefficients = torch.tensor([0.0, 1.0, 0.0, 0.5, -1.0, 0.0, 0.25])
    for seed in range(60):
        x, weights, biases, relus = random_layers(seed)
        with torch.no_grad():
            weights[0][::3] = 0  # without a bias, these units are off for the whole batch
            outputs = ops.layer_outputs(x, weights, biases, relus)
            grad = torch.randint(-1, 2, outputs[-1].shape).float()
            x_grad, *grads = ops.layer_gradients(grad, x, outputs, weights, relus, [1] * (len(weights) + 1))
            expected = [weight - 0.5 * each for weight, each in zip(weights, grads[::2])]
            expected += [bias + 0.25 * each for bias, each in zip(biases, grads[1::2]) if bias is not None]
            offsets = [each for bias in biases for each in (1, -1 if bias is None else 4)]
            biases = [bias for bias in biases if bias is not None]
            found = ops.train_layers(grad, x, outputs, weights, biases, relus, coefficients, offsets, True, [])
        torch.testing.assert_close([found, *weights, *biases], [x_grad, *expected])


def test_a_nan_reaches_the_output_through_a_relu():
    for rows in (1, 9):
        x = torch.full((rows, 20), torch.nan)
        assert ops.layers(x, [torch.ones(20, 20)], [None], [1]).isnan().all()


def test_pair_products_match_torch(lanes):
    for seed in range(40):
        choose = random.Random(seed)
        samples, count, width = choose.choice([0, 1, 9]), choose.choice(SIZES[:-1]), choose.choice(SIZES)
        x = torch.randn(samples, count, width, requires_grad=True)
        first, second = torch.randint(-count, count, (2, choose.choice([1, 40])))  # with repeats and the diagonal
        if seed % 2 and count > 1:
            first, second = torch.triu_indices(count, count, 1)
        ours = with_gradients(ops.pair_products(x, first, second), [x], seed)
        torch.testing.assert_close(ours, with_gradients((x @ x.mT)[:, first, second], [x], seed), rtol=1e-4, atol=1e-3)
    with pytest.raises(IndexError):
        ops.pair_products(x, first, second + 2 * count)


def test_fake_kernels_match_the_real_ones():
    x, weights, grad = torch.randn(4, 2, 5), [torch.randn(7, 5), torch.randn(3, 7)], torch.randn(4, 2, 3)
    forward, pairs = (x, weights, [None, torch.randn(3)], [1, 0]), (x, torch.tensor([0, 1]), torch.tensor([1, 1]))
    for op, arguments in (
        (ops.layer_outputs, forward),
        (ops.layer_gradients, (grad, x, ops.layer_outputs(*forward)[:1], weights, [1, 0], [1, 0, 1])),
        (ops.train_layers, (grad, x, [], [torch.randn(3, 5)], [], [0], torch.ones(3), [0, -1], True, [])),
        (ops.pair_products, pairs),
        (ops.pair_gradients, (torch.randn(4, 2), *pairs)),
    ):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


class Tangled(nn.Module):
    """Has runs of layers that may be fused, beside near misses."""

    def __init__(self):
        super().__init__()
        self.run = nn.Sequential(nn.Linear(5, 9), nn.ReLU(inplace=True), nn.Linear(9, 12, bias=False))
        self.shared, self.frozen = nn.Linear(12, 12), nn.Linear(12, 12)
        self.register_buffer("pairs", torch.triu_indices(3, 3, 1))

    def forward(self, x):
        hidden = self.run(x)
        hidden += 1
        before = self.shared(hidden)
        after = self.shared(before.relu())
        with torch.no_grad():
            fixed = self.frozen(after)
        vectors, others = (after + fixed).view(-1, 3, 4), before.view(-1, 3, 4)
        first, second = self.pairs
        own, crossed = (vectors @ vectors.mT)[:, first, second], torch.bmm(vectors, others.mT)[:, first, second]
        return (own + crossed).pow(2).mean()


def test_the_rewrites_keep_a_models_meaning():
    model, reference = Tangled(), Tangled()
    reference.load_state_dict(model.state_dict())
    ours, optimizer = (
        torch.optim.SGD([{"params": first, "lr": 0.02, "maximize": True}, {"params": rest}], lr=0.01)
        for first, *rest in (model.parameters(), reference.parameters())
    )
    step = compilepath.compile_step(model, ours)
    for samples in (4, 7, 30):
        x = torch.randn(samples, 5)
        with torch.profiler.profile() as profile:
            step(x)
        optimizer.zero_grad()
        reference(x).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    names = [event.name for event in profile.events()]
    counts = [names.count(f"compilepath::{name}") for name in ("layer_outputs", "pair_products", "train_layers")]
    assert counts == [4, 1, 1]  # the shared layer's gradients are summed first


@pytest.mark.usefixtures("without_inductor")
def test_the_option_leaves_dense_layers_to_torch():
    model, x = Tangled(), torch.randn(4, 5)
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(compilepath.compile(model, options={"dense_kernels": False})(x), model(x))
    assert not {"compilepath::layer_outputs", "compilepath::pair_products"} & {each.name for each in profile.events()}
    with pytest.raises(TypeError, match="dense_kernels must be True or False"):
        compilepath.compile(model, options={"dense_kernels": "off"})


def test_a_weight_that_a_buffer_also_views_is_stepped_last():
    class Viewed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
            self.register_buffer("view", self.last.weight.detach())

        def forward(self, x):
            return self.last(self.first(x) @ self.view).pow(2).mean()

    Pair(Viewed).train([(torch.randn(samples, 4),) for samples in (3, 5)])
