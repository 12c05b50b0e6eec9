"""`GradScaler`, and the norm that a step reports."""

import pytest
import torch
from support import Pair, batch, by_row_and_dense
from torch import nn
from torch.amp import GradScaler

import compilepath


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)


def scaled_step(model, optimizer, scaler, given, number, window, max_norm):
    scaler.scale(model(given)[0] / window).backward()
    if number % window < window - 1:
        return None
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm) if max_norm else None
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return norm


def hooked(pair):
    pair.model.head.weight.register_hook(lambda grad: grad + 0)


def with_step_hook(pair):
    pair.optimizer.register_step_post_hook(lambda *arguments: None)


@pytest.mark.filterwarnings("ignore::compilepath.SlowPathWarning")
@pytest.mark.parametrize(
    ("route", "window", "max_norm", "prepare"),
    [
        ("step", 1, None, None),
        ("step", 2, 0.5, None),
        ("step", 1, 0.5, hooked),
        ("step", 2, 0.5, with_step_hook),
        ("wrapper", 1, None, None),
    ],
)
def test_an_overflow_skips_the_step_and_lowers_the_scale(route, window, max_norm, prepare, request):
    if prepare or route == "wrapper":
        request.getfixturevalue("without_inductor")
    ours, eager = (GradScaler("cpu", 1024.0, growth_interval=2) for _ in range(2))
    options = {"scaler": ours, "accumulation_steps": window, "max_grad_norm": max_norm} if route == "step" else {}
    pair = Pair(optimize=adam, route=route, **options)
    if prepare:
        prepare(pair)
    for number in range(12):
        given = batch(number)._replace(labels=batch(number).labels * (torch.inf if number in (0, 7) else 1))
        norm = scaled_step(pair.reference, pair.reference_optimizer, eager, given, number, window, max_norm)
        if route == "step":
            pair.step(given)
        else:
            scaled_step(pair.compiled, pair.optimizer, ours, given, number, window, max_norm)
        assert ours.state_dict() == eager.state_dict()
        if norm is not None and norm.isfinite():
            torch.testing.assert_close(pair.step.grad_norm, norm, **pair.close)
    pair.check()


def test_the_norm_of_each_step_is_its_own(without_inductor):
    pair, norms, expected = Pair(optimize=by_row_and_dense, max_grad_norm=0.1), [], []
    assert pair.step.grad_norm is None
    for number in range(3):
        pair.reference.load_state_dict(pair.model.state_dict())
        grads = torch.autograd.grad(pair.reference(batch(number))[0], list(pair.reference.parameters())[1:])
        expected.append(nn.utils.get_total_norm(grads))
        pair.step(batch(number))
        norms.append(pair.step.grad_norm)
    torch.testing.assert_close(norms, expected, **pair.close)


def test_a_scaler_needs_an_optimizer():
    with pytest.raises(ValueError, match="needs an optimizer"):
        compilepath.compile_step(nn.Linear(1, 1), None, scaler=GradScaler("cpu"))
