"""What lies only behind outputs that the loss does not use gets no gradient, so no optimizer moves it."""

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from fbgemm_models import split_tables
from support import Pair, bag_tables, graphs_compiled, jagged, slow_warnings
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.utils.checkpoint import checkpoint

ROWS = 50
TURNS = [(0, 1), (0,), (1,), (0,), (0,), (0, 1), (1,)]


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-4, weight_decay=0.1)


def ids(number):
    return torch.randint(ROWS, (5 + number,), generator=torch.Generator().manual_seed(number))


def take_turns(pair, batch=ids, turns=TURNS):
    for number, tasks in enumerate(turns):
        for model, optimizer in zip((pair.compiled, pair.reference), pair.optimizers):
            optimizer.zero_grad()
            outputs = model(batch(number))
            sum(outputs[task].square().mean() for task in tasks).backward()
        ours, eager = ({name: p.grad is None for name, p in model.named_parameters()} for model in pair.models)
        assert ours == eager
        for optimizer in pair.optimizers:
            optimizer.step()
        pair.check()


class Tasks(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.shared, self.clicks, self.buys = (nn.Embedding(ROWS, 8) for _ in range(3))
        self.click_head, self.buy_head, self.outputs = nn.Linear(8, 2), nn.Linear(8, 2), outputs

    def forward(self, ids):
        shared = self.shared(ids)
        return self.outputs(self, self.click_head(shared + self.clicks(ids)), self.buy_head(shared * self.buys(ids)))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def apart(model, click, buy):
    return click, buy


def views(model, click, buy):
    return click[:, 0], buy[:, 1], buy[:, 0], click.T


def chained(model, click, buy):
    return click, click.sigmoid() * buy


def detached(model, click, buy):
    return click + buy.detach(), buy


def written_through_a_view(model, click, buy):
    click[:, 0].add_(buy[:, 1])
    return click, buy


def assigned(model, click, buy):
    mixed = torch.zeros_like(click)
    mixed[:, 0], mixed[:, 1] = click[:, 0], buy[:, 0]
    return mixed, buy


def custom_function(model, click, buy):
    return click + Reversed.apply(buy), buy


def checkpointed(model, click, buy):
    return checkpoint(lambda each: each.sin() * model.buy_head.bias, click, use_reentrant=False), buy


def penalised(model, click, buy):
    return click + 0.01 * model.clicks.weight.square().sum(), buy + 0.01 * model.buys.weight.square().sum()


def broken(model, click, buy):
    torch._dynamo.graph_break()
    click = click.tanh() * model.click_head.bias
    torch._dynamo.graph_break()
    return click.sin(), buy.cos()


@pytest.mark.parametrize(
    "outputs",
    [
        apart,
        views,
        chained,
        detached,
        written_through_a_view,
        assigned,
        custom_function,
        checkpointed,
        penalised,
        broken,
    ],
)
def test_tasks_take_turns(outputs):
    pair = Pair(lambda: Tasks(outputs), adamw, "wrapper")
    assert not slow_warnings(lambda: take_turns(pair))
    assert outputs is broken or graphs_compiled() == 1


def test_tasks_take_turns_under_the_backend_alone():
    take_turns(Pair(lambda: Tasks(apart), adamw, "backend"))


def test_an_unused_output_of_a_step_that_breaks_moves_nothing():
    def first_task(model, click, buy):
        torch._dynamo.graph_break()
        return click.square().mean(), buy

    pair = Pair(lambda: Tasks(first_task), adamw)
    slow_warnings(lambda: pair.train(map(ids, range(4))))
    assert pair.model.buy_head.weight not in pair.optimizer.state


def test_a_table_keeps_the_gradient_of_another_call():
    pair = Pair(lambda: Tasks(penalised), adamw, "wrapper")
    for number in range(3):
        for model, optimizer in zip((pair.compiled, pair.reference), pair.optimizers):
            optimizer.zero_grad()
            (model(ids(number))[0].sum() + model(ids(number + 1))[1].sum()).backward()
            optimizer.step()
    pair.check()


def test_each_backward_pass_over_one_forward_pass_has_its_own_unused_outputs():
    pair = Pair(lambda: Tasks(penalised), adamw, "wrapper")
    outputs = pair.compiled(ids(0)), pair.reference(ids(0))
    for tasks in TURNS:
        for each, optimizer in zip(outputs, pair.optimizers):
            optimizer.zero_grad()
            sum(each[task].sum() for task in tasks).backward(retain_graph=True)
        torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in pair.models))


def test_a_table_with_an_optimizer_in_backward_waits_for_its_turn():
    def build():
        model = Tasks(apart)
        tables = [model.clicks.weight, model.buys.weight]
        _apply_optimizer_in_backward(torch.optim.Adam, tables, {"lr": 0.05, "eps": 1e-4})
        return model

    take_turns(Pair(build, adamw, "wrapper"))


class Collections(nn.Module):
    """The second output also reads a table of the first, directly."""

    def __init__(self):
        super().__init__()
        self.clicks, self.buys = bag_tables(), bag_tables()

    def forward(self, features):
        return self.clicks(features).values(), self.buys(features).values() + next(self.clicks.parameters()).sum()


@pytest.mark.parametrize("is_in_backward", [False, True])
def test_collections_take_turns(is_in_backward):
    def build():
        model = Collections()
        if is_in_backward:
            _apply_optimizer_in_backward(torch.optim.Adam, model.buys.parameters(), {"lr": 0.05, "eps": 1e-4})
        return model

    take_turns(Pair(build, adamw, "wrapper"), jagged)


def test_a_built_in_optimizer_waits_for_its_turn():
    class BuiltIn(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = split_tables(weight_decay=0.5, weight_decay_mode=WeightDecayMode.L2)
            self.gain = nn.Parameter(torch.ones(()))

        def forward(self, ids):
            return self.gain * ids, self.tables(ids[:3] % 4, torch.arange(4))

    pair = Pair(BuiltIn, adamw, "wrapper")
    take_turns(pair)
    torch.testing.assert_close(*(model.tables.split_embedding_weights() for model in pair.models))


def test_tasks_take_turns_under_ddp(tmp_path):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        pair = Pair(lambda: Tasks(apart), adamw, "wrapper")
        pair.compiled, pair.reference = (
            nn.parallel.DistributedDataParallel(each, find_unused_parameters=True)
            for each in (pair.compiled, pair.reference)
        )
        take_turns(pair)
    finally:
        dist.destroy_process_group()


def test_a_hook_is_not_called_with_none_and_the_zero_gradient_is_reported():
    pair, seen = Pair(lambda: Tasks(apart), adamw, "wrapper"), []
    pair.model.buys.weight.register_hook(lambda grad: seen.append(float(grad.abs().sum())))
    with pytest.warns(UserWarning, match="zero gradient where eager gives none"):
        pair.compiled(ids(0))[0].sum().backward()
    assert seen == [0.0] and pair.model.buy_head.weight.grad is None


def test_no_gradient_is_lost_where_the_paths_are_hidden():
    def chosen(model, click, buy):
        return torch.cond(click.sum() > -1e9, lambda a, b: a * b, lambda a, b: a + b, (click, buy)), buy

    take_turns(Pair(lambda: Tasks(chosen), adamw, "wrapper"), turns=[(0,)] * 3)
