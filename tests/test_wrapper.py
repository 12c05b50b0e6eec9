"""`compilepath.compile` and the backend, in the user's own loop."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
from support import CLOSE, Pair, Ranker, bag_tables, batch, batches, graphs_compiled, in_backward, jagged, loop_step
from torch import nn, optim

import compilepath

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")


def test_the_compiled_module_is_the_model_in_all_but_speed():
    model = Ranker()
    compiled = compilepath.compile(model)
    assert isinstance(compiled, Ranker) and compiled.head is model.head
    assert list(nn.Sequential(compiled).state_dict()) == list(nn.Sequential(model).state_dict())
    compiled.eval()
    assert not model.training
    with torch.inference_mode():
        expected = model(batch(0))
        assert graphs_compiled() == 0
        torch.testing.assert_close(compiled(batch(0)), expected)
        torch.testing.assert_close(compiled.forward(batch=batch(0)), expected)
        for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
            next(twin.tables.parameters()).zero_()
            torch.testing.assert_close(twin(batch(0)), compilepath.wrapper.eager_module(twin)(batch(0)))
            assert not torch.allclose(twin(batch(0))[1], expected[1])
    loop_step(compiled.train(), optim.SGD(compiled.parameters(), lr=0.1), batch(0))
    assert not torch.allclose(model(batch(0))[1], expected[1])


def test_as_a_decorator():
    class Model(Ranker):
        @compilepath.compile(fullgraph=True)
        def forward(self, batch):
            return super().forward(batch)

    @compilepath.compile
    def scores(model, batch):
        return model(batch)[1]

    model = Model()
    for seed in range(3):
        expected = Ranker.forward(model, batch(seed))
        torch.testing.assert_close(model(batch(seed)), expected)
        torch.testing.assert_close(scores(model, batch(seed)), expected[1])
    assert graphs_compiled() == 2


def each_side(pair):
    return zip((pair.compiled, pair.reference), pair.optimizers)


def test_two_calls_before_one_backward_make_one_update_and_autograd_grad_makes_none():
    pair = Pair(lambda: in_backward(Ranker(), optim.Adagrad, eps=1e-3), route="wrapper")
    for model, _ in each_side(pair):
        (model(batch(0))[0] + model(batch(1))[0]).backward()
        torch.autograd.grad(model(batch(2))[0], model.head.weight)
        first, second = model(batch(3))[0], model(batch(4))[0]
        first.backward()
        second.backward()
    pair.check()


def test_a_penalty_on_a_fused_table_outside_the_model_joins_its_update():
    pair = Pair(lambda: in_backward(Ranker(), optim.Adagrad, eps=1e-3), route="wrapper")
    for model, _ in each_side(pair):
        table = next(model.tables.parameters())
        for seed in range(2):
            (model(batch(seed))[0] + table.pow(2).sum()).backward()
        table.sum().backward()
    pair.check()


def test_gradients_of_tables_in_an_ordinary_optimizer_act_as_eagers():
    pair, seen = Pair(optimize=lambda model: optim.Adagrad(model.parameters(), eps=1e-3), route="wrapper"), []
    for model, optimizer in each_side(pair):
        table = next(model.tables.parameters())
        before = table.detach().clone()
        for seed in range(2):
            model(batch(seed))[0].backward()
        assert torch.equal(table, before)
        optimizer.step()
        observed = [copy.deepcopy(table.grad), torch.tensor(table.grad.numpy())]
        for set_to_none in (False, True):
            optimizer.zero_grad(set_to_none)
            model(batch(2))[0].backward()
            observed.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01))
            table.grad.data.mul_(2)
            optimizer.step()
        optimizer.zero_grad()
        optimizer.step(lambda model=model: model(batch(3))[0].backward())
        seen.append([*observed, torch.autograd.grad(model(batch(4))[0], table)[0] + 0])
    torch.testing.assert_close(*seen, **CLOSE)
    pair.check()


def test_sparse_modules_get_sparse_gradients():
    def build():
        model = Ranker()
        for bag in model.tables.embedding_bags.values():
            bag.sparse, bag.mode = True, "mean"
        return model

    pair = Pair(build, lambda model: optim.SGD(model.parameters(), lr=0.1, momentum=0.9), route="wrapper")
    for seed in range(3):
        for side in each_side(pair):
            loop_step(*side, batch(seed, variable=True))
    assert next(pair.model.parameters()).grad.is_sparse
    torch.testing.assert_close(pair.model.state_dict(), pair.reference.state_dict())


def test_an_in_backward_optimizer_with_no_rule_gives_eagers_result_and_one_warning():
    with pytest.warns(compilepath.SlowPathWarning, match="Adamax") as caught:
        Pair(lambda: in_backward(Ranker(), optim.Adamax, eps=1e-3), route="wrapper").train(batches())
    assert sum(each.category is compilepath.SlowPathWarning for each in caught) == 1


@pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")
def test_in_backward_adam_needs_no_slow_path(without_inductor):
    Pair(lambda: in_backward(Ranker(), optim.Adam, eps=1e-3), route="wrapper").train(batches())


def test_a_table_option_that_kernels_lack_runs_the_modules_own_forward():
    pair = Pair(route="wrapper").train(batches(1))
    for model in pair.models:
        model.tables.embedding_bags["table0"].max_norm = 0.1
    with pytest.warns(compilepath.SlowPathWarning, match="max_norm"):
        pair.train(batches(2))


@pytest.mark.usefixtures("without_inductor")
def test_distributed_data_parallel_sees_the_tables_gradients():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        pair = Pair(route="wrapper")
        parallel, reduced = nn.parallel.DistributedDataParallel(pair.compiled), []

        def count(state, bucket):
            reduced.append(bucket.buffer().numel())
            return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

        parallel.register_comm_hook(None, count)
        pair.step = lambda batch: loop_step(parallel, pair.optimizer, batch)
        pair.train(batches(3))
        assert sum(reduced) == 3 * sum(p.numel() for p in pair.model.parameters())
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("options", [{"dynamic": True, "options": {"kernels": "cpp"}}, {"mode": "reduce-overhead"}])
def test_backend_options(options):
    Pair(route="backend", fullgraph=True, **options).train(batches())
    assert graphs_compiled() <= 2


def test_the_backend_shares_a_graph_between_instances_and_compiles_a_bare_collection():
    for _ in range(3):
        tables = bag_tables()
        compiled = torch.compile(tables, backend="compilepath", fullgraph=True)
        torch.testing.assert_close(compiled(jagged(0)).to_dict(), tables(jagged(0)).to_dict())
    assert graphs_compiled() == 1


def test_other_backends_torchscript_and_fx_see_stock_torchrec():
    tables, features, graphs = bag_tables(), jagged(0), []
    expected = compilepath.compile(tables)(features).values()
    assert "_dynamo_weak_dynamic_indices" not in vars(features.values())

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph

    from torchrec.fx import symbolic_trace

    for other in (torch.compile(tables, backend=record), torch.jit.script(tables), symbolic_trace(tables)):
        torch.testing.assert_close(other(jagged(0)).values(), expected)
    assert "embedding_bag" in "".join(graphs) and "compilepath" not in "".join(graphs)


@pytest.mark.parametrize("route", ["step", "wrapper"])
def test_a_dropped_model_frees_its_tables(route):
    pair = Pair(route=route).train(batches(2))
    table = weakref.ref(next(pair.model.tables.parameters()))
    del pair
    torch.compiler.reset()
    for _ in range(2):
        gc.collect()
    assert table() is None


def test_the_core_works_without_torchrec_and_importing_changes_nothing():
    script = """
import sys, torch, torch._dynamo, torch._inductor.config
sys.modules["torchrec"] = sys.modules["fbgemm_gpu"] = None
settings = lambda: [module.get_config_copy() for module in (torch._dynamo.config, torch.fx.experimental._config)]
before = settings()
import compilepath
model = torch.nn.Linear(3, 1)
step = compilepath.compile_step(model, torch.optim.SGD(model.parameters(), lr=0.1))
assert step(torch.ones(1, 3)) > step(torch.ones(1, 3))
assert settings() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
