"""Float32 state under half-precision tables, and an update's options, in every language."""

import pytest
import torch

from compilepath.embedding.launch import aten, cpp
from compilepath.embedding.launch.triton import launch, trial
from compilepath.kernels.variant import Action, Decay, Options, Pooling, Variant

FLOAT, HALF, BFLOAT = torch.float32, torch.float16, torch.bfloat16
SIZE = trial.TrialSize(12, 20, (0, 1, 2, 4), 0.1)
CASES = [
    (Action.SGD, HALF, 19, Options(stochastic=True)),
    (Action.ADAGRAD, BFLOAT, 16, Options(stochastic=True)),
    (Action.ROWWISE_ADAGRAD, FLOAT, 20, Options(decay=Decay.L2, limits_norm=True)),
    (Action.SPARSE_ADAM, HALF, 8, Options()),
    (Action.PARTIAL_ROWWISE_ADAM, FLOAT, 12, Options(decay=Decay.DECOUPLED)),
]


def results(kernels, device, action, dtype, dim, options):
    variant = Variant(action, dtype, dim, Pooling.SUM, torch.int64, weighted=True, variable=False)
    scratch = trial.Scratch(variant._replace(output_type=FLOAT, state_type=FLOAT, options=options), SIZE, device)
    return [each.cpu() for each in scratch.results(kernels)]


@pytest.mark.parametrize("kernels", [cpp, launch], ids=["cpp", "triton"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].name)
def test_the_languages_agree(device, kernels, case):
    """Also on the noise: rounding a row the other way would be far outside this tolerance."""
    ours = results(kernels, device if kernels is launch else torch.device("cpu"), *case)
    torch.testing.assert_close(ours, results(aten, torch.device("cpu"), *case), rtol=1e-5, atol=1e-6)
    assert all(each.dtype == FLOAT for each in ours[2:])


def test_max_norm_scales_the_updated_rows_that_exceed_it(device):
    free, limited = (
        results(launch, device, Action.ROWWISE_ADAGRAD, FLOAT, 2, Options(decay=Decay.L2, limits_norm=limits))[0]
        for limits in (False, True)
    )
    untouched = (free * 8 == (free * 8).round()).all(1, keepdim=True)  # the scratch tables hold eighths
    expected = torch.where(untouched, free, free.renorm(2, 0, 0.75))
    torch.testing.assert_close(limited, expected)
    assert not torch.equal(free, limited)
