"""The pipeline with Triton's kernels, whose verdict on a batch reaches the backward graph as a flag."""

import pytest
import torch

import compilepath

pytest.importorskip("torchrec")

from support import Ranker, batch, loop_step, training_state


def test_batches_from_the_host_train_like_eager_and_a_bad_one_trains_nothing(device):
    sides = []
    for place in (device, "cpu"):
        torch.manual_seed(0)
        model = Ranker().to(place)
        model.head.weight.register_hook(lambda grad: grad * 0.5)
        sides.append((model, torch.optim.Adagrad(model.parameters(), lr=0.1, eps=1e-3)))
    ours, eager = sides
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
