"""Ordinary code that torch's compiler alone would not keep in one graph."""

import random
import warnings

import numpy as np
import pytest
import torch
from support import Pair, graphs_compiled, loop_step, slow_warnings, training_state
from torch import nn
from torch.autograd import Variable
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from without_inductor import UNDER_INDUCTOR

import compilepath
from compilepath.compiler import assumptions

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")

ROWS, SIZES = 20, (9, 12, 7, 30)


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)


def ids(*shape):
    return torch.randint(ROWS, shape)


class Recurrent(nn.Module):
    def __init__(self, layer, carries=False):
        super().__init__()
        self.table, self.layer = nn.Embedding(ROWS, 6), layer()
        self.first = nn.Parameter(torch.randn(1, 1, 5)) if carries else None

    def forward(self, history):
        first = None if self.first is None else self.first.expand(-1, len(history), -1).contiguous()
        steps, last = self.layer(self.table(history), first)
        return steps[:, -1].square().mean() + sum(each.mean() for each in last)


LAYERS = {
    "gru": lambda: Recurrent(lambda: nn.GRU(6, 5, batch_first=True), carries=True),
    "lstm": lambda: Recurrent(lambda: nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True)),
    "projected": lambda: Recurrent(lambda: nn.LSTM(6, 5, 2, bias=False, proj_size=3)),
    "rnn": lambda: Recurrent(lambda: nn.RNN(6, 5, 2, nonlinearity="relu", dropout=1.0)),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("name", "route"), list(zip(LAYERS, ["step", "step", "wrapper", "pipeline"])))
def test_recurrent_layers_serve_every_size_and_length(name, route, request):
    if name in ("lstm", "rnn") and not UNDER_INDUCTOR:
        request.getfixturevalue("without_inductor")
    pair = Pair(LAYERS[name], adam, route).train([ids(size, 3 + size % 5) for size in SIZES])
    compiled = graphs_compiled()
    pair.train([ids(40, 50)])
    assert graphs_compiled() == compiled


class Histories(Recurrent):
    def __init__(self, layer, carries=False, sorted_by_length=False, total_length=None):
        super().__init__(layer, carries)
        self.sorted_by_length, self.total_length = sorted_by_length, total_length

    def forward(self, history, lengths):
        first = None if self.first is None else self.first * history[None, :, :1]
        packed = pack_padded_sequence(self.table(history), lengths, True, self.sorted_by_length)
        steps, last = self.layer(packed, first)
        steps, again = pad_packed_sequence(steps, True, 0.5, self.total_length)
        weights = history[:, :1] / again[:, None]
        loss = (steps.square().mean(1) * weights).mean() + sum((each * weights).mean() for each in last)
        return loss, steps.detach()


HISTORIES = {
    "gru": lambda: Histories(lambda: nn.GRU(6, 5, batch_first=True), carries=True, total_length=8),
    "lstm": lambda: Histories(lambda: nn.LSTM(6, 5, 2, bidirectional=True)),
    "sorted": lambda: Histories(lambda: nn.RNN(6, 5, 2, dropout=0.3), carries=False, sorted_by_length=True),
}


@pytest.mark.parametrize(("name", "route"), list(zip(HISTORIES, ["step", "wrapper", "step"])))
def test_packed_sequences_stay_in_the_graph(name, route, request):
    if name != "gru" and not UNDER_INDUCTOR:
        request.getfixturevalue("without_inductor")

    def batch(size, longest):
        lengths = torch.randint(1, longest + 1, (size,))
        return ids(size, 7), lengths.sort(descending=True)[0] if name == "sorted" else lengths

    pair = Pair(HISTORIES[name], adam, route).train([batch(9, 7)])
    compiled = graphs_compiled()
    pair.train([batch(12, 3), batch(30, 1), batch(5, 7)])
    assert graphs_compiled() == compiled
    for lengths, message in (([3, 2, 0], "from 1 to"), ([9, 2, 1], "from 1 to"), ([1, 2, 3], "decreasing")):
        if name == "sorted" or message != "decreasing":
            with pytest.raises(compilepath.InvalidBatchError, match=message):
                pair.step(ids(3, 7), torch.tensor(lengths))
    pair.check()


class Steps(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, steps):
        return self.layer(steps)[0]


def test_a_recurrent_layer_backward_twice_and_in_torchscript():
    model, history = LAYERS["lstm"](), ids(4, 3)
    loss, parameters = compilepath.compile(model)(history), list(model.layer.parameters())
    expected = torch.autograd.grad(model(history), parameters)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, parameters, retain_graph=True), expected)
    steps = torch.randn(4, 3, 6)
    torch.testing.assert_close(torch.jit.script(Steps(model.layer))(steps), model.layer(steps)[0])


class Propagated(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.table, self.values = nn.Embedding(ROWS, 8), torch.rand(60) / 4
        self.adjacency = torch.sparse_coo_tensor(ids(2, 60), self.values, (ROWS, ROWS), check_invariants=True)
        self.adjacency = self.adjacency.to_sparse_csr() if layout == "csr" else self.adjacency

    def forward(self, users, items):
        nodes = self.adjacency.to(users.device) @ torch.sparse.mm(self.adjacency, self.table.weight)
        return -F.logsigmoid((nodes[users] * nodes[items]).sum(1)).mean()


@pytest.mark.parametrize(("layout", "route"), [("coo", "step"), ("csr", "wrapper")])
def test_a_sparse_matrix_that_is_edited_and_replaced(layout, route):
    batches = [(ids(size), ids(size)) for size in SIZES]
    pair = Pair(lambda: Propagated(layout), adam, route).train(batches)
    for model in pair.models:
        model.values.mul_(2)
    pair.train(batches)
    pair.model.adjacency = pair.reference.adjacency = Propagated(layout).adjacency
    pair.train(batches)
    assert graphs_compiled() == 1


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.columns = nn.Embedding(ROWS, 4), (1, 4)

    def forward(self, packed):
        bounds = np.array(self.columns)
        return self.table(packed[:, bounds[0] : bounds[1] + 1].long()).square().mean()


@pytest.mark.parametrize("route", ["step", "wrapper"])
def test_numbers_that_pass_through_numpy(route, without_inductor):
    batches = [ids(size, 7).float() for size in SIZES]
    pair = Pair(Packed, adam, route).train(batches)
    assert graphs_compiled() == 1
    pair.model.columns = pair.reference.columns = (2, 3)
    pair.train(batches)


class Legacy(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(ROWS, 4)

    def forward(self, users):
        rows, start = self.table(Variable(users)), Variable(torch.ones(len(users), 4), requires_grad=False)
        return ((start + rows) * Variable(rows)).mean()


def test_the_legacy_variable_stays_in_the_graph(without_inductor):
    Pair(Legacy, adam).train([ids(size) for size in SIZES])
    assert graphs_compiled() == 1


class Branching(nn.Module):
    def __init__(self, chooses=lambda rows, marks: marks > 0):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(ROWS, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)
        self.chooses = chooses

    def forward(self, users, marks):
        everyone = self.norm(self.table(users))
        rows = everyone[self.chooses(everyone, marks)]
        if rows.size(0) == 1:
            return rows.sum() * 0.1
        return self.head(rows).sum() if len(rows) < 4 else rows.square().mean()


def marked(size, count):
    return ids(size), (torch.arange(size) < count).float()


@pytest.mark.parametrize("route", ["step", "pipeline"])
def test_each_branch_on_a_size_gets_a_graph(route, request):
    if route == "pipeline" and not UNDER_INDUCTOR:
        request.getfixturevalue("without_inductor")
    pair = Pair(Branching, adam, route).train([marked(9, count) for count in (1, 6, 2)])
    compiled = graphs_compiled()
    pair.train([marked(size, count) for size in SIZES for count in (5, 1, 3, 7)])
    assert graphs_compiled() == compiled


class Unpadding(Branching):
    def forward(self, history, lengths):
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
        rows, (others, _) = self.table(history), torch.ops.fbgemm.dense_to_jagged(self.table(history).tanh(), [offsets])
        rows = torch.ops.fbgemm.dense_to_jagged(rows, x_offsets=[offsets])[0]
        return rows.sum() if len(rows) == 1 else self.head(rows * others).mean()


def test_a_branch_on_the_number_of_unpadded_rows_is_assumed(without_inductor):
    pytest.importorskip("fbgemm_gpu")
    lengths = ([2, 0, 3], [0, 1, 0, 0], [1, 1, 3, 2, 2], [1, 0, 0])
    Pair(Unpadding, adam).train([(ids(len(each), 3), torch.tensor(each)) for each in lengths])
    assert graphs_compiled() == 2


@pytest.mark.filterwarnings("always::compilepath.SlowPathWarning")
@pytest.mark.parametrize(
    "chooses", [lambda rows, marks: rows[:, 0] > 0, lambda rows, marks: torch.rand_like(marks) > 0.5]
)
def test_a_size_that_may_come_out_differently_twice_is_not_assumed(chooses, without_inductor):
    pair = Pair(lambda: Branching(chooses), adam)
    assert "one graph" in slow_warnings(lambda: pair.train([marked(size, 3) for size in SIZES]))[0]


class Testing(nn.Module):
    """A second task, for the samples that have its label."""

    def __init__(self, test):
        super().__init__()
        self.table, self.head, self.test = nn.Embedding(ROWS, 4), nn.Linear(4, 1), test

    def forward(self, history, marks):
        rows = self.table(history)
        if self.test(marks):
            return rows.square().mean() + (self.head(rows).flatten(1).sum(1) * marks).sum() / marks.sum()
        return rows.square().mean()


def none_marked(marks):
    assert marks.numel() and (marks >= 0).all(), f"{len(marks)} marks"
    while not marks.any():
        return False
    return True


TESTS = {
    "any": lambda marks: marks.any(),
    "sum": lambda marks: marks.sum() > 0,
    "item": lambda marks: (marks > 0).sum().item() > 0,
    "bool": lambda marks: bool(marks.any()),
    "inside a call": none_marked,
}


@pytest.mark.parametrize("test", TESTS)
def test_a_test_on_the_batch_is_assumed_as_it_was_seen(test, request):
    if test == "bool" and torch.__version__ < "2.12":
        pytest.skip("torch 2.11 cannot trace bool(tensor) to ATen, so the step takes the slow route")
    if test != "sum":
        request.getfixturevalue("without_inductor")
    pair = Pair(lambda: Testing(TESTS[test]), adam).train([marked(size, 0) for size in SIZES])
    assert graphs_compiled() == 1
    pair.train([marked(size, count) for size in SIZES for count in (2, 0, 1)])
    assert graphs_compiled() == 2


def refuses_no_marks(marks):
    if not marks.any():
        raise ValueError("no marks")
    return True


def test_a_branch_that_raises_trains_nothing_and_keeps_the_graph(without_inductor):
    pair = Pair(lambda: Testing(refuses_no_marks), adam).train([marked(9, 2)])
    with pytest.raises(ValueError, match="no marks"):
        pair.step(*marked(9, 0))
    pair.train([marked(size, 2) for size in SIZES])


@pytest.mark.filterwarnings("always::compilepath.SlowPathWarning")
def test_tests_that_go_too_many_ways_take_the_slow_route(without_inductor, monkeypatch):
    monkeypatch.setattr(assumptions, "_MAX_GRAPHS", 1)  # for each of the two routes
    pair = Pair(lambda: Testing(lambda marks: (1 if marks[0] else 0) + (1 if marks[1] else 0)), adam)
    assert not slow_warnings(lambda: pair.train([marked(9, 0), marked(9, 1)]))
    assert slow_warnings(lambda: pair.train([marked(9, 2), marked(9, 0), marked(9, 2)]))


@pytest.mark.parametrize("test", ["any", "sum", "inside a call"])
def test_a_test_on_the_batch_does_not_split_the_graph_in_the_users_loop(test, request):
    if test != "sum":
        request.getfixturevalue("without_inductor")
    pair = Pair(lambda: Testing(TESTS[test]), adam, "wrapper").train([marked(size, 0) for size in SIZES])
    assert graphs_compiled() == 1
    pair.train([marked(size, count) for size in SIZES for count in (2, 0, 1)])
    assert graphs_compiled() == 2


def test_a_branch_on_the_number_of_unpadded_rows_in_the_users_loop(without_inductor):
    pytest.importorskip("fbgemm_gpu")
    lengths = ([2, 0, 3], [0, 1, 0, 0], [1, 1, 3, 2, 2], [1, 0, 0])
    Pair(Unpadding, adam, "wrapper").train([(ids(len(each), 3), torch.tensor(each)) for each in lengths])
    assert graphs_compiled() == 2


class BrokenThenTesting(Testing):
    def forward(self, history, marks):
        first = self.table(history).sin().mean()
        torch._dynamo.graph_break()
        return first + super().forward(history, marks)


@pytest.mark.filterwarnings("always::compilepath.SlowPathWarning")
@pytest.mark.parametrize("route", ["step", "wrapper"])
def test_a_break_does_not_make_a_test_on_the_batch_another(route, without_inductor):
    pair = Pair(lambda: BrokenThenTesting(TESTS["any"]), adam, route)
    slow_warnings(lambda: pair.train([marked(size, 2) for size in SIZES]))
    assert graphs_compiled() == 2
    pair.train([marked(size, count) for size in SIZES for count in (0, 1)])
    assert graphs_compiled() == 3


def test_tests_that_go_too_many_ways_split_the_graph_in_the_users_loop(without_inductor, monkeypatch):
    monkeypatch.setattr(assumptions, "_MAX_GRAPHS", 1)
    pair = Pair(lambda: Testing(lambda marks: (1 if marks[0] else 0) + (1 if marks[1] else 0) == 1), adam, "wrapper")
    pair.train([marked(9, count) for count in (0, 1, 2, 0, 2, 1)])
    assert torch._dynamo.utils.counters["graph_break"]


def test_a_branch_that_raises_in_the_users_loop_leaves_the_model_usable(without_inductor):
    pair = Pair(lambda: Testing(refuses_no_marks), adam, "wrapper").train([marked(9, 2)])
    with pytest.raises(ValueError, match="no marks"):
        pair.step(*marked(9, 0))
    pair.train([marked(size, 2) for size in SIZES])


def test_a_test_that_alone_is_in_its_frame_is_still_guarded(without_inductor):
    sign = compilepath.compile(lambda marks: "some" if marks else "none")
    assert [sign(torch.tensor(each)) for each in (1, 0, 2, 0)] == ["some", "none", "some", "none"]


def test_a_test_on_scores_does_not_run_the_model_twice(without_inductor):
    table = nn.Embedding(ROWS, 4)
    scores = compilepath.compile(lambda users: users + 1 if table(users).sum() > 0 else users - 1)
    with torch.no_grad():
        scores(ids(9))
    assert torch._dynamo.utils.counters["graph_break"]


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Embedding(ROWS, 4), nn.Embedding(ROWS, 4)

    def forward(self, history):
        samples = history.size(0)
        flat, turned = self.first(history).view(-1, 4), self.first(history).transpose(0, 1)
        torch._dynamo.graph_break()
        return (flat.view(samples, 3, 4) * self.second(history)).mean() + turned.square().mean()


def test_a_break_costs_no_recompile_and_no_dense_gradient(without_inductor, monkeypatch):
    monkeypatch.delattr(compilepath.optim.rows, "dense_gradients")
    Pair(Broken, adam, "wrapper").train([ids(size, 3) for size in SIZES])
    assert graphs_compiled() == 2


class Fields(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ROWS, dim, padding_idx=dim % 2 or None) for dim in (4, 1, 4, 3, 4, 4))
        self.tables[4].requires_grad_(False)

    def forward(self, packed):
        rows = [table(packed[:, index].long()) for index, table in enumerate(self.tables)]
        packed = packed.clone()
        again = self.tables[0](packed[:, 1].long())
        packed[:, 1] = 0
        later = self.tables[2](packed[:, 1].long())
        rows[3] *= 2
        return torch.cat([*rows[:5], again.type_as(rows[5]), later], 1).sin().mean(), rows[5]


def test_joined_lookups_leave_a_table_outside_the_loss_alone():
    pair = Pair(Fields, lambda model: torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, weight_decay=0.5))
    pair.train([ids(size, 6).float() for size in SIZES])
    before, bad = torch.utils._pytree.tree_map(torch.clone, training_state(pair.model, pair.optimizer)), ids(5, 6)
    bad[3, 2] = ROWS
    with pytest.raises(compilepath.InvalidBatchError, match=rf"has id {ROWS}, but its table 'tables.2'"):
        pair.step(bad.float())
    torch.testing.assert_close(training_state(pair.model, pair.optimizer), before, rtol=0, atol=0)


def test_many_fields_are_one_lookup(without_inductor, monkeypatch):
    class Many(nn.ModuleList):
        def forward(self, fields):
            return sum(table(fields[str(index)]) for index, table in enumerate(self)).square().mean()

    pools, pool = [], compilepath.embedding.launch.cpp.pool
    monkeypatch.setattr(compilepath.embedding.launch.cpp, "pool", lambda *given: pools.append(pool(*given)))
    pair = Pair(lambda: Many(nn.Embedding(ROWS, 4) for _ in range(9)), adam, "wrapper")
    pair.train([{str(index): ids(size) for index in range(9)} for size in SIZES])
    assert len(pools) == len(SIZES)


@pytest.mark.parametrize("route", ["step", "pipeline", "wrapper"])
def test_anomaly_detection_costs_no_graph_and_no_dense_gradient(route, without_inductor, monkeypatch, caplog):
    """Importing RecBole's sequential models turns it on."""
    monkeypatch.delattr(compilepath.optim.rows, "dense_gradients")
    with torch.autograd.set_detect_anomaly(True):
        Pair(Packed, adam, route).train([ids(size, 7).float() for size in SIZES])
    assert caplog.text.count("cannot look for NaNs") == (route != "wrapper")


class Unread(Packed):
    def __init__(self):
        super().__init__()
        self.unread = nn.Embedding(ROWS, 4)

    def forward(self, packed):
        self.unread(packed.long())
        return super().forward(packed) + self.unread.weight.square().sum()


def test_a_penalty_on_a_table_whose_lookup_is_never_read(without_inductor):
    Pair(Unread, adam).train([ids(size, 7).float() for size in SIZES])
    assert graphs_compiled() == 1


class Noisy(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.table, self.draw = nn.Embedding(ROWS, 4), draw

    def forward(self, items):
        rows = self.table(items[items > 0]) * self.draw()
        return (2 * rows if rows.size(0) == 1 else rows).sum()


@pytest.mark.parametrize(
    "draw", [lambda: random.randint(1, 100), lambda: torch.from_numpy(np.random.randint(1, 100, size=(1,)))]
)
def test_python_and_numpy_draw_eagers_numbers_also_when_a_graph_refuses(draw, without_inductor):
    pair, losses = Pair(lambda: Noisy(draw), adam), []
    for step in (pair.step, lambda items: loop_step(pair.reference, pair.reference_optimizer, items)):
        random.seed(0)
        np.random.seed(0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*outside the graph, because the forward pass")
            losses.append([step(torch.tensor(items)) for items in ([1, 2, 3], [0, 0, 1], [2, 3, 4, 5])])
    torch.testing.assert_close(*losses)
    pair.check()


class Weighed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(ROWS, 4)

    def forward(self, items, weights):
        return (self.table(items) * weights).square().mean()


@pytest.mark.parametrize(("shape", "route"), [((1,), "step"), ((1, 4), "wrapper"), ((1, 1), "pipeline")])
def test_an_argument_whose_first_size_is_one_broadcasts(shape, route, without_inductor):
    pair = Pair(Weighed, adam, route).train([(ids(5), torch.rand(shape))])
    compiled = graphs_compiled()
    pair.train([(ids(size), torch.rand(shape)) for size in SIZES])
    assert graphs_compiled() == compiled


SPELLINGS = {
    "masked_select": lambda rows, items: (
        torch.masked_select(rows, (items > 3)[..., None]).view(-1, 4) + torch.arange(4)
    ),
    "fill_diagonal": lambda rows, items: (rows[:, 0] @ rows[:, 1].T).fill_diagonal_(-9).softmax(1),
    "take_along_dim": lambda rows, items: rows.take_along_dim(items[..., None] % 3 - 1, dim=-2),
}


class Spelled(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.table, self.spelling = nn.Embedding(ROWS, 4), spelling

    def forward(self, items):
        return self.spelling(self.table(items), items).square().mean()


@pytest.mark.parametrize(("name", "route"), list(zip(SPELLINGS, ["step", "wrapper", "step"])))
def test_functions_whose_cpp_would_fix_the_batch_size(name, route):
    pair = Pair(lambda: Spelled(SPELLINGS[name]), adam, route).train([ids(9, 3), ids(14, 3)])
    compiled = graphs_compiled()
    pair.train([ids(size, 3) for size in SIZES])
    assert graphs_compiled() == compiled


class Unused(nn.Module):
    """As in DeepCTR's ONN: the penalty is on all tables, though the rows of one lead nowhere."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ROWS, 4) for _ in range(2))

    def forward(self, items):
        used, _ = (table(items).sum(1) for table in self.tables)
        return used.mean() + sum(table.weight.square().sum() for table in self.tables)


def test_a_table_that_only_a_penalty_trains_stays_in_the_graph(without_inductor):
    Pair(Unused, adam).train([ids(size) for size in SIZES])


def through_data(model, rows):
    model.count.data += 1
    return model.count > 2


def through_a_view_of_data(model, rows):
    model.count.data.view(1).add_(1)
    return model.count > 2


def by_a_norm(model, rows):
    model.norm(rows.detach().abs() + 3)
    return model.norm.running_mean.sum() > 3


def on_a_copy(model, rows):
    model.count += 1
    zero = torch.zeros(())
    zero.data.add_(model.count)
    return zero > 2


def assigned_to_data(model, rows):
    model.count.data = model.count + 1
    return model.count > 2


class WritesThenTests(nn.Module):
    def __init__(self, test):
        super().__init__()
        self.table, self.norm, self.test = nn.Embedding(ROWS, 4), nn.BatchNorm1d(4), test
        self.count = nn.Buffer(torch.zeros(()))

    def forward(self, users):
        rows = self.table(users)
        return rows.square().mean() if self.test(self, rows) else rows.sin().mean()


@pytest.mark.filterwarnings("always::compilepath.SlowPathWarning")
@pytest.mark.parametrize("route", ["step", "wrapper"])
@pytest.mark.parametrize("test", [through_data, through_a_view_of_data, by_a_norm, on_a_copy, assigned_to_data])
def test_a_test_sees_a_write_that_autograd_does_not_count(test, route, without_inductor):
    pair = Pair(lambda: WritesThenTests(test), adam, route)
    slow_warnings(lambda: pair.train([ids(size) for size in SIZES * 2]))


class WritesBetweenLookups(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.first, self.second, self.head, self.write = (
            nn.Embedding(ROWS, 4),
            nn.Embedding(ROWS, 4),
            nn.Linear(4, 4),
            write,
        )

    def forward(self, users):
        users = users.clone()
        first = self.first(users + 0)
        self.write(users, first)
        return self.head(first * self.second(users)).relu().mean()


@pytest.mark.parametrize(
    "write", [lambda users, rows: users.data.div_(2, rounding_mode="floor"), lambda users, rows: rows.data.mul_(2)]
)
def test_joined_lookups_see_a_write_through_data(write):
    Pair(lambda: WritesBetweenLookups(write), adam).train([ids(size) for size in SIZES])
