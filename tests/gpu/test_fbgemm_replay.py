"""FBGEMM's table module, replayed on the generated kernels."""

import sys

import pytest
import torch
from twins import CLOSE, never_waiting

import compilepath
from compilepath._compat.compiler import graphs_compiled

pytest.importorskip("fbgemm_gpu")

import fbgemm_models as models
from fbgemm_gpu.split_embedding_configs import SparseType

pytestmark = pytest.mark.filterwarnings("error::compilepath.errors.SlowPathWarning")


def tables_on(device, location=models.EmbeddingLocation.DEVICE, **options):
    if device.type == "cpu":
        return models.split_tables(**options)
    specs = [(models.ROWS, width, location, models.ComputeDevice.CUDA) for width in (8, 4)]
    return models.SplitTableBatchedEmbeddingBagsCodegen(
        specs, [0, 0, 1], optimizer=models.OptimType.EXACT_ROWWISE_ADAGRAD, learning_rate=0.1, eps=1e-3, **options
    )


def inputs(seed, device):
    generator = torch.Generator().manual_seed(seed)
    offsets = torch.nn.functional.pad(torch.randint(0, 5, (12,), generator=generator).cumsum(0), (1, 0))
    ids = torch.randint(0, models.ROWS, (int(offsets[-1]),), generator=generator)
    if seed == 5:  # the module's default is to repair both
        ids[0], offsets[-1] = models.ROWS, offsets[-1] - 1
    return ids.to(device, torch.int32), offsets.to(device, torch.int32), None, None


def test_a_replay_follows_the_modules_rate_and_its_bounds_check(device, graphs):
    ours, eager = (models.Model(tables_on(each)).to(each) for each in (device, torch.device("cpu")))
    for mine, theirs in zip(ours.tables.split_embedding_weights(), eager.tables.split_embedding_weights()):
        mine.copy_(theirs)
    optimizers = [torch.optim.SGD([model.gain], 0.1) for model in (ours, eager)]
    step = compilepath.compile_step(ours, optimizers[0], kernels="triton", mode="reduce-overhead")
    for seed in range(7):
        for model in (ours, eager):
            model.tables.set_learning_rate(0.1 + seed // 2 / 10)
        given = inputs(seed, device)
        with never_waiting(device if seed > 2 else torch.device("cpu")):
            output = step(*given)
        expected = eager(*inputs(seed, "cpu"))
        optimizers[1].zero_grad()
        expected[0].backward()
        optimizers[1].step()
        torch.testing.assert_close(output, expected, **CLOSE)
    step.check()
    states = [(each.tables.split_embedding_weights(), each.tables.split_optimizer_states()) for each in (ours, eager)]
    torch.testing.assert_close(*states, **CLOSE)
    assert graphs == {"recorded": 1, "replayed": 4}


def test_a_replay_rounds_as_the_step_does_without_one(device, graphs):
    weights = []
    for mode in ("reduce-overhead", None):
        torch.manual_seed(0)
        model = models.Model(tables_on(device, weights_precision=SparseType.FP16)).to(device)
        step = compilepath.compile_step(model, torch.optim.SGD([model.gain], 0.1), kernels="triton", mode=mode)
        for _ in range(5):
            step(*inputs(0, device))
        weights.append(model.tables.split_embedding_weights())
        assert model.tables.iter == 5
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert graphs["replayed"] >= 2


@pytest.mark.parametrize("optimizer", [models.OptimType.ADAM, models.OptimType.PARTIAL_ROWWISE_ADAM], ids=str)
def test_a_replayed_adam_counts_its_steps(gpu, optimizer):
    """The reference is the C++ kernel, which test_fbgemm_options.py holds to FBGEMM's formulas."""
    specs = [(models.ROWS, width, models.EmbeddingLocation.DEVICE, models.ComputeDevice.CUDA) for width in (8, 4)]
    tables = models.SplitTableBatchedEmbeddingBagsCodegen(
        specs, [0, 0, 1], optimizer=optimizer, learning_rate=0.1, eps=1e-3, weight_decay=0.2
    )
    ours, twin = (
        models.Model(tables).to(gpu),
        models.Model(models.with_adam(models.split_tables(weight_decay=0.2), optimizer)),
    )
    tables.weights_dev.data.copy_(twin.tables.weights_host)
    step = compilepath.compile_step(ours, torch.optim.SGD([ours.gain], 0.1), mode="reduce-overhead")
    reference = compilepath.compile_step(twin, torch.optim.SGD([twin.gain], 0.1))
    for seed in range(5):
        step(*inputs(seed, gpu)), reference(*inputs(seed, "cpu"))
    step.check()
    for name in ("weights", "momentum1", "momentum2"):
        torch.testing.assert_close(getattr(tables, f"{name}_dev"), getattr(twin.tables, f"{name}_host"), **CLOSE)
    assert tables.iter == 5 and step._trainer.training.recorder.replayed


@pytest.mark.parametrize("location", ["MANAGED", "MANAGED_CACHING"])
def test_uvm_tables_train_on_fbgemms_kernels_in_one_graph(gpu, location):
    """The simulator launches those kernels but cannot compute them, so there only their launches are compared."""
    ours, eager = (models.Model(tables_on(gpu, models.EmbeddingLocation[location])).to(gpu) for _ in range(2))
    for mine, theirs in zip(ours.tables.split_embedding_weights(), eager.tables.split_embedding_weights()):
        mine.copy_(theirs)
    step, before = compilepath.compile_step(ours, torch.optim.SGD([ours.gain], 0)), graphs_compiled()
    calls = []
    for train in (step, lambda *batch: eager(*batch)[0].backward()):
        train(*inputs(0, gpu))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for seed in (1, 2):
                train(*inputs(seed, gpu))
        names = (event.name for event in profile.events())
        calls.append([name for name in names if name.startswith(("fbgemm::split_embedding", "fbgemm::lru_cache"))])
    assert calls[0] == calls[1] and any("backward" in name for name in calls[0])
    assert graphs_compiled() == before + 1
    if "simcuda" not in sys.modules:
        for model in (ours, eager):
            model.tables.flush()
        torch.testing.assert_close(*(each.tables.split_embedding_weights() for each in (ours, eager)), **CLOSE)
