"""The order of copies, waits and `record_stream` calls in the sharded pipeline. The simulator cannot see a race."""

from collections import defaultdict

import pytest
import torch

from compilepath import batches
from compilepath.distributed import streams
from compilepath.runtime.trainer import Trainer

pytest.importorskip("torchrec")

import sharded_jobs
from support import batch

from compilepath.distributed.collection import ShardedCollection
from compilepath.distributed.input_dist import InputDist


def test_every_tensor_of_a_batch_is_found_and_copied():
    given = {"parts": [batch(0, variable=True, weighted=True)]}
    (dense, features, labels) = given["parts"][0]
    expected = [dense, labels, features.values(), features.lengths(), features.weights(), features.inverse_indices()[1]]
    assert set(map(id, expected)) <= set(map(id, batches.find(given)))
    copy, _ = streams.Copier(torch.device("cpu")).send(given)
    addresses = [{tensor.data_ptr() for tensor in batches.find(each)} for each in (given, copy)]
    assert not addresses[0] & addresses[1]
    torch.testing.assert_close(batches.find(copy), batches.find(given))


def memory_of(tensor):
    return tensor.untyped_storage().data_ptr()


def current():
    return torch.cuda.current_stream().cuda_stream


class Ledger:
    """torch's two rules for a tensor that another stream made: wait for that stream, and record the use."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self._made, self._events = {}, {}
        self._follows, self._recorded = defaultdict(set), defaultdict(set)  # by stream: memory
        self.handed_over, self.faults = set(), []
        self.after(torch.cuda.Stream, "record_event", self._note_event)
        self.after(torch.cuda.Stream, "wait_event", self._note_wait)
        self.after(torch.Tensor, "record_stream", self._note_use)

    def after(self, owner, name, note):
        original = getattr(owner, name)

        def noted(*args, **kwargs):
            result = original(*args, **kwargs)
            note(result, *args)
            return result

        self._monkeypatch.setattr(owner, name, noted)

    def _note_event(self, event, stream, *_):
        self._events[event] = set(self._follows[stream.cuda_stream])

    def _note_wait(self, _, stream, event):
        self._follows[stream.cuda_stream] |= self._events.get(event, set())

    def _note_use(self, _, tensor, stream):
        self._recorded[stream.cuda_stream].add(memory_of(tensor))

    def made(self, value):
        for tensor in self._on_device(value):
            if memory_of(tensor) not in self._made:
                self._made[memory_of(tensor)] = current(), tensor  # kept, so that its address is not used again
                self._follows[current()].add(memory_of(tensor))

    def read(self, value, stage):
        for memory in {memory_of(tensor) for tensor in self._on_device(value)} & self._made.keys():
            maker, tensor = self._made[memory]
            if maker != current():
                self.handed_over.add((stage, maker, current()))
                for rule, kept in (("wait", self._follows), ("record_stream", self._recorded)):
                    if memory not in kept[current()]:
                        self.faults.append(f"{stage}: no {rule} for a tensor of shape {tuple(tensor.shape)}")

    def _on_device(self, value):
        return [tensor for tensor in batches.find(value) if tensor.is_cuda and tensor.numel()]


@pytest.mark.quick
def test_each_stream_waits_for_what_it_reads_and_keeps_its_memory(one_rank, monkeypatch):
    pair = sharded_jobs.pair_of("pipeline", mode="reduce-overhead")
    loader = (sharded_jobs.harness.batch(step, samples=6, variable=True) for step in range(9))
    pair.pipeline.progress(loader)
    ledger = Ledger(monkeypatch)
    ledger.after(streams, "_map_parts", lambda moved, *_: ledger.made(moved))
    ledger.after(InputDist, "pack", lambda sent, _, order, raw, pads: (ledger.read(raw, "ids"), ledger.made(sent)))
    ledger.after(
        ShardedCollection, "inputs", lambda inputs, _, sent, received: ledger.read((sent, received), "unpacking")
    )
    ledger.after(Trainer, "train", lambda output, _, args, kwargs: ledger.read(args, "step"))
    for _ in range(4):
        pair.pipeline.progress(loader)
    assert not ledger.faults
    assert {stage for stage, _, _ in ledger.handed_over} == {"ids", "unpacking", "step"}
    assert len({stream for _, *both in ledger.handed_over for stream in both}) == 3

    # The ledger does see both kinds of omission.
    monkeypatch.setattr(streams, "receive", lambda value, ready, device: ready.synchronize())
    for _ in range(2):
        pair.pipeline.progress(loader)
    assert any("no wait" in each for each in ledger.faults) and any(
        "no record_stream" in each for each in ledger.faults
    )
