"""Recording and replaying steps, against eager."""

import copy

import pytest
import torch
from torch import nn
from twins import ROWS, Plain, Twins, delay_verdicts, plain_batch

from compilepath._compat.compiler import graphs_compiled
from compilepath.errors import SlowPathWarning
from compilepath.graph import capture, replay
from compilepath.graph.capacities import capacity_for

REPLAY = {"mode": "reduce-overhead"}
pytestmark = pytest.mark.filterwarnings("error::compilepath.errors.SlowPathWarning")


def batches(first, end, **options):
    return [plain_batch(seed, **options) for seed in range(first, end)]


def test_capacities_are_few_and_hold_every_id():
    capacities = {count: capacity_for(count) for count in range(0, 100_000, 7)}
    assert all(count <= capacity <= max(256, 2 * count) for count, capacity in capacities.items())
    assert len(set(capacities.values())) == 10


def test_a_few_recordings_serve_every_batch(device, graphs, monkeypatch):
    twins = Twins(device, max_grad_norm=0.5, **REPLAY)
    twins.train(batches(0, 3))
    twins.train([plain_batch(3, ids) for ids in (40, 0, 256, 1)], steady=True)
    assert graphs == {"recorded": 1, "replayed": 4}
    twins.train([plain_batch(4, 257)])  # outgrows the buffers
    twins.train([plain_batch(5, samples=4)])  # an epoch's last batch
    assert graphs == {"recorded": 2, "replayed": 4}
    for optimizers in twins.optimizers:
        optimizers[0].param_groups[0]["lr"] = 0.2
    version = twins.models[0].head.weight._version
    twins.train([plain_batch(6, ids) for ids in (9, 300, 20)], steady=True)
    assert graphs == {"recorded": 2, "replayed": 7} and twins.models[0].head.weight._version > version
    good = plain_batch(7)
    twins.refuse(good._replace(ids=good.ids + ROWS), "step 13: feature 'input' has id")
    twins.train([good])
    twins.check()

    monkeypatch.setattr(replay, "MOST_RECORDINGS", 2)
    twins.train(batches(0, 3, samples=3))
    assert graphs["recorded"] == 2, "recordings in use were dropped"
    monkeypatch.setattr(replay, "_IDLE_STEPS_BEFORE_EVICTION", 3)
    twins.train(batches(0, 2, samples=3))
    assert graphs["recorded"] == 3 and len(twins.step._training.recorder.recordings) == 2
    twins.check()
    assert graphs_compiled() == 1


def test_dense_gradient_tables_and_reloaded_state(device, graphs, monkeypatch):
    delay_verdicts(monkeypatch)
    twins = Twins(device, optimize=lambda model: [torch.optim.Adam(model.parameters(), lr=0.01)], **REPLAY)
    twins.train(batches(0, 4))
    twins.train(batches(4, 7), steady=True)
    twins.check()
    for (optimizer,) in twins.optimizers:  # its tensors move, so the recording is void
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    twins.train(batches(7, 11))
    twins.check()
    assert graphs == {"recorded": 2, "replayed": 4}


def test_a_trained_tensor_that_is_no_parameter_stays_in_place(device, graphs):
    def build(device):
        scale = torch.ones(1, device=device, requires_grad=True)

        class Scaled(Plain):
            def forward(self, batch):
                return super().forward(batch._replace(labels=batch.labels * scale))

            def trained(self):
                return [scale, *self.parameters()]

        return Scaled().to(device)

    twins = Twins(device, build, lambda model: [torch.optim.SGD(model.trained(), lr=0.05)], **REPLAY)
    twins.train(batches(0, 6))
    twins.check()
    assert graphs["replayed"] == 3


class ReadsItsIds(Plain):
    def forward(self, batch):
        return super().forward(batch._replace(labels=batch.labels + batch.ids.float().mean() / ROWS))


def test_ids_that_the_model_reads_are_not_padded(device, graphs, monkeypatch):
    monkeypatch.setattr(replay, "_STEPS_BEFORE_JUDGING", 4)
    twins = Twins(device, lambda device: ReadsItsIds().to(device), **REPLAY)
    with pytest.warns(SlowPathWarning, match="only 0 of the first 4 steps were replayed"):
        twins.train(batches(0, 4))
    twins.train(batches(0, 5, ids=20))
    twins.check()
    assert graphs == {"recorded": 1, "replayed": 2}


class WritesItsBatch(Plain):
    def forward(self, batch):
        batch.labels[:, None].mul_(0.5)
        return super().forward(batch)


class FiltersItsBatch(Plain):
    def forward(self, batch):
        loss, scores = super().forward(batch)
        return loss + scores[batch.labels > 0].sum() / 10, scores


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (WritesItsBatch, {}, "writes to a tensor"),
        (FiltersItsBatch, {}, "depends on the batch's contents"),
        (Plain, {"accumulation_steps": 2}, "accumulates"),
    ],
    ids=["writes", "filters", "accumulates"],
)
def test_a_step_that_cannot_be_replayed_says_why(device, graphs, model, options, reason):
    twins = Twins(device, lambda device: model().to(device), **options, **REPLAY)
    with pytest.warns(SlowPathWarning, match=f"without a CUDA graph, because .*{reason}"):
        twins.train(batches(0, 3))
    twins.refuse(plain_batch(3)._replace(ids=torch.full((13,), -1)), "step 4: .*has id -1")
    twins.train(batches(3, 6))
    twins.check()
    assert not graphs


def test_a_failed_recording_loses_no_step(device, graphs, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(capture.Pool, "capture", fail)
    twins = Twins(
        device, optimize=lambda model: [torch.optim.Adagrad(model.parameters(), 0.1, 0.5, eps=1e-3)], **REPLAY
    )
    with pytest.warns(SlowPathWarning, match="one failed: operation not permitted"):
        twins.train(batches(0, 5))
    twins.check()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_dropout_draws_new_numbers_in_each_replay():
    class Dropping(Plain):
        def forward(self, batch):
            return super().forward(batch)[0], nn.functional.dropout(batch.dense.repeat(1, 20))

    twins, batch = (
        Twins(torch.device("cuda"), lambda device: Dropping().to(device), **REPLAY),
        plain_batch(0).to("cuda"),
    )
    kept = [twins.step(batch)[1] != 0 for _ in range(7)]
    assert len({tuple(each.flatten().tolist()) for each in kept}) == 7
