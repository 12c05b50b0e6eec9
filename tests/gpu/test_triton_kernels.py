"""Every variant of the Triton kernels against eager, and of the torch operators that stand in for them.

In the interpreter, every access is checked as well.
"""

import itertools
import random

import pytest
import torch
from kernel_cases import ORDER, ROWS, UPDATES, Case, raw_batch
from sanitizer import sanitize

from compilepath import InvalidBatchError
from compilepath.embedding import error_flags
from compilepath.embedding.batch import Bags, Call, RawBags
from compilepath.embedding.launch import aten
from compilepath.embedding.launch.triton import launch, trial
from compilepath.embedding.spec import Feature, Layout, TableSpec
from compilepath.embedding.tables import TableSet
from compilepath.embedding.targets import Target, UpdateArgs, group_targets
from compilepath.kernels.triton.tiles import Build, candidates
from compilepath.kernels.variant import Action, Pooling, Variant

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
TOLERANCES = {
    torch.float32: CLOSE,
    torch.float16: {"rtol": 5e-3, "atol": 5e-3},
    torch.bfloat16: {"rtol": 4e-2, "atol": 4e-2},
}
VARIANTS = list(itertools.product(TOLERANCES, ["plain", "weighted"], ["fixed", "variable"], UPDATES))


@pytest.fixture(params=[launch, aten], ids=["triton", "aten"])
def kernels(request):
    return request.param


@pytest.fixture
def new_case(device, kernels, monkeypatch):
    def new(*args, **kwargs):
        case = Case(device, *args, **kwargs, kernels=kernels)
        sanitize(monkeypatch, case.memory())
        return case

    return new


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda v: f"{v[0]}-{v[1]}-{v[2]}-{v[3].name}")
def test_variant_trains_like_eager(new_case, variant):
    dtype, weighted, variable, action = variant
    choose = random.Random(VARIANTS.index(variant))
    kind = {"weighted": weighted == "weighted", "variable": variable == "variable"}
    kind["id_type"] = choose.choice([torch.int32, torch.int64])
    mean = weighted == "plain" and choose.random() < 0.5
    case = new_case(action, dtype, (choose.choice([1, 3, 13, 16, 36]),) * 2, mean)
    for samples, longest in [(7, 5), (choose.choice([1, 2, 5]), choose.choice([1, 3]))]:
        case.train([raw_batch(choose.randrange(1000), samples, longest, **kind)], samples, TOLERANCES[dtype])


@pytest.mark.parametrize("widths", [(4, 130), (300, 1100)], ids=str)
def test_mixed_and_wide_tables(new_case, widths):
    case = new_case(Action.ROWWISE_ADAGRAD, widths=widths, mean=True)
    case.train([raw_batch(1, 3, 3, variable=True)], 3, CLOSE)


def test_flat_output_as_fbgemms_variable_batch_has(new_case):
    case, raw = new_case(Action.ADAGRAD, widths=(3, 8)), raw_batch(4, 5, weighted=True)
    weights = raw.weights.clone().requires_grad_()
    expected = torch.cat(
        [each.flatten() for each in case.eager_pool(raw._replace(weights=weights), 5).split([3, 3, 8], 1)]
    )
    grad = torch.randn(expected.shape)
    expected.backward(grad)
    case.optimizer.step()
    bags, _ = case.check(raw, 5)
    bags.extents[:, 2] = bags.extents.new_tensor([0, 15, 30])
    out, call = torch.empty_like(grad, device=case.device), Call(bags, grad.to(case.device))
    case.kernels.pool(case.tables, bags, out)
    for_weights = case.kernels.weight_gradient(case.tables, call)
    case.merge([call])
    found = [out.cpu(), for_weights.cpu(), *case.contents()[:2]]
    torch.testing.assert_close(found, [expected, weights.grad, *case.eager], **CLOSE)


def test_no_ids_at_all(new_case):
    new_case(Action.ADAGRAD, mean=True).train([raw_batch(0, 3, 0)], 3, CLOSE)


def test_calls_are_merged_into_one_update(new_case):
    first = raw_batch(0, 5)
    same_ids_other_bags = first._replace(lengths=first.lengths.flip(0))
    other = raw_batch(1, 5, weighted=True, variable=True)
    new_case(Action.ADAGRAD).train([first, same_ids_other_bags, other], 5, CLOSE)


def test_programs_loop_when_there_are_more_bags_than_programs(new_case, monkeypatch):
    monkeypatch.setattr(launch, "_MAX_PROGRAMS", 2)
    monkeypatch.setattr(launch, "_CHECKED_AT_ONCE", 16)
    monkeypatch.setattr(launch, "_LISTED_AT_ONCE", 16)
    monkeypatch.setattr(launch, "_MAX_CHECKERS", 2)
    new_case(widths=(128, 128)).train([raw_batch(5, 40, 2, weighted=True, variable=True)], 40, CLOSE)


def test_a_hot_id_is_summed_exactly_at_every_level(device, monkeypatch):
    """Runs of every length around the blocks' sizes, at odd places. Small integers leave no room for a tolerance."""
    counts = torch.tensor([3, 15, 16, 17, 31, 32, 33, 1, 255, 530, 2, 8500, 47, 0, 300])
    ids = torch.arange(len(counts)).repeat_interleave(counts)[torch.randperm(int(counts.sum()))]
    weight, grad = torch.zeros(len(counts), 4, device=device), torch.randint(-9, 10, (len(ids), 4)).float()
    sanitize(monkeypatch, [weight])
    descend(weight, ids, grad)
    assert torch.equal(weight.cpu(), torch.zeros(len(counts), 4).index_add(0, ids, -grad))


def descend(weight, ids, grad):
    """One id in each bag, and a rate of 1."""
    ids, grad = ids.to(weight.device), grad.to(weight.device)
    bags = Bags(ids, torch.arange(len(ids) + 1, device=ids.device), ids.new_tensor([[0, len(ids), 0]]), None, None)
    targets = group_targets([tables_of([weight])], [Target(id(weight), Action.SGD, weight)])
    launch.merge(targets, [Call(bags, grad)], UpdateArgs(grad.new_tensor([1, 0, 0, 0, 1])))


def test_a_long_sum_is_as_accurate_as_eagers(device):
    ids, grad, weight = torch.zeros(3000).long(), torch.rand(3000, 8) + 100, torch.zeros(1, 8, device=device)
    descend(weight, ids, grad)
    exact, eager = grad.double().sum(0), torch.zeros(1, 8).index_add(0, ids, grad)
    assert (weight.cpu() + exact).abs().max() <= (eager - exact).abs().max()


@pytest.mark.parametrize("action", [Action.POOL, Action.WEIGHT_GRADIENT, Action.ROWWISE_ADAGRAD, Action.SQUARED_NORM])
def test_every_tile_gives_the_same_bits(device, monkeypatch, action):
    def inexact(scratch, *shape):
        return torch.randn(shape, generator=scratch._generator).to(device)

    monkeypatch.setattr(trial.Scratch, "_eighths", inexact)
    variant = Variant(action, torch.float32, 64, Pooling.MEAN, torch.int64, weighted=True, variable=True)
    size = trial.TrialSize(12 if device.type == "cpu" else 4000, 9, (0, 1, 3, 11), 0.7)
    first, *others = (
        trial.Scratch(variant, size, device).results(launch, builds=[Build(variant, tile)])
        for tile in candidates(variant)
    )
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)


def test_norm_and_scale_for_clipping(new_case):
    case = new_case()
    calls = [case.backward(raw_batch(2, 9, 9), 9, CLOSE)]
    squared_norm = case.squared_norm(calls)
    norm = torch.nn.utils.clip_grad_norm_(case.eager, 0.5)
    torch.testing.assert_close(squared_norm.sqrt().cpu(), norm, **CLOSE)
    case.merge(calls, scale=0.5 / squared_norm.sqrt())
    case.optimizer.step()
    torch.testing.assert_close(case.contents(), case.eager, **CLOSE)


@pytest.mark.parametrize("action", UPDATES, ids=lambda each: each.name)
@pytest.mark.parametrize("variable", [False, True], ids=["fixed", "variable"])
def test_infinities_and_nans_spread_as_in_eager(new_case, action, variable):
    case, raw = new_case(action), raw_batch(7, 9, 9, weighted=True, variable=variable)
    raw.weights[::7] = 0
    grad = torch.randn(9, case.tables.dim)
    grad[:3, 0], grad[4, 0], grad[5, 9], grad[6, 17], grad[7, 18] = (
        torch.inf,
        -torch.inf,
        torch.inf,
        -torch.inf,
        torch.nan,
    )
    case.eager_pool(raw, 9).backward(grad)
    case.optimizer.step()
    bags, _ = case.check(raw, 9)
    case.merge([Call(bags, grad.to(case.device))])
    found = [*case.contents(), case.pool(bags, 9).cpu()]
    assert found[0].isnan().any() and found[0].isfinite().any() and any(each.isinf().any() for each in found)
    torch.testing.assert_close(found, [*case.eager_contents(), case.eager_pool(raw, 9)], equal_nan=True, **CLOSE)


def changed(tensor, at, value):
    tensor = tensor.clone()
    tensor.view(-1)[at] = torch.as_tensor(value)
    return tensor


def wrapping_around(lengths):
    return changed(lengths, [-3, -2, -1], [2**63 - 1, 2**63 - 1, int(lengths[-3:].sum()) + 2])


FAULTS = {
    f"'a' has id {ROWS}, .* {ROWS} rows": lambda raw: {"ids": changed(raw.ids, -1, ROWS)},
    "'b' has id -1": lambda raw: {"ids": changed(raw.ids, 0, -1)},
    f"'a' has id {2**32}": lambda raw: {"ids": changed(raw.ids, -1, 2**32)},
    "'a' has id 92233720368547758": lambda raw: {"ids": changed(raw.ids, -1, 2**63 - 1)},
    "'a' has a negative entry in lengths, -2": lambda raw: {"lengths": changed(raw.lengths, -1, -2)},
    "negative entry for a key that": lambda raw: {"lengths": changed(raw.lengths, int(raw.bags_per_key[0]), -9)},
    "do not sum .*features 'b'": lambda raw: {"lengths": torch.zeros_like(raw.lengths)},
    "do not sum .*'a' has a bag longer": lambda raw: {"lengths": changed(raw.lengths, -1, 999)},
    "do not sum to the number of ids": lambda raw: {"lengths": wrapping_around(raw.lengths)},
    "'a' .* inverse_indices hold 77": lambda raw: {"inverse": changed(raw.inverse, -1, 77)},
    "'b' .* inverse_indices hold -1": lambda raw: {"inverse": changed(raw.inverse, 0, -1)},
    "'a' has 6 bags .* no inverse_indices": lambda raw: {"inverse": None},
    "stride_per_key_per_rank .* does not sum": lambda raw: {"bags_per_key": raw.bags_per_key + 1000},
    "stride_per_key_per_rank is neg": lambda raw: {
        "bags_per_key": torch.cat([raw.bags_per_key + 1, -torch.ones(3, 1).long()], 1)
    },
    "stride_per_key_per_rank is negative or": lambda raw: {
        "bags_per_key": torch.cat([raw.bags_per_key + 2, torch.full((3, 2), 2**63 - 1)], 1)
    },
    "stride_per_key_per_rank is negative": lambda raw: {
        "bags_per_key": raw.bags_per_key + torch.tensor([[-50], [50], [0]])
    },
}


def test_a_bad_batch_is_named_and_reaches_no_table(new_case):
    case, good = new_case(Action.SPARSE_ADAM), raw_batch(5, 7, variable=True)
    before = case.contents()
    for message, changes in FAULTS.items():
        bad = good._replace(**changes(good))
        with pytest.raises(InvalidBatchError, match=message):
            case.check(bad, 7)
        with error_flags.collecting([]):
            bags, valid = case.check(bad, 7)
        assert not valid and not case.pool(bags, 7).any()
        case.merge([Call(bags, torch.ones(7, case.tables.dim, device=case.device))], valid=valid)
    bags, valid = case.check(good, 7)  # as if another module's batch were bad
    case.merge([Call(bags, torch.ones(7, case.tables.dim, device=case.device))], valid=~valid)
    torch.testing.assert_close(case.contents(), before, rtol=0, atol=0)


EXTREMES = [-(2**63), -(2**63) + 1, -(2**32), -(2**31), -1, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 2, 2**63 - 1]


def is_valid(raw):
    """In Python's integers, which do not wrap around."""
    ids, lengths, _, ranks, inverse = (part if part is None else part.tolist() for part in raw)
    counts = list(map(sum, ranks))
    if min(*lengths, *map(min, ranks)) < 0 or sum(counts) != len(lengths) or sum(lengths) != len(ids):
        return False
    read = ids[: sum(lengths[: counts[0]])] + ids[sum(lengths[: counts[0] + counts[1]]) :]
    return all(0 <= each < ROWS for each in read) and all(0 <= bag < counts[k] for k in (0, 2) for bag in inverse[k])


def test_the_check_is_right_for_any_integers(new_case):
    case, choose, pending_checks = new_case(), random.Random(0), set()
    for seed in range(40):
        raw = raw_batch(seed, 5, variable=True)
        raw = raw._replace(bags_per_key=torch.nn.functional.pad(raw.bags_per_key, (0, 3)))
        part = choose.choice([raw.ids, raw.lengths, raw.lengths, raw.bags_per_key, raw.inverse]).view(-1)
        total, at = part.sum(), choose.randrange(len(part))
        part[at : at + choose.choice([1, 2, 3])] = choose.choice(EXTREMES)
        if choose.random() < 0.7:
            part[min(at + 3, len(part) - 1)] += total - part.sum()  # the sum wraps around to the right one
        with error_flags.collecting([]):
            valid = bool(case.check(raw, 5)[1])
        assert valid == is_valid(raw), raw
        pending_checks.add(valid)
    assert pending_checks == {False, True}


def test_padding_is_never_read_as_ids(new_case):
    case, raw = new_case(), raw_batch(5, 7, variable=True)
    pad = torch.nn.functional.pad
    padded = raw._replace(ids=pad(raw.ids, (0, 40), value=-7), lengths=pad(raw.lengths, (0, 9)))
    counts = torch.tensor([len(raw.ids), len(raw.lengths)], device=case.device)
    bags, _ = case.check(padded, 7, counts)
    case.merge([Call(bags, case.backward(raw, 7, CLOSE).grad)])
    case.optimizer.step()
    torch.testing.assert_close(case.contents(), case.eager, **CLOSE)
    for wrong in ([1, 0], [0, 1]):
        with pytest.raises(InvalidBatchError):
            case.check(padded, 7, counts + counts.new_tensor(wrong))


def tables_of(weights):
    described = tuple(TableSpec(str(index), *weight.shape) for index, weight in enumerate(weights))
    features = tuple(Feature("a", index, index * each.dim, False) for index, each in enumerate(described))
    return TableSet(Layout(described, features, weighted=False), weights, launch)


def sgd_step(tables, ids, lengths):
    """With a rate of 0.25 and a gradient of ones. Returns the pooled rows."""
    raw = RawBags(ids, ids.new_tensor([0] * 2 * len(lengths) + lengths), None, None, None)
    bags = Bags(ids, *launch.check(tables, ORDER, raw, len(lengths), None)[:2], None, None)
    out = torch.empty(len(lengths), tables.dim, device=ids.device)
    launch.pool(tables, bags, out)
    groups = group_targets([tables], [Target(id(weight), Action.SGD, weight) for weight in tables.weights])
    launch.merge(
        groups, [Call(bags, torch.ones_like(out))], UpdateArgs(out.new_tensor([0.25, 0, 0, 0, 1] * len(tables.weights)))
    )
    return out


@pytest.mark.parametrize(
    ("rows", "width", "id_type"),
    [(2**25 + 1000, 64, torch.int32), (2**31 + 1000, 1, torch.int64)],
    ids=["elements", "rows"],
)
def test_table_above_two_to_the_31(device, rows, width, id_type):
    weight = torch.empty(rows, width, dtype=torch.float16, device=device)  # a CPU never backs untouched pages
    weight[rows - 1], weight[999] = 1, 2
    out = sgd_step(tables_of([weight]), torch.tensor([rows - 1, 999, rows - 1], dtype=id_type, device=device), [2, 1])
    assert out.tolist() == [[3] * width, [1] * width]
    assert weight[rows - 1].tolist() == [0.5] * width and weight[999].tolist() == [1.75] * width


def test_launches_do_not_grow_with_the_tables(device, monkeypatch):
    launched, run = [], launch.run_kernel
    monkeypatch.setattr(
        launch, "run_kernel", lambda kernel, *args, **kw: launched.append(kernel) or run(kernel, *args, **kw)
    )
    for count in (1, 6):
        launched.clear()
        weights = [torch.zeros(ROWS, 4, device=device) for _ in range(count)]
        sgd_step(tables_of(weights), torch.arange(40, device=device) % ROWS, [40])
        assert [each.fn.__name__ for each in launched] == [
            "check",
            "pool",
            "list_entries",
            "find_runs",
            "sum_blocks",
            "merge",
        ]
        assert all((weight == -0.5).all() for weight in weights)
