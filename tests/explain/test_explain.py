"""What `explain` reports, and that it leaves everything as it was."""

import copy
import json
import logging
import random

import pytest
import sympy
import torch
from export_models import Net, sequences
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from support import ROWS, Ranker, bag_tables, batch, graphs_compiled, in_backward, jagged, plain_sgd, training_state
from torch import nn
from torchrec import EmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.modules.mc_modules import LFU_EvictionPolicy, MCHManagedCollisionModule
from torchrec.optim import RowWiseAdagrad

import compilepath
from compilepath import explain
from compilepath.explain.symbols import simplified


def routes(report):
    return {table.name.rpartition(".")[2]: (table.kernel, table.update) for table in report.tables}


def test_a_sound_model_has_one_graph_and_three_symbols():
    model = in_backward(Ranker(), RowWiseAdagrad)
    batches = [batch(seed, variable=True) for seed in range(3)]
    report = explain(compilepath.compile(model), iter(batches), torch.optim.Adam(model.head.parameters()))
    (graph,) = report.graphs
    assert {symbol.name: symbol.example for symbol in graph.symbols} == {
        "batch": 4,
        "bags[features]": len(batches[0].features.lengths()),
        "ids[features]": len(batches[0].features.values()),
    }
    assert not (report.breaks or report.recompiles or report.fallbacks)
    assert set(routes(report).values()) == {("cpp", "rows")}
    assert str(report).startswith("3 batches: 1 graph, 0 breaks, 0 recompiles, 0 fallbacks")
    assert "rows in place, by in-backward RowWiseAdagrad" in str(report)
    assert json.loads(json.dumps(report.as_dict()))["tables"][0]["rows"] == ROWS


def test_each_table_has_its_route_and_a_dense_gradient_its_cost():
    def run(net, features, ids):
        pooled = net.tables(features).values().sum() + net.tables.embedding_bags["table1"].weight.sum()
        return pooled + net.plain(ids).sum() + net.frozen(ids).sum() + net.own[ids].sum()

    frozen, own = nn.Embedding(9, 2).requires_grad_(False), nn.Parameter(torch.ones(9, 2))
    model = Net(run, tables=bag_tables(), plain=nn.Embedding(9, 2, sparse=True), frozen=frozen, own=own)
    by_row, direct, adam = model.tables.parameters()
    optimizers = [torch.optim.SGD([by_row, direct, own, model.plain.weight], lr=0.1), torch.optim.Adam([adam])]
    report = explain(model, (jagged(0), torch.arange(6)), optimizers)
    assert routes(report) == {
        "table0": ("cpp", "rows"),
        "table1": ("cpp", "dense"),
        "table2": ("cpp", "rows"),
        "plain": ("cpp", "rows"),
        "frozen": ("cpp", "frozen"),
        "own": ("torch", "dense"),
    }
    _, direct_table, adam_table = (table for table in report.tables if "table" in table.name)
    assert "reads it directly" in direct_table.detail and "rows that still move" in adam_table.detail
    assert (direct_table.dense_gradient_bytes, direct_table.dense_traffic_bytes) == (direct.nbytes, 4 * direct.nbytes)
    assert "1.3 kB of gradient" in str(report)
    assert not optimizers[1].state


def test_a_sparse_table_that_is_tied_to_the_output_has_a_dense_gradient():
    model = Net(lambda net, ids: (net.words(ids) @ net.words.weight.T).sum(), words=nn.Embedding(9, 2, sparse=True))
    (table,) = explain(model, torch.arange(6), plain_sgd(model)).tables
    assert table.update == "dense" and "reads it directly" in table.detail


def test_fbgemm_tables_name_their_kernels():
    def tables(optimizer):
        specs = [(9, 4, EmbeddingLocation.HOST, ComputeDevice.CPU)]
        return SplitTableBatchedEmbeddingBagsCodegen(specs, optimizer=optimizer, weight_decay=0.0)

    model = Net(lambda net, *args: net.fused(*args).sum(), fused=tables(OptimType.EXACT_ROWWISE_ADAGRAD))
    before = copy.deepcopy(model.state_dict())
    for kernels, used in (("auto", "cpp"), ("fbgemm", "fbgemm")):
        (table,) = explain(model, (torch.arange(6), torch.tensor([0, 2, 3, 6])), kernels=kernels).tables
        assert (table.name.partition("[")[0], table.kernel, table.update) == ("fused", used, "rows")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    collection = FusedEmbeddingBagCollection(bag_tables().embedding_bag_configs(), torch.optim.SGD, {"lr": 0.1})
    assert list(routes(explain(collection, jagged(0)))) == ["table0", "table1", "table2"]


def test_a_size_read_from_the_data_is_named_after_its_feature():
    model = Net(lambda net, features: net.tables(features)["c"].values().sum(), tables=sequences())
    (graph,) = explain(model, jagged(0, rows=20)).graphs
    assert [(symbol.name, symbol.example) for symbol in graph.symbols if symbol.example is None] == [("ids[c]", None)]


def test_breaks_have_the_users_line_and_a_remedy():
    class Noisy(nn.Linear):
        def forward(self, x):
            if self.weight.sum() > 0:
                x = x * 2
            print("scored")
            return super().forward(x)

    model = nn.Sequential(Noisy(2, 1))
    branch, printing = explain(model, [torch.ones(3, 2)] * 2, plain_sgd(model)).breaks
    assert "test_explain.py" in branch.where and branch.where.endswith("if self.weight.sum() > 0:")
    assert "torch.where" in branch.remedy
    assert printing.where.endswith('print("scored")') and "outside the model" in printing.remedy


def test_a_break_does_not_make_a_read_of_the_batch_another():
    class Noisy(nn.Linear):
        def forward(self, x):
            if x.count_nonzero().item() > 0:
                x = x * 2
            print("scored")
            return super().forward(x)

    model = nn.Sequential(Noisy(2, 1))
    (only,) = explain(model, [torch.ones(3, 2)] * 2, plain_sgd(model)).breaks
    assert only.where.endswith('print("scored")')


def test_the_other_branch_of_a_test_on_the_batch_is_a_recompile_and_no_break():
    report = explain(Net(lambda net, x: x * 2 if x.sum() > 0 else x + 1), [torch.ones(3), -torch.ones(4)])
    (other,) = report.recompiles
    assert not report.breaks and "test on the batch" in other.reason and "each branch" in other.remedy


def test_recompiles_have_their_batch_line_and_remedy():
    def run(net, x, scale):
        if 2 * x.size(0) > 9:
            x = x + 1
        return x * len(scale)

    batches = [(torch.ones(3), "a"), (torch.ones(4), "a"), (torch.ones(7), "a"), (torch.ones(8).double(), "a")]
    report = explain(Net(run), [*batches, (torch.ones(9).double(), "ab")])
    branch, dtype, value = report.recompiles
    assert (branch.batch, dtype.batch, value.batch) == (2, 3, 4)
    assert branch.reason == "2*batch <= 9 no longer holds" and branch.where.endswith("if 2 * x.size(0) > 9:")
    assert "branches on a size" in branch.remedy and "one type" in dtype.remedy and "Python value" in value.remedy
    assert [graph.guards[0].condition for graph in report.graphs[:2]] == ["batch <= 4", "batch >= 5"]


def test_guards_are_solved_and_those_implied_are_dropped():
    batch, ids = sympy.symbols("batch ids", integer=True)
    guards = [sympy.Ne(8 * batch, 8), 3 * batch > 4, batch >= 0, -2 * batch > -21, batch < 99, 2 * ids >= 2 * batch]
    conditions = [guard.condition for guard in simplified((test, "") for test in guards)]
    assert conditions == ["batch >= 2", "batch <= 10", "batch <= ids"]


def test_subclasses_strangers_and_customised_tables_are_reported():
    class Doubled(EmbeddingBagCollection):
        def forward(self, features):
            return super().forward(features).values() * 2

    def run(net, features):
        return net.doubled(features).sum() + net.padded(features).values().sum()

    doubled, padded = Doubled(bag_tables().embedding_bag_configs()), bag_tables()
    padded.embedding_bags["table1"].register_forward_hook(lambda *_: None)
    stranger = MCHManagedCollisionModule(ROWS, torch.device("cpu"), LFU_EvictionPolicy(), 1)
    model = Net(run, doubled=doubled, padded=padded, stranger=stranger, head=nn.Linear(1, 1))
    report = explain(model, jagged(0), torch.optim.Adafactor(model.parameters()))
    reasons = {fallback.subject: fallback.reason for fallback in report.fallbacks}
    assert reasons.keys() == {"doubled", "padded", "stranger", "step"}
    assert "overrides EmbeddingBagCollection.forward" in reasons["doubled"]
    assert "'table1' has a module hook" in reasons["padded"] and "no adapter" in reasons["stranger"]
    assert "Adafactor" in reasons["step"]
    assert [table.kernel for table in report.tables] == ["cpp"] * 3 + ["torch"] * 3
    (only,) = report.breaks
    assert "net.padded(features)" in only.where


class Restless(Ranker):
    def __init__(self):
        super().__init__(head=nn.Sequential(nn.Linear(27, 2), nn.BatchNorm1d(2), nn.Dropout()))
        self.normed, self.seen = nn.Embedding(4, 2, max_norm=0.1), []
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, batch):
        self.calls = self.calls + random.random()
        self.seen.append(self.normed(torch.arange(4)).detach())
        batch.dense.mul_(2)
        return super().forward(batch)


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_changes(fails):
    model, given = in_backward(Restless(), torch.optim.Adagrad), batch(0)
    optimizer = torch.optim.Adam(model.head.parameters())
    model.head[0].bias.grad = grad = torch.ones(2)
    before = copy.deepcopy((training_state(model, optimizer), given.dense, torch.get_rng_state()))
    python_state, calls, fields = random.getstate(), model.calls, dict(vars(given.features))
    if fails:
        with pytest.raises(compilepath.InvalidBatchError):
            explain(model, [given, batch(0, rows=1000)], optimizer)
    else:
        assert explain(model, [given], optimizer).graphs
    torch.testing.assert_close((training_state(model, optimizer), given.dense, torch.get_rng_state()), before)
    assert random.getstate() == python_state and vars(given.features).keys() == fields.keys()
    assert model.calls is calls and model.head[0].bias.grad is grad and not model.seen and model.training


def test_the_users_graphs_and_history_of_sizes_are_left_alone():
    class Broken(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x * 2

    model, graphs = Broken(), []
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(inputs) or graph)
    compiled(torch.ones(3, 2))
    counted = graphs_compiled()
    batches = [torch.ones(3, 4), torch.ones(3, 5)]
    first = explain(model, batches)
    assert first == explain(model, batches) and [each.batch for each in first.recompiles] == [1]
    compiled(torch.ones(3, 2))
    assert len(graphs) == 1 and graphs_compiled() == counted
    compiled(torch.ones(3, 2).double())
    assert len(graphs[1]) == 1  # no size became a symbol


def test_the_logging_switch_shows_generated_kernels(caplog):
    with caplog.at_level(logging.DEBUG, logger="compilepath.code"):
        explain(bag_tables(widths=(13,)), jagged(0))  # a width that no other test has loaded
    assert 'extern "C"' in caplog.text


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="empty"):
        explain(Ranker(), [])
    with pytest.raises(TypeError, match="optimizer"):
        explain(Ranker(), batch(0), ["adam"])
    with pytest.raises(ValueError, match="call it once"):
        explain(nn.LazyLinear(2), torch.ones(3, 2))


@pytest.mark.usefixtures("without_inductor")
def test_the_log_and_the_report_agree_on_dense_gradients(caplog):
    def run(net, ids):
        direct = (net.tied(ids) @ net.tied.weight.T).sum() + net.decayed.weight.abs().sum()
        return direct + net.decayed(ids).sum() + net.by_row(ids).sum()

    model = Net(run, tied=nn.Embedding(500, 8), decayed=nn.Embedding(250, 8), by_row=nn.Embedding(90, 8))
    groups = [{"params": [model.tied.weight, model.by_row.weight]}, {"params": model.decayed.weight, "weight_decay": 1}]
    optimizer = torch.optim.SGD(groups, lr=0.1)
    dense = [table for table in explain(model, torch.arange(6), optimizer).tables if table.update == "dense"]
    compilepath.compile_step(model, optimizer)(torch.arange(6))
    assert sum(table.dense_gradient_bytes for table in dense) == 24_000 and "24.0 kB of tables" in caplog.text
    assert all(table.detail.partition("because ")[2] in caplog.text for table in dense)
