"""`CompiledAutogradPipeline` on one process."""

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


def test_an_unknown_argument_is_refused():
    with pytest.raises(TypeError, match="execute_all"):
        compilepath.CompiledAutogradPipeline(*build(), "cpu", execute_all=True)
