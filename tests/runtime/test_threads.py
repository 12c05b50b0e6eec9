"""Steps in several threads, and signals that arrive during one."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from plain import sample, samples, scorers
from support import Pair, batch, loop_step

from compilepath import interrupts
from compilepath._compat import compiled_autograd
from compilepath.runtime.updater import Updater

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")


def test_threads_make_their_first_calls_together_by_any_route():
    pairs = [Pair(route=route) for route in ("step", "step", "pipeline", "pipeline")]
    together, seeds = threading.Barrier(len(pairs)), range(30)
    settings = torch._dynamo.config.get_config_copy(), torch.fx.experimental._config.get_config_copy()

    def train(pair):
        together.wait()
        for seed in seeds:
            pair.step(batch(seed))

    with ThreadPoolExecutor(len(pairs)) as pool:
        list(pool.map(train, pairs))
    for pair in pairs:
        for seed in seeds:
            loop_step(pair.reference, pair.reference_optimizer, batch(seed))
        pair.check()
    assert settings == (torch._dynamo.config.get_config_copy(), torch.fx.experimental._config.get_config_copy())


@pytest.mark.parametrize("place", ["inputs", "update", "commit"])
def test_an_interrupt_lands_after_the_step(place, monkeypatch):
    pair, original = scorers().train(samples(9)), getattr(Updater, place)

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Updater, place, interrupted)
        pair.step(*sample(7))
    assert torch.is_grad_enabled() and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    loop_step(pair.reference, pair.reference_optimizer, *sample(7))
    pair.train(samples(12))


def test_every_handler_runs_once_and_a_repeated_signal_gets_through(monkeypatch):
    seen = []
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append("saved"))
    try:
        with pytest.raises(KeyboardInterrupt), interrupts.deferred_interrupts():
            for number in (signal.SIGUSR1, signal.SIGINT, signal.SIGINT):
                with interrupts.deferred_interrupts():
                    signal.raise_signal(number)
            seen.append("finished")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert seen == ["finished", "saved"]

    monkeypatch.setattr(interrupts, "_PATIENCE_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt), interrupts.deferred_interrupts():
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the signal was held back")


def test_a_backward_pass_that_another_threads_capture_would_take_raises():
    weight = torch.ones(3, requires_grad=True)
    with compiled_autograd.capturing(), ThreadPoolExecutor(1) as pool:
        error = pool.submit(lambda: weight.square().sum().backward()).exception()
    assert "another thread" in str(error)
