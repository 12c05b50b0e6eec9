"""`CompiledAutogradPipeline` on one process."""

import copy
import pickle
import signal

import pytest
import torch
from support import CLOSE, Ranker, batch, graphs_compiled, in_backward, loop_step, training_state
from torch import nn
from torch._dynamo.utils import counters

import compilepath

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")


def build():
    torch.manual_seed(0)
    head = nn.Sequential(nn.Linear(27, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
    model = in_backward(Ranker(head=head), torch.optim.Adagrad, eps=1e-3)
    return model, torch.optim.Adam(head.parameters(), lr=0.01, eps=1e-3)


class Twins:
    def __init__(self, forward=None, **options):
        self.ours, self.eager = build(), build()
        self.forward = forward or (lambda model, batch: model(batch))
        custom = forward and (lambda batch: forward(self.ours[0], batch))
        self.pipeline = compilepath.CompiledAutogradPipeline(*self.ours, "cpu", custom_model_fwd=custom, **options)

    def expect(self, loader, seeds, **options):
        def summed(each):
            losses, output = self.forward(self.eager[0], each)
            return losses.sum(), output

        for seed in seeds:
            _, expected = loop_step(summed, self.eager[1], batch(seed, **options))
            torch.testing.assert_close(self.pipeline.progress(loader), expected, **CLOSE)
        torch.testing.assert_close(training_state(*self.ours), training_state(*self.eager), rtol=1e-3, atol=1e-4)

    def expect_end(self, loader):
        with pytest.raises(StopIteration):
            self.pipeline.progress(loader)


class Loader:
    """Unlike a generator, it goes on after an error."""

    def __init__(self, items):
        self._items = iter(items)

    def __next__(self):
        item = next(self._items)
        if isinstance(item, Exception):
            raise item
        return batch(item, variable=True) if isinstance(item, int) else item


def test_every_batch_trains_once_and_in_order_whatever_the_loader_does():
    twins = Twins()
    pipeline, schedules = (
        twins.pipeline,
        [torch.optim.lr_scheduler.StepLR(o, 1, 0.9) for _, o in (twins.ours, twins.eager)],
    )
    for count in (2, 0, 1, 5):
        loader = Loader(range(count))
        twins.expect(loader, range(count), variable=True)
        twins.expect_end(loader)
        twins.expect_end(loader)
        for schedule in schedules:
            schedule.step()

    twins.expect(Loader(range(3)), [0], variable=True)
    assert pipeline.detach() is twins.ours[0]
    pipeline.attach()
    twins.expect(Loader([7, 8]), [1, 2, 7, 8], variable=True)

    bad = batch(0, variable=True)
    bad.features.values()[0] = -1
    loader = Loader([0, OSError("disk"), 1, bad, 2, batch(3, variable=True, longest=0)])
    twins.expect(loader, [0], variable=True)
    with pytest.raises(OSError, match="disk"):
        pipeline.progress(loader)
    twins.expect(loader, [1], variable=True)
    with pytest.raises(compilepath.InvalidBatchError, match="'a'"):
        pipeline.progress(loader)
    twins.expect(loader, [2], variable=True)
    twins.expect(loader, [3], variable=True, longest=0)
    twins.expect_end(loader)
    assert counters["compiled_autograd"]["captures"] == 1 and graphs_compiled() == 2 and not counters["graph_break"]

    for model, _ in (twins.ours, twins.eager):
        model.eval()
    loader = Loader([4, 5])
    for seed in (4, 5):
        torch.testing.assert_close(pipeline.progress(loader), twins.eager[0](batch(seed, variable=True))[1], **CLOSE)
    for model, _ in (twins.ours, twins.eager):
        model.train()
    twins.expect(Loader([6]), [6], variable=True)
    assert graphs_compiled() == 3
    assert not torch._dynamo.compiled_autograd.compiled_autograd_enabled


def test_a_custom_forward_with_several_losses_that_leaves_batches_for_the_next_epoch():
    def forward(model, each):
        loss, scores = model(each)
        return torch.stack([loss, scores.abs().mean()]), {"scores": scores}

    twins = Twins(forward, execute_all_batches=False, enqueue_batch_after_forward=True)
    loader = map(batch, range(4))
    twins.expect(loader, [0, 1])
    twins.expect_end(loader)
    twins.expect(map(batch, range(4, 7)), [2, 3, 4])
    twins.pipeline.reset()
    twins.expect(map(batch, range(10, 13)), [10])


class Refilling:
    """As a loader with persistent workers, it is its own iterator in every epoch. It also has one set of buffers."""

    def __init__(self):
        self._buffers = batch(0, 6)
        self._ids = torch.zeros(100, dtype=torch.int64)

    def epoch(self, seeds):
        self._seeds = iter(seeds)
        return self

    def __next__(self):
        (dense, features, labels), buffers = batch(next(self._seeds), 6), self._buffers
        buffers.dense.numpy()[:], buffers.labels.numpy()[:] = dense, labels
        buffers.features._lengths.copy_(features.lengths())
        buffers.features._values = self._ids[: len(features.values())].copy_(features.values())
        return buffers


def test_one_iterator_with_one_set_of_buffers_serves_every_epoch_and_interrupts_lose_nothing():
    twins, loader = Twins(), Refilling()
    pipeline = twins.pipeline
    for seeds in ([0, 1, 2, 3], [4], [5, 6]):
        twins.expect(loader.epoch(seeds), seeds, samples=6)
        twins.expect_end(loader)
    pipeline.fill_pipeline(loader.epoch([7, 8]))
    assert torch.equal(pipeline.batches[1].dense, batch(8, 6).dense)
    pipeline.reset()

    def seeds():
        for seed in range(5):
            if seed in (0, 3):
                signal.raise_signal(signal.SIGINT)
            yield seed

    loader.epoch(seeds())
    for first, end in ((0, 1), (1, 5)):
        with pytest.raises(KeyboardInterrupt):
            pipeline.progress(loader)
        twins.expect(loader, range(first, end), samples=6)
    twins.expect_end(loader)


def test_what_torchrecs_loops_read_is_there_and_the_rest_is_refused():
    model, optimizer = build()
    pipeline = compilepath.CompiledAutogradPipeline(model, optimizer, "cpu")
    assert (pipeline._model, pipeline._optimizer, pipeline._device) == (model, optimizer, torch.device("cpu"))
    with pytest.raises(AttributeError, match="stages are not TrainPipelineSparseDist's"):
        pipeline.register_backward_hook(None, None)
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="cannot be copied or pickled"):
            duplicate(pipeline)


def test_an_unknown_argument_is_refused():
    with pytest.raises(TypeError, match="execute_all"):
        compilepath.CompiledAutogradPipeline(*build(), "cpu", execute_all=True)
