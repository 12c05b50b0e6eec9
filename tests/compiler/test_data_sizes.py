"""`x[mask]`, `unique` and `.item()` stay in the graph, and what follows them gives eager's result at every size."""

import pytest
import torch
from support import ROWS, Pair, graphs_compiled, slow_warnings
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")
tolerates_slow = pytest.mark.filterwarnings("always::compilepath.SlowPathWarning")


class Selecting(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.table, self.layer, self.compute = nn.Embedding(ROWS, 8), nn.Linear(8, 8), compute
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, ids, mask):
        rows = self.table(ids)
        return self.compute(self, rows, ids, mask).sin().sum() / 10 + rows.sum() / 100


def selecting(compute, route="step", **options):
    return Pair(lambda: Selecting(compute), route=route, **options)


def masked(*counts):
    """Batches of different sizes, with these many samples selected."""
    generator = torch.Generator().manual_seed(0)
    sizes = range(9, 9 + len(counts))
    return [
        (torch.randint(ROWS, (n,), generator=generator), torch.arange(n) < count) for n, count in zip(sizes, counts)
    ]


def by_domain(model, rows, ids, mask):
    out = torch.zeros_like(rows)
    for domain in range(3):
        out[ids % 3 == domain] = model.layer(rows[ids % 3 == domain]) * (domain + 1)
    return out


def in_batch_softmax(model, rows, ids, mask):
    items = F.normalize(model.table(ids.unique()))
    return F.cross_entropy(items @ items.T, torch.arange(len(items)))


def logging_a_mean(model, rows, ids, mask):
    model.last_mean = rows.mean().item()
    return rows * model.last_mean


KEPT = {
    "mask": lambda model, rows, ids, mask: F.cross_entropy(model.layer(rows[mask]), ids[mask] % 8, reduction="sum"),
    "assignment in a loop": by_domain,
    "unique": in_batch_softmax,
    "float": logging_a_mean,
    "slice": lambda model, rows, ids, mask: rows[:, : mask.sum().item()],
    "trained mask": lambda model, rows, ids, mask: rows[rows[:, 0] > 0],
}


@pytest.mark.parametrize("name", KEPT)
def test_the_users_loop_is_one_graph(name, request):
    if name not in ("unique", "slice"):
        request.getfixturevalue("without_inductor")
    selecting(KEPT[name], "wrapper").train(masked(4, 5, 1, 0, 2))
    assert graphs_compiled() == 1


@tolerates_slow
@pytest.mark.parametrize("route", ["step", "wrapper"])
def test_one_break_causes_no_other(route, without_inductor):
    def broken(model, rows, ids, mask):
        first = rows[mask].sum()
        torch._dynamo.graph_break()
        return first + sum(each(model, rows, ids, mask).mean() for each in KEPT.values())

    slow_warnings(lambda: selecting(broken, route).train(masked(4, 5, 2)))
    assert graphs_compiled() == 4  # either side of the break, in the function and in its caller


SPLIT = {
    "tracing fails": lambda model, rows, ids, mask: rows[mask].unbind()[0],
    "Inductor fails": lambda model, rows, ids, mask: rows.roll(mask.sum().item(), 0),
    "a float is rounded": lambda model, rows, ids, mask: rows * int(ids.float().mean().item()),
    "a float is tested": lambda model, rows, ids, mask: rows * (rows.mean().item() > 0),
    "one row broadcasts": lambda model, rows, ids, mask: rows * model.table((ids * 0).unique()),
}


@pytest.mark.parametrize("name", SPLIT)
def test_what_does_not_compile_whole_is_split_and_compiled(name, request):
    if name != "Inductor fails":
        request.getfixturevalue("without_inductor")
    selecting(SPLIT[name], "wrapper").train(masked(4, 4, 4))
    assert graphs_compiled() > 1


@pytest.mark.parametrize("first_size", [9, 100])
def test_a_loop_over_the_samples_is_not_compiled_for_each_size(first_size, without_inductor):
    def looping(model, rows, ids, mask):
        return sum(rows[sample, : ids[sample].item() % 8].sum() for sample in range(len(ids))) / 100

    pair = selecting(looping, "wrapper")
    batches = [(torch.arange(size) % ROWS, torch.ones(size).bool()) for size in range(first_size, first_size + 4)]
    pair.train(batches[:2])
    compiled = graphs_compiled()
    pair.train(batches[2:])
    assert graphs_compiled() == compiled


def test_heads_of_selected_rows_stay_apart():
    def attending(model, rows, ids, mask):
        chosen = rows[mask][:, None]
        return model.attention(chosen, chosen, chosen)[0].flatten() + rows[mask].view(-1, 4).cos().flatten()

    selecting(attending).train(masked(4, 1, 0, 6))
    assert graphs_compiled() == 1


def test_one_selected_row_is_squeezed_and_broadcast():
    def squeezing(model, rows, ids, mask):
        chosen = rows[mask].cos()
        return chosen.squeeze().softmax(0).square().sum() + ((chosen * rows).sum() if len(chosen) == 1 else 0)

    selecting(squeezing).train(masked(4, 1, 3, 1))
    assert graphs_compiled() == 2


def test_a_batch_may_cause_a_recompile_and_take_the_other_branch(without_inductor):
    pair = selecting(lambda model, rows, ids, mask: rows[mask].squeeze()).train(masked(1))
    pair.train([(ids.int(), mask) for ids, mask in masked(4, 1)])


GUESSED = {
    "positions": lambda model, rows, ids, mask: rows[mask.nonzero().squeeze()].softmax(0),
    "trained positions": lambda model, rows, ids, mask: rows[
        (rows[:, 0] == rows[:, 0].max()).nonzero().squeeze()
    ].softmax(0),
    "cumsum": lambda model, rows, ids, mask: rows[mask].cumsum(0),
    "diagonal": lambda model, rows, ids, mask: (rows[mask] @ rows[mask].T).diagonal(),
    "remainder": lambda model, rows, ids, mask: rows * (abs(rows.mean().item()) % 1),
    "broadcast": SPLIT["one row broadcasts"],
}


@tolerates_slow
@pytest.mark.parametrize("name", GUESSED)
def test_a_step_takes_the_slow_route_rather_than_guess(name, without_inductor):
    assert slow_warnings(lambda: selecting(GUESSED[name]).train(masked(4, 1, 0, 3)))


@tolerates_slow
def test_a_first_batch_that_breaks_the_graph_does_not_slow_all_later_ones(without_inductor):
    pair = selecting(GUESSED["cumsum"])
    assert slow_warnings(lambda: pair.train(masked(1)))
    pair.train(masked(*[3] * 8))
    with torch.profiler.profile() as profile:
        pair.step(*masked(4)[0])
    assert not any("Optimizer.step" in event.name for event in profile.events())


def test_the_largest_of_no_rows_raises_and_trains_nothing():
    pair = selecting(lambda model, rows, ids, mask: rows[mask].max()).train(masked(4))
    with pytest.raises(RuntimeError):
        pair.step(*masked(0)[0])
    pair.train(masked(2))
