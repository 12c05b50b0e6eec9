"""Tables under optimizers that also move the rows outside a batch."""

import copy
import io
import itertools
import pickle
import threading

import pytest
import torch
from support import Pair, loop_step, training_state
from torch import nn, optim

import compilepath
from compilepath._compat.tripwire import Tripwire
from compilepath.embedding.launch import cpp
from compilepath.kernels import clock
from compilepath.optim import resting

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")

ROWS, DIMS = 301, (16, 1, 10, 40)
TIGHT = {"rtol": 2e-4, "atol": 1e-6}
OPTIMIZERS = {
    "adam": lambda p: optim.Adam(p, 0.01),
    "adamw": lambda p: optim.AdamW(p, 0.01, weight_decay=0.1, amsgrad=True),
    "adam-l2": lambda p: optim.Adam(p, 0.01, weight_decay=0.1, eps=1e-3, maximize=True),
    "adam that never rests": lambda p: optim.Adam(p, 1e-3, betas=(0.9, 0.8), eps=1e-3),
    "momentum": lambda p: optim.SGD(p, 0.05, momentum=0.8, dampening=0.3),
    "nesterov": lambda p: optim.SGD(p, 0.05, momentum=0.8, nesterov=True),
    "decay": lambda p: optim.SGD(p, 0.05, weight_decay=0.01),
    "adagrad-l2": lambda p: optim.Adagrad(p, 0.05, weight_decay=0.01, eps=1e-3),
    "rmsprop": lambda p: optim.RMSprop(p, 0.01, eps=1e-3),
    "centered": lambda p: optim.RMSprop(p, 0.001, momentum=0.7, centered=True, eps=1e-3),
}


class Tables(nn.Module):
    """Its gradients do not depend on its weights, so rounding does not feed on itself over a long run."""

    def __init__(self, penalty=None, dims=DIMS):
        super().__init__()
        self.tables, self.penalty = nn.ModuleList(nn.Embedding(ROWS, dim) for dim in dims), penalty

    def forward(self, ids, targets):
        loss = sum((table(ids) * targets[:, : table.embedding_dim]).sum() for table in self.tables) / len(ids)
        return loss if self.penalty is None else loss + sum(self.penalty(table.weight) for table in self.tables)


def draw(step, absent=False):
    """With `absent`, two thirds of the rows are away."""
    generator, size = torch.Generator().manual_seed(step), 4 + step % 3
    ids = torch.randint(ROWS // 3 if absent else ROWS, (size,), generator=generator)
    return ROWS - 1 - ids, torch.randn(size, max(DIMS), generator=generator)


def pair_of(name="adam", route="step", build=Tables, **options):
    return Pair(build, lambda model: OPTIMIZERS[name](model.parameters()), route, TIGHT, **options)


def train(pair, steps, absent=False, max_norm=None, after=lambda: None):
    """Compares the weights alone, as reading the state would wake every row."""
    for step in steps:
        loss = pair.step(*draw(step, absent))
        pair.reference_optimizer.zero_grad()
        expected = pair.reference(*draw(step, absent))
        expected.backward()
        if max_norm:
            nn.utils.clip_grad_norm_(pair.reference.parameters(), max_norm)
        pair.reference_optimizer.step()
        after()
        if step < 5 or step % 25 == 0:
            torch.testing.assert_close(loss, expected, rtol=1e-3, atol=1e-3, equal_nan=True)
            torch.testing.assert_close(pair.model.state_dict(), pair.reference.state_dict(), rtol=2e-4, atol=2e-5)
    return pair


def check(pair):
    ours, eager = (training_state(*side) for side in zip(pair.models, pair.optimizers))
    torch.testing.assert_close(ours[0], eager[0], rtol=2e-4, atol=2e-5, equal_nan=True)
    torch.testing.assert_close(ours[1], eager[1], **TIGHT, equal_nan=True)


def moving_share(pair):
    state = pair.optimizer.state[pair.model.tables[0].weight]["exp_avg"]
    records = (each for rows in resting._known.values() for each in zip(rows._states, rows.records))
    (moving,) = (moving for states, (_, _, moving, _) in records if states[0] is state)
    return sum((word % 2**64).bit_count() for word in moving[:4].tolist()) / 256


@pytest.fixture(autouse=True)
def no_dense_gradient(monkeypatch, request):
    if "dense" not in request.node.name:
        monkeypatch.delattr(compilepath.optim.rows, "dense_gradients")


@pytest.mark.parametrize("route", ["step", "wrapper"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_rows_that_leave_and_return(name, route, without_inductor):
    pair = train(pair_of(name, route), range(30))
    check(train(train(pair, range(30, 230), absent=True), range(230, 260)))


@pytest.fixture
def small_tasks(monkeypatch):
    """These tables then have several packs, some of which overflow, and a last task without one."""
    monkeypatch.setattr(clock, "TASK_LINES", 64)
    monkeypatch.setattr(clock, "PACKED_LINES", 15)
    cpp._sweep_kernel.cache_clear()
    yield
    cpp._sweep_kernel.cache_clear()


@pytest.mark.parametrize("name", ["adam", "adamw", "momentum", "decay"])
def test_packed_rows_leave_and_return(name, small_tasks, without_inductor):
    pair = train(train(pair_of(name), range(30)), range(30, 230), absent=True)
    counts = {count for rows in resting._known.values() for *_, packs in rows.records for count in packs[:, 0].tolist()}
    assert name == "decay" or {0, clock.PACKED_LINES} <= counts
    check(train(pair, range(230, 260)))
    check(train(pair, range(260, 280)))  # reading the state has emptied the packs


def test_two_thousand_steps_with_a_schedule_clipping_and_a_checkpoint(monkeypatch):
    monkeypatch.setattr(resting, "_MAX_STEPS", 700)
    pair = pair_of(max_grad_norm=3.0)
    schedules = [optim.lr_scheduler.OneCycleLR(each, 0.01, total_steps=2100) for each in pair.optimizers]
    options = {"max_norm": 3.0, "after": lambda: [schedule.step() for schedule in schedules]}
    train(train(pair, range(100), **options), range(100, 1000), absent=True, **options)
    assert moving_share(pair) < 0.25

    torch.save([pair.model.state_dict(), pair.optimizer.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    pair.model.load_state_dict(weights)
    pair.optimizer.load_state_dict(state)
    train(pair, range(1000, 1900), absent=True, **options)
    assert moving_share(pair) < 0.25
    check(train(pair, range(1900, 2000), **options))


def test_a_rate_that_rises_from_zero_moves_rows_that_had_stopped(without_inductor):
    pair = pair_of()
    for first, rate in ((0, 0.0), (20, 1e-12), (40, 0.1)):
        for optimizer in pair.optimizers:
            optimizer.param_groups[0]["lr"] = rate
        train(pair, range(first, first + 20), absent=first > 0)
    check(pair)


READERS = {
    "operator": lambda state: state + 0,
    "list": lambda state: torch.stack([state])[0],
    "constructor": lambda state: torch.tensor(state),
    "conversion": lambda state: torch.as_tensor(state, dtype=torch.float64).float(),
    "numpy": lambda state: torch.tensor(state.numpy()),
    "deepcopy": copy.deepcopy,
    "pickle": lambda state: pickle.loads(pickle.dumps(state)),
    "data": lambda state: state.data.clone(),
    "compiled": lambda state: torch.compile(lambda x: x * 1, backend="eager")(state),
    "compiled again": lambda state: torch.compile(lambda x: x * 1, backend="aot_eager")(state),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_whatever_reads_the_state_sees_eagers(without_inductor):
    pair = train(pair_of(), range(20))
    ours, eager = (each.state[model.tables[0].weight]["exp_avg"] for model, each in zip(pair.models, pair.optimizers))
    for name, read in READERS.items():
        train(pair, range(20, 24), absent=True)
        assert type(ours) is not torch.Tensor, name
        seen = read(ours)
        assert type(seen) is torch.Tensor and not vars(seen), name
        torch.testing.assert_close(seen, eager, **TIGHT)


def test_a_view_of_the_state_stays_current_and_writes_are_followed(without_inductor, caplog):
    pair = train(pair_of(), range(20))
    states = [each.state[model.tables[0].weight]["exp_avg"] for model, each in zip(pair.models, pair.optimizers)]
    ours, eager = (state[:50].numpy() for state in states)
    train(pair, range(20, 30), absent=True)
    torch.testing.assert_close(ours, eager, **TIGHT)
    assert "has a view" in caplog.text
    del ours
    train(pair, range(30, 250), absent=True)
    for state in states:
        state.add_(1e-3)
    check(train(pair, range(250, 260), absent=True))


def test_an_eager_step_between_compiled_ones_with_dense_gradients(without_inductor):
    pair = train(pair_of(), range(20))
    for side in zip(pair.models, pair.optimizers):
        loop_step(*side, *draw(99))
    check(train(pair, range(20, 30)))


def test_a_thread_that_reads_the_state_changes_nothing(without_inductor):
    pair, done = train(pair_of(), range(3)), threading.Event()
    state = pair.optimizer.state[pair.model.tables[0].weight]["exp_avg"]

    def read():
        while not done.wait(0.001):
            state.sum()

    (reader := threading.Thread(target=read)).start()
    try:
        train(pair, range(3, 200))
    finally:
        done.set()
        reader.join()
    check(pair)


@pytest.mark.parametrize("kernels", ["cpp", "triton"])
def test_a_norm_that_is_nan_spoils_resting_rows_as_in_eager(kernels, without_inductor):
    pair = pair_of(build=lambda: Tables(dims=(10,)), max_grad_norm=1.0, kernels=kernels)
    train(pair, range(3), max_norm=1.0)
    ids, targets = draw(5)
    pair.step(ids, targets * torch.nan)
    assert all(table.isnan().all() for table in pair.model.parameters())


PENALTIES = {
    "square": lambda w: 0.01 * w.square().sum(),
    "scaled inside": lambda w: torch.sum(0.01 * torch.square(w)),
    "product and mean": lambda w: (w * w).mean() + (w**2).sum() / 100,
    "norm": lambda w: w.norm(2) * 0.1 + torch.norm(w, p=2) ** 2 * 0.01 + torch.linalg.norm(w) / 7,
}


@pytest.mark.parametrize(("penalty", "name"), list(zip(PENALTIES, ["adam", "momentum", "adamw", "decay"])))
@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_a_penalty_on_whole_tables(penalty, name, max_norm):
    pair = pair_of(name, build=lambda: Tables(PENALTIES[penalty], (1, 10)), max_grad_norm=max_norm)
    check(train(pair, range(12), max_norm=max_norm))
    report = compilepath.explain(pair.model, draw(0), pair.optimizer)
    assert [table.update for table in report.tables] == ["rows"] * 2


@pytest.mark.parametrize(
    "penalty",
    [
        lambda w: w.norm(1) / 100,
        lambda w: torch.linalg.norm(w, 2),
        lambda w: w.square().sum(1).max(),
        lambda w: w.norm(2, 1).mean(),
    ],
)
def test_other_penalties_get_a_dense_gradient(penalty, without_inductor):
    check(train(pair_of("momentum", build=lambda: Tables(penalty, (10,))), range(4)))


def test_a_penalty_joins_a_dense_gradient(without_inductor):
    from torchrec.optim import RowWiseAdagrad

    build = lambda: Tables(PENALTIES["square"], (10,))  # noqa: E731
    check(train(Pair(build, lambda model: RowWiseAdagrad(model.parameters(), 0.05)), range(4)))


@pytest.mark.parametrize("name", ["adamw", "centered", "decay"])
def test_in_triton(name, without_inductor):
    pytest.importorskip("triton")
    build = lambda: Tables(PENALTIES["square"] if name == "decay" else None, (10, 10))  # noqa: E731
    check(train(pair_of(name, build=build, kernels="triton", max_grad_norm=0.5), range(3), max_norm=0.5))


def records_of(pair):
    state = pair.optimizer.state[pair.model.tables[0].weight]["exp_avg"]
    (rows,) = (rows for rows in resting._known.values() if rows._states[0][0] is state)
    return rows.records[0][1]


@pytest.mark.parametrize("decay", [0, 0.1])
@pytest.mark.parametrize("kernels", ["triton", "torch's operators in every other step"])
def test_rows_rest_in_triton(kernels, decay, without_inductor, monkeypatch):
    """At these betas a row rests after about ten steps."""
    pytest.importorskip("triton")
    from compilepath.embedding.launch import aten
    from compilepath.embedding.launch.triton import checked

    def optimize(model):
        return optim.AdamW(model.parameters(), 0.01, (0.2, 0.99), weight_decay=decay)

    pair = Pair(lambda: Tables(dims=(10,)), optimize, close=TIGHT, kernels="triton")
    if kernels != "triton":  # as a replay would, without setting off the tripwires
        turns = itertools.cycle([checked.sweep, aten.sweep])
        monkeypatch.setattr(Tripwire, "_swap", lambda self: setattr(self, "plain", self._tensor))
        monkeypatch.setattr(checked, "sweep", lambda *arguments: next(turns)(*arguments))
    train(train(pair, range(6)), range(6, 24), absent=True)
    assert (records_of(pair)[:100] >= clock.AT_REST).all() and (records_of(pair) < clock.AT_REST).any()
    train(pair, range(24, 28))
    for rows in list(resting._known.values()):
        rows.catch_up()
    check(pair)


def test_clipping_in_the_users_loop(without_inductor):
    pair = pair_of(route="wrapper")
    for step in range(6):
        norms = []
        for model, optimizer in zip((pair.compiled, pair.reference), pair.optimizers):
            optimizer.zero_grad()
            for part in range(1 + step % 2):
                model(*draw(step + part)).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            optimizer.step()
        torch.testing.assert_close(*norms)
    check(pair)
