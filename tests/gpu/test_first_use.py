"""A variant is checked against torch's operators, and tuned, when it first meets a device."""

import warnings

import pytest
import torch
from kernel_cases import Case, raw_batch
from twins import CLOSE, ROWS, Twins, plain_batch

from compilepath import SlowPathWarning
from compilepath.doctor import gpu_kernels
from compilepath.doctor.diagnosis import Level
from compilepath.embedding.launch.triton import checked, launch, trial, tuning
from compilepath.kernels.triton.tiles import candidates, untuned
from compilepath.kernels.variant import Action, Pooling, Variant

VARIANT = Variant(Action.POOL, torch.float32, 8, Pooling.SUM, torch.int64, weighted=False, variable=False)


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    def forget():
        monkeypatch.setattr(checked, "_mismatches", {})
        monkeypatch.setattr(checked, "_tiles", {})

    forget()
    return forget


def break_kernels(monkeypatch, *names, how="wrong"):
    """A wrong kernel leaves out all but its first program. Returns the names of the kernels that are launched."""
    run, launched = launch.run_kernel, []

    def broken(kernel, grid, *arguments, **options):
        launched.append(kernel.fn.__name__)
        if not names or launched[-1] in names:
            if how == "unbuildable":
                raise RuntimeError("PTX assembly aborted")
            grid = (*grid[:-1], 1) if launched[-1] in ("check", "pool", "expand", "list_entries") else (0,)
        run(kernel, grid, *arguments, **options)

    monkeypatch.setattr(launch, "run_kernel", broken)
    return launched


@pytest.mark.parametrize(
    ("kernel", "named"),
    [
        ("check", "checks batches"),
        ("expand", "pool kernel"),
        ("dot_rows", "weight_gradient kernel"),
        ("sum_blocks", "adagrad kernel for torch.float32 tables of dim 8"),
    ],
)
def test_a_wrong_kernel_gives_way_to_torchs_operators(device, monkeypatch, kernel, named):
    launched, case = break_kernels(monkeypatch, kernel), Case(device, Action.ADAGRAD, kernels=checked)
    batches = [raw_batch(seed, 9, 9, weighted=True, variable=True) for seed in range(2)]
    with pytest.warns(SlowPathWarning, match=f"{named} .*differs from torch's operators"):
        case.train(batches[:1], 9, CLOSE)
    launched.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        case.train(batches[1:], 9, CLOSE)
    assert {"check", "expand", "dot_rows", "merge"} - set(launched) == {"merge" if kernel == "sum_blocks" else kernel}


def test_a_kernel_cannot_pass_on_what_an_earlier_trial_left_in_memory(device, monkeypatch):
    run, kept = launch.run_kernel, []

    def sums_only_once(kernel, grid, arguments, *rest, **options):
        given = dict(zip(kernel.arg_names, arguments))
        if kernel.fn.__name__ == "sum_blocks" and kept:
            given["block_sums"].copy_(kept[0])
        else:
            run(kernel, grid, arguments, *rest, **options)
        if kernel.fn.__name__ == "merge":
            kept.append(given["block_sums"])

    monkeypatch.setattr(launch, "run_kernel", sums_only_once)
    build = untuned(VARIANT._replace(action=Action.SGD))
    assert trial.mismatch_of(build, device) is None and "differs" in trial.mismatch_of(build, device)


def test_a_step_whose_kernels_do_not_build_trains_replays_and_masks(device, graphs, monkeypatch):
    break_kernels(monkeypatch, how="unbuildable")
    adagrad = lambda model: [torch.optim.Adagrad(model.parameters(), 0.05, eps=1e-3)]  # noqa: E731
    twins = Twins(device, optimize=adagrad, mode="reduce-overhead", max_grad_norm=0.3)
    with pytest.warns(SlowPathWarning, match="does not build or run .*PTX assembly aborted"):
        twins.train(plain_batch(seed) for seed in range(4))
    twins.train(map(plain_batch, (4, 5)), steady=True)
    bad = plain_batch(6)
    bad.ids[0] = ROWS
    twins.refuse(bad, f"has id {ROWS}")
    twins.check()
    assert graphs["recorded"] == 1 and graphs["replayed"] >= 3


@pytest.mark.filterwarnings("error::compilepath.errors.SlowPathWarning")
def test_only_the_first_use_checks_and_it_leaves_random_numbers_alone(device, monkeypatch):
    def states():
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]

    case, before = Case(device, Action.SPARSE_ADAM, kernels=checked), states()
    case.train([raw_batch(0, 1, 0)], 1, CLOSE)
    assert all(map(torch.equal, states(), before))
    monkeypatch.delattr(trial, "_difference")
    monkeypatch.delattr(tuning, "fastest_tile")
    case.train([raw_batch(1, 20, 9)], 20, CLOSE)


def test_nothing_is_checked_while_a_graph_is_recorded(device, monkeypatch):
    launched, case = break_kernels(monkeypatch, "none"), Case(device, kernels=checked)
    with monkeypatch.context() as recording, pytest.warns(SlowPathWarning, match="being recorded"):
        recording.setattr(checked, "_is_capturing", lambda device: True)
        case.train([raw_batch(0)], 7, CLOSE)
    assert not launched
    case.train([raw_batch(1)], 7, CLOSE)
    assert "merge" in launched


@pytest.fixture
def stopwatch(monkeypatch, tmp_path):
    """Runs each candidate, and makes the last one the fastest."""
    timed = []

    def milliseconds(run, device):
        timed.append(run())
        return -len(timed)

    small = trial.TrialSize(4, 8, (1, 2), 0)
    monkeypatch.setenv("COMPILEPATH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_milliseconds", milliseconds)
    monkeypatch.setattr(tuning, "_scratch_to_time", lambda variant, device: trial.Scratch(variant, small, device))
    return timed


@pytest.mark.parametrize("action", [Action.POOL, Action.SQUARED_NORM])
def test_the_fastest_tile_is_used_and_kept(device, stopwatch, new_process, monkeypatch, tmp_path, action):
    variant = VARIANT._replace(action=action)
    monkeypatch.setattr(trial, "mismatch_of", lambda build, device: None)

    def timings_in_a_new_process():
        new_process(), stopwatch.clear()
        assert checked._builds([[variant]], device) == [(variant, candidates(variant)[-1])]
        return len(stopwatch)

    assert [timings_in_a_new_process(), timings_in_a_new_process()] == [3, 0]
    (stored,) = (tmp_path / "tiles").iterdir()
    stored.write_bytes(b"\xff damaged")
    assert [timings_in_a_new_process(), timings_in_a_new_process()] == [3, 0]
    monkeypatch.setattr(tuning.triton, "__version__", "another")
    assert timings_in_a_new_process() == 3
    monkeypatch.setattr(tuning, "_source_digest", lambda: "another")
    assert timings_in_a_new_process() == 3
    monkeypatch.setenv("COMPILEPATH_CACHE_DIR", str(stored))  # not a folder
    assert [timings_in_a_new_process(), timings_in_a_new_process()] == [3, 3]


def test_a_fast_but_wrong_tile_is_not_used(device, stopwatch, monkeypatch):
    run = launch.run_kernel

    def wrong_for_the_last_tile(kernel, grid, arguments, constants, warps):
        run(kernel, (1,) if constants["AT_ONCE"] == 1 else grid, arguments, constants, warps)

    monkeypatch.setattr(launch, "run_kernel", wrong_for_the_last_tile)
    assert checked._builds([[VARIANT]], device) == [(VARIANT, candidates(VARIANT)[0])]
    assert len(stopwatch) == 3


def test_a_slow_device_is_not_timed(device, monkeypatch):
    launched = break_kernels(monkeypatch, "none")
    monkeypatch.setattr(tuning, "_SLOWEST_LAUNCH", 0)
    assert tuning.fastest_tile(VARIANT, device) is None and len(launched) <= 2


def test_a_gpu_is_timed(device, monkeypatch):
    monkeypatch.setattr(tuning, "_SLOWEST_LAUNCH", float("inf"))
    monkeypatch.setattr(tuning, "_MAX_SAMPLES", 8)
    assert tuning.fastest_tile(VARIANT, device) in (candidates(VARIANT) if device.type == "cuda" else [None])


def test_the_doctor_runs_the_same_check(device, monkeypatch):
    launched = break_kernels(monkeypatch, "none")
    assert gpu_kernels.examine_device("this one", device).level is Level.OK
    assert len(set(launched)) == 9, "a kernel was not tried"
    break_kernels(monkeypatch, "pool")
    monkeypatch.setattr(gpu_kernels, "_VARIANTS", gpu_kernels._VARIANTS[:1])
    finding = gpu_kernels.examine_device("this one", device)
    assert finding.level is Level.PROBLEM and "the pool kernel" in finding.text and "differs" in finding.text
