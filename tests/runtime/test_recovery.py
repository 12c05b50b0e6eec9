"""A failure, the compiler's or the batch's, gives eager's answer and costs no later step."""

import pytest
import torch
from plain import Scorer, is_one_graph, sample, samples, scorers, squares
from support import Pair, graphs_compiled, slow_warnings
from torch.utils.flop_counter import FlopCounterMode

from compilepath._compat import compiler, lowering
from compilepath.compiler import rewrites

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")


def fail(*arguments, **keywords):
    raise RuntimeError("out of order")


def test_two_towers_that_only_a_diagonal_relates():
    class Towers(Scorer):
        def forward(self, users, items):
            return -(self.table(users) @ self.table(items).T).log_softmax(1).diagonal().mean()

    Pair(Towers).train([*samples(9, 12), lambda: (sample(5)[0], sample(8)[0]), lambda: (sample(8)[0], sample(5)[0])])


@pytest.mark.usefixtures("without_inductor")
def test_a_model_that_traces_only_for_sizes_from_two_up():
    scorers(lambda model, x, labels: (x[:256] @ x[:256].T).log_softmax(1).diagonal().mean()).train(samples(9, 1))


@pytest.mark.parametrize("route", ["step", "wrapper", "pipeline"])
@pytest.mark.parametrize(
    "stage", [(lowering, "_compile_fx_inner"), (compiler, "_compile_fx"), (rewrites, "join_slices")], ids=lambda s: s[1]
)
def test_a_failing_compiler_gives_eagers_result_and_says_so(stage, route, monkeypatch):
    monkeypatch.setattr(*stage, fail)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        messages = slow_warnings(lambda: scorers(route=route).train(samples(9, 12, 7)))
    assert messages and all("the compiler failed (RuntimeError: out of order)" in each for each in messages)


def picky(model, x, labels):
    if model.refuses:
        raise ValueError("this batch is corrupt")
    return torch.nn.functional.cross_entropy(x, labels)


@pytest.mark.parametrize("route", ["step", "wrapper"])
@pytest.mark.parametrize("earlier", [(), (9,)], ids=["first", "later"])
def test_a_batch_that_raises_gives_eagers_message_and_leaves_the_graph_whole(route, earlier):
    pair = scorers(picky, route, refuses=False).train(samples(*earlier))
    with pytest.raises(ValueError, match=r"^Expected input batch_size \(9\) to match target batch_size \(8\)"):
        pair.step(sample(9)[0], sample(8)[1])
    pair.model.refuses = True
    with pytest.raises(ValueError, match=r"^this batch is corrupt$"):
        pair.step(*sample(9))
    pair.model.refuses = False
    pair.train(samples(12, 7))
    assert is_one_graph(pair.step if route == "step" else pair.compiled, *sample(9))


def test_a_rare_graph_break_slows_only_its_own_steps():
    def logging(model, x, labels):
        if model.logs:
            torch._dynamo.graph_break()
        return squares(model, x, labels)

    pair = scorers(logging, logs=True)

    def train():
        for logs in (True, False, True, True, False):
            pair.model.logs = logs
            pair.train(samples(9))

    assert len(slow_warnings(train)) == 1
    compiled = graphs_compiled()
    assert is_one_graph(pair.step, *sample(7)) and graphs_compiled() == compiled


def test_one_step_under_a_dispatch_mode_leaves_the_later_ones_compiled():
    pair = scorers()
    with FlopCounterMode(display=False):
        assert slow_warnings(lambda: pair.train(samples(9)))
    pair.train(samples(7))
    assert is_one_graph(pair.step, *sample(9))
