"""Hooks under `compile_step`, which hands their backward pass to compiled autograd."""

import pytest
import torch
from support import (
    CLOSE,
    Pair,
    Ranker,
    batch,
    batches,
    by_row_and_dense,
    eager_window_step,
    graphs_compiled,
    one_table_in_backward,
    slow_warnings,
)
from torch import nn
from torch._dynamo.utils import counters

import compilepath

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")


class Deep(Ranker):
    """Its backward pass reads weights that the same graph then updates."""

    def __init__(self):
        super().__init__(head=nn.Sequential(nn.Linear(27, 8), nn.Tanh(), nn.Linear(8, 1)))
        self.seen = []


def halve(module, grads):
    return tuple(grad * 0.5 for grad in grads)


def names_in_one_call(step):
    with torch.profiler.profile() as profile:
        step(batch(0))
    return [event.name for event in profile.events()]


def test_hooks_that_only_compute_are_traced():
    pair = Pair(Deep)
    for model in pair.models:
        model.head[0].weight.register_hook(lambda grad, model=model: grad + 0.1 * model.head[2].weight.sum().detach())
        model.head[2].register_full_backward_pre_hook(halve)
    pair.train([*batches(4), lambda: batch(4, longest=0), lambda: batch(5, 300)])
    assert counters["compiled_autograd"]["captures"] == 1 and graphs_compiled() == 2
    names = names_in_one_call(pair.step)
    assert sum("CompiledFxGraph" in name for name in names) == 2
    assert not [name for name in names if "hook" in name or "Optimizer" in name]


def add_watching_hooks(model):
    def step_and_clear(parameter):
        parameter.data -= 0.3 * parameter.grad
        parameter.grad = None

    def negate(parameter):
        parameter.grad.neg_()

    model.head[0].weight.register_hook(model.seen.append)
    model.head[0].weight.register_hook(lambda grad: grad * len(model.seen) if grad.sum().item() > 0 else None)
    model.head[0].bias.register_post_accumulate_grad_hook(negate)
    model.head[2].weight.register_post_accumulate_grad_hook(step_and_clear)
    model.head[2].bias.register_hook(lambda grad: grad * 3)  # no optimizer has it
    model.head[1].register_full_backward_hook(lambda module, inputs, outputs: model.seen.append(inputs[0]))
    next(model.tables.parameters()).register_hook(lambda grad: grad.clamp(max=0.01))


def test_hooks_that_do_more_are_called_from_the_graph():
    def optimize(model):
        *tables, first, second, third, _ = model.parameters()
        return [torch.optim.SGD(tables, lr=0.1), torch.optim.SGD([first, second, third], lr=0.1, weight_decay=0.1)]

    pair = Pair(Deep, optimize)
    for model in pair.models:
        add_watching_hooks(model)
    pair.train(batches(5))
    torch.testing.assert_close(pair.model.seen, pair.reference.seen, **CLOSE)
    torch.testing.assert_close(pair.model.head[2].bias.grad, pair.reference.head[2].bias.grad, **CLOSE)
    assert len(pair.model.seen) == 10 and graphs_compiled() == 2


def test_a_hook_that_comes_and_goes_in_the_middle_of_an_accumulation_window():
    pair = Pair(one_table_in_backward, by_row_and_dense, accumulation_steps=3, max_grad_norm=0.05)
    bad = batch(0)
    bad.features.values()[0] = -1
    for number in range(9):
        if number == 2:
            hooks = [model.head.weight.register_hook(lambda grad: grad * 3) for model in pair.models]
        for hook in hooks if number == 4 else ():
            hook.remove()
        pair.step(batch(number))
        eager_window_step(pair, number, 3, 0.05)
        with pytest.raises(compilepath.InvalidBatchError):
            pair.step(bad)
        pair.check()
    assert sum("CompiledFxGraph" in name for name in names_in_one_call(pair.step)) == 1


def test_an_obstacle_that_only_the_backward_graph_finds():
    def build():
        model = Deep()
        model.head[2].register_full_backward_pre_hook(halve)
        model.head[0].bias.register_post_accumulate_grad_hook(
            lambda parameter: model.seen.append(parameter.grad.clone())
        )
        return model

    pair = Pair(build, lambda model: [torch.optim.SGD(model.parameters(), lr=0.1)], accumulation_steps=2)

    def train():
        for number in range(4):
            pair.step(batch(number))
            eager_window_step(pair, number, 2, None)

    (message,) = slow_warnings(train)
    assert "post-accumulate-grad hook" in message
    pair.check()
    torch.testing.assert_close(pair.model.seen, pair.reference.seen, **CLOSE)


def clamp_head(optimizer, *_):
    optimizer.param_groups[0]["params"][-1].data.clamp_(-0.01, 0.01)


SLOW_HOOKS = {
    "inner table": lambda model, _: model.tables.embedding_bags["table1"].register_forward_hook(lambda m, i, o: o * 2),
    "step": lambda _, optimizer: optimizer.register_step_post_hook(clamp_head),
}


@pytest.mark.parametrize("hook", SLOW_HOOKS)
def test_other_hooks_give_eagers_result_and_one_warning(hook):
    pair = Pair(one_table_in_backward).train(batches(2))
    for side in zip(pair.models, pair.optimizers):
        SLOW_HOOKS[hook](*side)
    (message,) = slow_warnings(lambda: pair.train(batches(2)))
    graphs = graphs_compiled()
    assert "hook" in message and not slow_warnings(lambda: pair.train(batches(3, 2)))
    assert graphs_compiled() == graphs


@pytest.mark.parametrize("compiler", [lambda graph: graph, torch.compile(backend="aot_eager")], ids=["eager", "traced"])
def test_the_wrapper_under_the_users_own_compiled_autograd(compiler):
    def optimize(model):
        return torch.optim.Adagrad(list(model.parameters())[1:], lr=0.1, eps=1e-3)

    pair = Pair(one_table_in_backward, optimize, route="wrapper")
    step = pair.step

    def captured_step(each):
        with torch._dynamo.compiled_autograd._enable(compiler):
            return step(each)

    pair.step = captured_step
    pair.train(batches(3))
    assert counters["compiled_autograd"]["captures"]
