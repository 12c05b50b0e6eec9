"""The entry points that train through no step of their own, or do not train, on a CUDA model."""

import re

import pytest
import torch
from twins import CLOSE, never_draining

import compilepath
from compilepath import testing
from compilepath.__main__ import main

pytest.importorskip("torchrec")

import support
from made_up import made_up_ratings
from support import Ranker, loop_step, plain_sgd, training_state

from scripts import run_script

pytestmark = pytest.mark.filterwarnings("error::compilepath.errors.SlowPathWarning")


def ranker(device):
    torch.manual_seed(0)
    return Ranker().to(device)


def batch(seed, device):
    return support.Batch._make(part.to(device) for part in support.batch(seed, variable=True))


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_the_backend_trains_like_eager(gpu, mode):
    ours, eager = ((model, plain_sgd(model)) for model in (ranker(gpu), ranker("cpu")))
    compiled = torch.compile(ours[0], backend="compilepath", mode=mode)
    for seed in (0, 1, 1, 1, 1):
        output = loop_step(compiled, ours[1], batch(seed, gpu))
        torch.testing.assert_close(output, loop_step(*eager, batch(seed, "cpu")), **CLOSE)
    torch.testing.assert_close(training_state(*ours), training_state(*eager), **CLOSE)


def test_a_loop_of_ones_own_never_drains(gpu):
    model, batches = ranker(gpu), [batch(seed, gpu) for seed in range(5)]
    compiled, optimizer = compilepath.compile(model), plain_sgd(model)
    for each in batches[:3]:
        loop_step(compiled, optimizer, each)
    with never_draining():
        for each in batches[3:]:
            loop_step(compiled, optimizer, each)


def test_explain_names_the_kernels_and_changes_nothing(gpu):
    model = ranker(gpu)
    optimizer, random_state = plain_sgd(model), torch.cuda.get_rng_state()
    report = str(compilepath.explain(model, [batch(seed, gpu) for seed in range(2)], optimizer))
    assert "1 graph, 0 breaks, 0 recompiles" in report and "kernel: triton" in report
    torch.testing.assert_close(model.state_dict(), ranker("cpu").state_dict(), rtol=0, atol=0, check_device=False)
    assert torch.equal(random_state, torch.cuda.get_rng_state())


@pytest.mark.parametrize("name", ["assert_one_graph", "assert_no_recompiles", "assert_matches_eager"])
def test_an_assertion_holds_and_changes_nothing(gpu, name):
    model = ranker(gpu)
    getattr(testing, name)(model, batch(0, gpu), plain_sgd(model))
    torch.testing.assert_close(model.state_dict(), ranker("cpu").state_dict(), rtol=0, atol=0, check_device=False)


def test_an_export_serves_other_sizes(gpu):
    exported = compilepath.export(ranker(gpu), (batch(0, gpu),))
    for seed in (1, 2):
        served = exported.program.module()(*exported.flatten(batch(seed, gpu)))
        torch.testing.assert_close(served, ranker("cpu")(batch(seed, "cpu")), **CLOSE)


def test_the_doctor_finds_the_gpu_fit(gpu, capsys):
    assert main(["doctor"]) == 0 and torch.cuda.get_device_name(gpu) in capsys.readouterr().out


@pytest.mark.parametrize("options", [(), ("--sharded", "--pipeline")], ids=["step", "sharded"])
def test_movielens_learns_as_eager_does(gpu, options, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    made_up_ratings(users=4).to_csv(tmp_path / "u.data", sep="\t", header=False, index=False)
    run_script("examples/movielens/train.py", tmp_path, "--device", "cuda", "--epochs", 1, "--visits", 5, *options)
    report = capsys.readouterr().out
    ((eager, compiled),) = re.findall(r"loss eager ([\d.]+), compiled ([\d.]+)", report)
    assert float(compiled) == pytest.approx(float(eager), abs=2e-4)
    _, eager, compiled = map(float, re.findall(r"AUC ([\d.]*\d)", report))
    assert compiled == pytest.approx(eager, abs=0.02)
