"""Recording and replaying steps, against eager."""

import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from twins import ROWS, Plain, Twins, delay_checks, plain_batch

from compilepath._compat.compiler import graphs_compiled
from compilepath.compiler.capacities import capacity_for, is_snug
from compilepath.distributed.bag_capacities import BagCapacities
from compilepath.errors import SlowPathWarning
from compilepath.kernels import clock
from compilepath.optim import resting
from compilepath.runtime import cuda_graphs, replay

REPLAY = {"mode": "reduce-overhead"}
pytestmark = pytest.mark.filterwarnings("error::compilepath.errors.SlowPathWarning")


def batches(first, end, **options):
    return [plain_batch(seed, **options) for seed in range(first, end)]


def test_padding_adds_at_most_a_quarter_and_few_recordings_serve_noisy_counts():
    for count in range(0, 100_000, 7):
        assert count <= capacity_for(count) <= max(4096, 1.25 * count) and is_snug([capacity_for(count)], [count])
    recorder, noise = replay.Recorder(), random.Random(0)
    for _ in range(2000):
        counts = [int(noise.gauss(mean, mean / 25)) for mean in (100_000, 65_536, 9_000)]
        recording = recorder.smallest_for((), counts)
        if recording is None or not is_snug(recording.capacities, counts):
            recorder.recordings.append(SimpleNamespace(sizes=(), capacities=list(map(capacity_for, counts))))
    assert len(recorder.recordings) <= 8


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
    twins.refuse(good._replace(ids=good.ids + ROWS), "step 13: feature 'input of .*' has id")
    twins.train([good])
    twins.check()

    monkeypatch.setattr(replay, "MAX_RECORDINGS", 2)
    twins.train(batches(0, 3, samples=3))
    assert graphs["recorded"] == 2, "recordings in use were dropped"
    monkeypatch.setattr(replay, "_IDLE_STEPS_BEFORE_EVICTION", 3)
    twins.train(batches(0, 2, samples=3))
    assert graphs["recorded"] == 3 and len(twins.step._trainer.training.recorder.recordings) == 2
    twins.check()
    assert graphs_compiled() == 1


def test_tables_under_adam_and_reloaded_state(device, graphs, monkeypatch):
    delay_checks(monkeypatch)
    twins = Twins(device, optimize=lambda model: [torch.optim.Adam(model.parameters(), lr=0.01)], **REPLAY)
    twins.train(batches(0, 4))
    twins.train(batches(4, 7), steady=True)
    twins.check()
    for (optimizer,) in twins.optimizers:  # its tensors move, so the recording is void
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    twins.train(batches(7, 11))
    twins.check()
    assert graphs == {"recorded": 2, "replayed": 4}


class OneTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(ROWS, 16)

    def forward(self, batch):
        rows = self.table(batch.ids[:6])
        return (rows.sum(1) - batch.labels).square().mean(), rows


def test_rows_rest_across_replays_bad_batches_and_reads(device, graphs, monkeypatch):
    """At these betas a row rests after about five steps."""
    delay_checks(monkeypatch)
    optimize = lambda model: [torch.optim.Adam(model.parameters(), 0.01, (0.02, 0.9), eps=1e-3)]  # noqa: E731
    twins = Twins(device, lambda device: OneTable().to(device), optimize, **REPLAY)
    every = [plain_batch(seed, 9) for seed in range(20)]
    few = [each._replace(ids=each.ids % 2) for each in every]
    twins.train(every[:4])
    twins.train(few[4:12], steady=True)
    twins.refuse(few[0]._replace(ids=few[0].ids + ROWS), "has id")
    twins.train(few[12:14])
    state = twins.optimizers[0][0].state[twins.models[0].table.weight]["exp_avg"]
    (written,) = (rows.records[0][1] for rows in resting._known.values() if rows._states[0][0] is state)
    assert (written.cpu() >= clock.AT_REST).tolist() == [False] * 2 + [True] * (ROWS - 2)
    for part in (every[14:17], every[17:]):
        twins.train(part)
        twins.check()
    assert graphs["recorded"] == 1


class Fields(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ROWS, dim) for dim in (4, 1))

    def forward(self, batch):
        rows = torch.cat([table(batch.ids[at : at + 6]) for at, table in enumerate(self.tables)], 1)
        return (rows.sum(1) - batch.labels).square().mean() + 0.01 * self.tables[0].weight.square().sum(), rows


def test_joined_lookups_with_a_penalty_and_a_traced_optimizer(device, graphs):
    optimize = lambda model: [torch.optim.NAdam(model.parameters(), lr=0.01, eps=1e-3)]  # noqa: E731
    twins = Twins(device, lambda device: Fields().to(device), optimize, max_grad_norm=0.5, **REPLAY)
    twins.train([plain_batch(seed, 9) for seed in range(6)])
    good = plain_batch(7, 9)
    twins.refuse(good._replace(ids=good.ids + ROWS), "has id")
    twins.train([good])
    twins.check()
    assert graphs["replayed"] >= 3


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


@pytest.mark.quick
def test_one_recording_serves_every_batch_of_an_accumulation_window(device, graphs):
    def optimize(model):
        dense = [*model.head.parameters(), *model.norm.parameters()]
        return [torch.optim.Adagrad(model.table.parameters(), 0.1, eps=1e-3), torch.optim.Adam(dense, 0.01)]

    twins = Twins(device, optimize=optimize, accumulation_steps=3, max_grad_norm=0.5, **REPLAY)
    twins.train(batches(0, 7))
    bad = plain_batch(3)._replace(ids=torch.full((13,), -1))
    for seed in range(7, 10):  # at each place in the window, none of which it takes
        twins.refuse(bad, "has id -1")
        twins.train([plain_batch(seed)], steady=True)
    twins.train(batches(10, 12), steady=True)
    twins.check()
    assert graphs == {"recorded": 2, "replayed": 9}  # again once the optimizers have their state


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
    ("model", "reason"),
    [
        (WritesItsBatch, "writes to a tensor"),
        (FiltersItsBatch, "depends on the batch's contents"),
    ],
    ids=["writes", "filters"],
)
def test_a_step_that_cannot_be_replayed_says_why(device, graphs, model, reason):
    twins = Twins(device, lambda device: model().to(device), **REPLAY)
    with pytest.warns(SlowPathWarning, match=f"without a CUDA graph, because .*{reason}"):
        twins.train(batches(0, 3))
    twins.refuse(plain_batch(3)._replace(ids=torch.full((13,), -1)), "step 4: .*has id -1")
    twins.train(batches(3, 6))
    twins.check()
    assert not graphs


def test_a_failed_recording_loses_no_step(device, graphs, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(cuda_graphs.Pool, "capture", fail)
    twins = Twins(
        device, optimize=lambda model: [torch.optim.Adagrad(model.parameters(), 0.1, 0.5, eps=1e-3)], **REPLAY
    )
    with pytest.warns(SlowPathWarning, match="one failed: operation not permitted"):
        twins.train(batches(0, 5))
    twins.check()


@torch.library.custom_op("compilepath_tests::read_on_host", mutates_args=())
def read_on_host(values: torch.Tensor) -> torch.Tensor:
    """Waits for the device, and has no tag that says so."""
    return values + 0 * float(values[0])


read_on_host.register_fake(torch.empty_like)


@pytest.mark.quick
def test_a_refused_recording_leaves_random_numbers_and_the_allocator_working(gpu):
    class Reading(Plain):
        def forward(self, batch):
            return super().forward(batch._replace(labels=read_on_host(batch.labels)))

    twins = Twins(gpu, lambda device: Reading().to(device), **REPLAY)
    with pytest.warns(SlowPathWarning, match="one failed"):
        twins.train(batches(0, 5))
    twins.check()
    assert not torch.equal(torch.rand(8, device=gpu), torch.rand(8, device=gpu))
    stream, addresses = torch.cuda.Stream(), set()
    for _ in range(8):
        shared = torch.empty(1 << 20, device=gpu)
        shared.record_stream(stream)
        addresses.add(shared.data_ptr())
        del shared
        torch.cuda.synchronize()
    assert len(addresses) <= 2


@pytest.mark.quick
def test_a_replay_checks_the_models_own_indices(gpu, monkeypatch):
    class Classifying(Plain):
        def forward(self, batch):
            _, scores = super().forward(batch)
            return nn.functional.cross_entropy(torch.stack([scores, -scores], 1), batch.labels.long()), scores

    delay_checks(monkeypatch)
    twins = Twins(gpu, lambda device: Classifying().to(device), **REPLAY)
    good = [each._replace(labels=(each.labels > 0).float()) for each in batches(0, 6)]
    twins.train(good[:3])
    twins.refuse(good[3]._replace(labels=good[3].labels + 7), "step 4: ")
    twins.train(good[3:], steady=True)
    twins.check()
    assert twins.step._trainer.training.recorder.replayed == 4


def test_dropout_draws_new_numbers_in_each_replay(gpu):
    class Dropping(Plain):
        def forward(self, batch):
            return super().forward(batch)[0], nn.functional.dropout(batch.dense.repeat(1, 20))

    twins, batch = (
        Twins(torch.device("cuda"), lambda device: Dropping().to(device), **REPLAY),
        plain_batch(0).to("cuda"),
    )
    kept = [twins.step(batch)[1] != 0 for _ in range(7)]
    assert len({tuple(each.flatten().tolist()) for each in kept}) == 7


def test_a_sharded_variable_batch_keeps_its_sizes_and_recovers_from_an_outlier():
    capacities, noise, seen = BagCapacities(20), np.random.default_rng(0), []
    for number in range(3000):
        bags = noise.poisson(4000 if number == 500 else 500, 20)
        seen.append(capacities.holding(bags, 4096))
        assert (bags <= seen[-1]).all() and (seen[-1] <= np.maximum(bags, 4096)).all()
    assert len({tuple(each) for each in seen}) <= 5 and seen[-1].sum() < 1.5 * 500 * 20
