"""A compiled model on some device, and its eager twin on the CPU."""

import contextlib
import copy
import sys
from typing import NamedTuple

import pytest
import torch
from torch import nn

import compilepath
from compilepath.runtime import pending_checks

ROWS = 30
CLOSE = {"rtol": 1e-3, "atol": 1e-4, "check_device": False}


@contextlib.contextmanager
def never_waiting(device):
    """On a GPU, anything that makes the host wait for the stream is an error."""
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def never_draining(graph_launches=None):
    """On the simulator, the host may wait but must leave work queued. A real GPU counts nothing."""
    simulator = sys.modules.get("simcuda")
    if simulator is None:
        yield
        return
    with simulator.lagging(), simulator.counted() as counts:
        yield
    assert not (counts.drains or counts.refused or counts.escaped or counts.uncomputed), counts
    assert graph_launches in (None, counts.graph_launches), counts


def delay_checks(monkeypatch):
    """As when the host runs far ahead of the GPU."""
    monkeypatch.setattr(pending_checks, "has_arrived", lambda step: False)


class Plain(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.table = nn.EmbeddingBag(ROWS, 4, mode="sum", sparse=sparse)
        self.norm, self.head = nn.BatchNorm1d(3), nn.Linear(7, 1)

    def forward(self, batch):
        pooled = self.table(batch.ids, batch.offsets, batch.weights)
        scores = self.head(torch.cat([self.norm(batch.dense), pooled / 8], 1))[:, 0]
        return (scores - batch.labels).pow(2).mean(), scores


class PlainBatch(NamedTuple):
    dense: torch.Tensor
    ids: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor
    labels: torch.Tensor

    def to(self, device):
        return self._make(each.to(device, copy=True) for each in self)


def plain_batch(seed, ids=None, samples=6):
    random = torch.Generator().manual_seed(seed)
    ids = 10 + seed if ids is None else ids
    offsets = torch.randint(0, ids + 1, (samples,), generator=random).sort().values
    offsets[0] = 0
    dense, labels = torch.randn(samples, 3, generator=random), torch.randn(samples, generator=random)
    return PlainBatch(
        dense, torch.randint(0, ROWS, (ids,), generator=random), offsets, torch.rand(ids, generator=random), labels
    )


def sgd(model):
    return [torch.optim.SGD(model.parameters(), lr=0.05)]


class Twins:
    """`build(device)` gives a model, and `optimize(model)` a list of optimizers."""

    def __init__(self, device, build=lambda device: Plain().to(device), optimize=sgd, **options):
        self.device, self.models, self.options = device, [], options
        for each in (device, torch.device("cpu")):
            torch.manual_seed(0)
            self.models.append(build(each))
        self.optimizers = [optimize(model) for model in self.models]
        self.step = compilepath.compile_step(self.models[0], self.optimizers[0], kernels="triton", **options)
        self._outputs, self._expected = [], []

    def train(self, batches, steady=False):
        for batch in batches:
            moved = batch.to(self.device)
            with self._steadily() if steady else contextlib.nullcontext():
                self._outputs.append(self.step(moved))
            self.train_twin(batch)

    def _steadily(self):
        """A step that accumulates waits for its checks, which are followed by the rest of it."""
        return never_draining() if "accumulation_steps" in self.options else never_waiting(self.device)

    def train_twin(self, batch):
        window = self.options.get("accumulation_steps", 1)
        output = self.models[1](batch)
        (output[0] / window).backward()
        self._expected.append(output)
        if len(self._expected) % window == 0:
            if "max_grad_norm" in self.options:
                stepped = [p for each in self.optimizers[1] for group in each.param_groups for p in group["params"]]
                nn.utils.clip_grad_norm_(stepped, self.options["max_grad_norm"])
            for optimizer in self.optimizers[1]:
                optimizer.step()
                optimizer.zero_grad()

    def refuse(self, batch, message):
        """The error comes at once, or else from `check`. Nothing changes."""
        self.step.check()
        before = copy.deepcopy(self.state(0))
        with pytest.raises(compilepath.InvalidBatchError, match=message):
            self.step(batch.to(self.device))
            self.step.check()
        torch.testing.assert_close(self.state(0), before, rtol=0, atol=0)

    def state(self, side):
        attached = [each for p in self.models[side].parameters() for each in getattr(p, "_in_backward_optimizers", ())]
        return self.models[side].state_dict(), [each.state_dict()["state"] for each in self.optimizers[side] + attached]

    def check(self):
        """Outputs are compared only now, so they must have outlived the steps after theirs."""
        self.step.check()
        torch.testing.assert_close(self._outputs, self._expected, **CLOSE)
        torch.testing.assert_close(self.state(0), self.state(1), **CLOSE)
