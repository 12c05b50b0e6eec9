"""The tiled loss's operator against `cross_entropy`."""

import random

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from compilepath.dense import catalogue_tiles
from compilepath.dense.catalogue_loss import catalogue_loss, sweep_catalogue

ITEMS, DIM = 11, 5


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(catalogue_tiles, "_MIN_TILE_ROWS", 4)
    monkeypatch.setattr(catalogue_tiles, "_CPU_TILE_LOGITS", 1)


def compare(seed, spoil=None):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    rows, ignore_index = choose.choice([0, 1, 4, 5, 13]), choose.choice([-100, 0])
    hidden = torch.randn(rows, DIM) * choose.choice([1, 1, 100])  # some labels' probabilities underflow
    table = torch.randn(DIM, ITEMS).T if seed % 2 else torch.randn(ITEMS, DIM)
    bias, class_weights = choose.choice([None, torch.randn(ITEMS)]), choose.choice([None, torch.rand(ITEMS)])
    target = torch.randint(ITEMS, (rows,)).masked_fill(torch.rand(rows) < choose.choice([0, 0.5, 1]), ignore_index)
    reduction, smoothing = choose.choice(["none", "sum", "mean", "mean_of_rows"]), choose.choice([0.0, 0.0, 0.2])
    row_weights = torch.rand(rows) * (torch.rand(rows) < 0.6) if reduction in ("sum", "mean_of_rows") else None
    leaves = [each for each in (hidden, table, bias) if each is not None]
    if spoil is not None and (spoiled := choose.choice(leaves)).numel():
        spoiled[tuple(map(choose.randrange, spoiled.shape))] = spoil
    leaves = [each.requires_grad_() for each in choose.sample(leaves, choose.randint(1, len(leaves)))]

    written = "none" if row_weights is not None else reduction
    options = {"ignore_index": ignore_index, "reduction": written, "label_smoothing": smoothing}
    expected = F.cross_entropy(F.linear(hidden, table, bias), target, class_weights, **options)
    if row_weights is not None:
        expected = (expected * row_weights).sum() if reduction == "sum" else (expected * row_weights).mean()
    tensors = (hidden, table, bias, target, class_weights, row_weights, None)
    loss = catalogue_loss(*tensors, reduction, ignore_index, smoothing, True)
    upstream = torch.randn(loss.shape) * (torch.rand(loss.shape) < 0.8)
    ours, eager = ((each, *torch.autograd.grad(each, leaves, upstream)) for each in (loss, expected))
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=2e-3 if hidden.norm() > 30 else 1e-5, equal_nan=True)


def test_losses_and_gradients_are_eagers():
    for seed in range(300):
        compare(seed)


@pytest.mark.parametrize("spoil", [torch.nan, torch.inf, -torch.inf])
def test_values_that_are_not_finite_spread_as_in_eager(spoil):
    for seed in range(300):
        compare(seed, spoil)


def test_a_sum_takes_three_products_and_only_of_the_rows_that_count():
    hidden, table, target = torch.randn(20, DIM), torch.randn(ITEMS, DIM), torch.arange(20) % 2
    bias, row_weights = torch.zeros(ITEMS), (torch.arange(20) < 12).float()
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **rest: 2 * left[0] * left[1] * right[1]}
    for ruled_out, rows in ((0.0, 6), (-torch.inf, 10)):
        bias[3] = ruled_out
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            catalogue_tiles.sweep(hidden, table, bias, target, None, row_weights, 0, 0.0, [True] * 3)
        assert counter.get_total_flops() == 3 * 2 * rows * ITEMS * DIM


def test_the_fake_kernel_matches_the_real_one():
    tensors = (torch.randn(DIM, 9).T, torch.randn(DIM, ITEMS).T, torch.randn(ITEMS), torch.arange(9) % 3, None)
    for wanted in ([True, True, True], [False, True, False]):
        results = torch.library.opcheck(sweep_catalogue, (*tensors, torch.ones(9), 0, 0.1, wanted))
        assert set(results.values()) == {"SUCCESS"}
