"""Jagged attention in Triton, in a step that is recorded and replayed."""

from typing import NamedTuple

import pytest
import torch
from twins import Twins

pytest.importorskip("fbgemm_gpu")
pytestmark = pytest.mark.filterwarnings("error::compilepath.errors.SlowPathWarning")

import attention_models as models  # noqa: E402

from compilepath.dense.attention import launch_triton  # noqa: E402


class Batch(NamedTuple):
    ids: torch.Tensor
    offsets: torch.Tensor
    times: torch.Tensor

    def to(self, device):
        return self._make(each.to(device, copy=True) for each in self)


class Model(models.Model):
    def forward(self, batch):
        return super().forward(*batch)


@pytest.mark.parametrize(
    "device",
    [pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))],
    indirect=True,
)
@pytest.mark.parametrize("attend", [models.silu_by_distance, models.bmm_in_place])
def test_one_recording_serves_any_lengths_with_the_same_total(device, graphs, monkeypatch, attend):
    launches, forward = [], launch_triton.forward
    monkeypatch.setattr(launch_triton, "forward", lambda call: launches.append(call) or forward(call))
    twins = Twins(device, lambda device: Model(attend).to(device), mode="reduce-overhead")
    lengths = [[40, 30, 5], [1, 0, 74], [25, 25, 25], [0, 72, 3], [33, 2, 40]]
    batches = [Batch(*models.make_batch(each, seed)) for seed, each in enumerate(lengths)]
    twins.train(batches[:3])
    twins.train(batches[3:], steady=True)
    twins.refuse(batches[0]._replace(offsets=torch.tensor([0, 50, 40, 75])), "offsets fall")
    twins.check()
    assert launches and graphs == {"recorded": 1, "replayed": 3}
