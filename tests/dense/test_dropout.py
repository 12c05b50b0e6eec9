"""Dropout's masks on a CPU are eager's, and leave the generator where eager does."""

import random

import pytest
import torch
from support import Pair
from torch import nn
from torch.nn import functional as F
from without_inductor import slow

import compilepath
from compilepath._compat.generator import inductor_keeps_draws_in_order
from compilepath.dense import dropout

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")


def test_masks_and_the_generators_state_are_eagers():
    for seed in range(100):
        choose, results = random.Random(seed), []
        values = torch.ones(choose.choice([0, 1, 7, 8]), 39, choose.choice([8, 57]))
        values = choose.choice([values, values.permute(2, 0, 1), values.mT[:, ::2]])
        drop, drawn_before = choose.choice([1e-9, 0.1, 0.5, 0.999]), choose.choice([0, 1, 2, 623, 624, 625])
        for is_ours in (True, False):
            torch.manual_seed(seed)
            torch.rand(drawn_before)
            mask = dropout.dropout_mask(values, 1 - drop) if is_ours else F.dropout(values, drop) != 0
            results.append((mask, torch.get_rng_state()))
        torch.testing.assert_close(*results)


def test_torch_draws_the_mask_if_the_kernels_would_differ(monkeypatch):
    monkeypatch.setattr(dropout, "_fill", lambda mask, *rest: mask.fill_(True))
    monkeypatch.setattr(dropout, "_draws_as_torch_does", dropout._draws_as_torch_does.__wrapped__)
    with pytest.warns(compilepath.SlowPathWarning, match="in its own way"):
        mask = dropout.dropout_mask(torch.ones(4096), 0.5)
    torch.manual_seed(0)
    assert torch.equal(mask, F.dropout(torch.ones(4096), 0.5) != 0)


class TwoViews(nn.Module):
    """Drops one tensor twice, then a transposed one, with another kind of draw between."""

    def __init__(self):
        super().__init__()
        self.layer, self.dropout = nn.Linear(4, 64), nn.Dropout(0.3)

    def forward(self, x):
        hidden = self.layer(x)
        first, second, noise = self.dropout(hidden), self.dropout(hidden), torch.rand(64)
        return (self.dropout((first * noise).mT.tanh()) * second.mT).mean()


@pytest.mark.parametrize("route", ["step", *(pytest.param(each, marks=slow) for each in ("backend", "pipeline"))])
def test_a_compiled_model_drops_what_eager_drops(route):
    pair = Pair(TwoViews, route=route).train([torch.randn(samples, 9, 4) for samples in (5, 2, 12)])
    with torch.profiler.profile() as profile:
        pair.train([torch.randn(7, 9, 4)])
    masks = [event.name for event in profile.events()].count("compilepath::dropout_mask")
    assert masks == (3 if inductor_keeps_draws_in_order() else 0)
