"""The pipeline with Triton's kernels, whose check of a batch reaches the backward graph as a flag."""

import pytest
import torch
from twins import CLOSE, never_draining

import compilepath

pytest.importorskip("torchrec")

from support import Ranker, batch, loop_step, training_state
from torchrec.distributed.train_pipeline import GradientAccumulationConfig, GradientAccumulationWrapper

pytestmark = pytest.mark.filterwarnings("error::compilepath.errors.SlowPathWarning")


def twins(device):
    sides = []
    for place in (device, "cpu"):
        torch.manual_seed(0)
        model = Ranker().to(place)
        sides.append((model, torch.optim.Adagrad(model.parameters(), lr=0.1, eps=1e-3)))
    return sides


def test_batches_from_the_host_train_like_eager_and_a_bad_one_trains_nothing(device):
    ours, eager = twins(device)
    for model, _ in (ours, eager):
        model.head.weight.register_hook(lambda grad: grad * 0.5)
    pipeline = compilepath.CompiledAutogradPipeline(*ours, device, kernels="triton")
    bad = batch(9, variable=True)
    bad.features.values()[0] = -1
    loader, errors = iter([*(batch(seed, variable=True) for seed in (0, 1)), bad, batch(2, variable=True)]), []
    while True:
        try:
            pipeline.progress(loader)
        except compilepath.InvalidBatchError as error:
            errors.append(str(error))
        except StopIteration:
            break
    for seed in range(3):
        loop_step(*eager, batch(seed, variable=True))
    assert len(errors) == 1 and errors[0].startswith("step 3: feature 'a'")
    torch.testing.assert_close(training_state(*ours), training_state(*eager), rtol=1e-3, atol=1e-4, check_device=False)


def test_the_pipeline_is_replayed_and_its_outputs_stay_valid(device, graphs):
    ours, eager = twins(device)
    pipeline = compilepath.CompiledAutogradPipeline(*ours, device, kernels="triton", mode="reduce-overhead")
    loader, outputs = (batch(seed, 6, variable=True) for seed in range(8)), []
    outputs += [pipeline.progress(loader) for _ in range(4)]
    with never_draining(graph_launches=2 * (device.type == "cuda")):
        outputs += [pipeline.progress(loader) for _ in range(2)]
    expected = [loop_step(*eager, batch(seed, 6, variable=True))[1] for seed in range(6)]
    for model, _ in (ours, eager):
        model.eval()
    outputs.append(pipeline.progress(loader))
    with never_draining():
        outputs.append(pipeline.progress(loader))
    expected += [eager[0](batch(seed, 6, variable=True))[1] for seed in (6, 7)]
    torch.testing.assert_close((outputs, training_state(*ours)), (expected, training_state(*eager)), **CLOSE)
    assert graphs["recorded"] == 1 and graphs["replayed"] >= 2


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_torchrecs_accumulation_wrapper_never_drains(gpu, mode):
    ours, eager = twins(gpu)
    pipeline = compilepath.CompiledAutogradPipeline(*ours, gpu, mode=mode)
    wrapper = GradientAccumulationWrapper(pipeline, ours[1], ours[0], GradientAccumulationConfig(num_steps=3))
    loader = (batch(seed, 6) for seed in range(8))
    for _ in range(4):
        wrapper.progress(loader)
    with never_draining():
        for _ in range(4):
            wrapper.progress(loader)
    with pytest.raises(StopIteration):
        wrapper.progress(loader)
    for window in ((0, 1, 2), (3, 4, 5), (6, 7)):
        eager[1].zero_grad()
        for seed in window:
            eager[0](batch(seed, 6))[0].backward()
        eager[1].step()
    torch.testing.assert_close(training_state(*ours), training_state(*eager), **CLOSE)
