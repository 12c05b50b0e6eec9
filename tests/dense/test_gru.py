"""Our GRU kernels beside torch's."""

import random

import pytest
import torch
from torch import nn

from compilepath.dense import launch as dense
from compilepath.dense.gru import gru_layer

pytestmark = pytest.mark.skipif(not dense.is_served(), reason="these kernels are for x86")


def both(layer, steps, first):
    """The results and every gradient, ours and then torch's."""
    leaves = [steps.requires_grad_(), first.requires_grad_(), *layer.parameters()]
    sides = gru_layer(leaves, layer.bias)[1:], layer(steps, first)
    grads = [torch.randn_like(each) for each in sides[1]]
    return [(*results, *torch.autograd.grad(results, leaves, grads)) for results in sides]


@pytest.mark.parametrize("seed", range(16))
def test_results_and_gradients(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    samples, length, inputs, width = (0, 1, 7, 300)[seed % 4], choose([1, 2, 15]), choose([1, 20]), choose([1, 16, 70])
    layer = nn.GRU(inputs, width, bias=choose([True, False]), bidirectional=choose([True, False]))
    steps = torch.randn(samples, length, inputs).transpose(0, 1) * choose([1e-3, 1, 30])
    for ours, expected in zip(*both(layer, steps, torch.randn(1 + layer.bidirectional, samples, width)), strict=True):
        scale = float(expected.detach().abs().max()) if expected.numel() else 0
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=2e-5 * scale + 1e-6)


def test_a_nan_stays_in_its_sample():
    steps = torch.randn(3, 4, 5)
    steps[1, 2, 0] = torch.nan
    torch.testing.assert_close(*both(nn.GRU(5, 6), steps, torch.zeros(1, 4, 6)), equal_nan=True)


def test_a_sequence_of_no_steps_is_refused():
    with pytest.raises(RuntimeError, match="at least one step"):
        gru_layer([torch.zeros(0, 4, 5), torch.zeros(1, 4, 6), *nn.GRU(5, 6).parameters()], True)
