"""Sharded jobs on CUDA, for any number of ranks. `python sharded_jobs.py STORE RANK RANKS JOB...` is one rank."""

import contextlib
import datetime
import sys
import warnings
from pathlib import Path

sys.path.extend(str(Path(__file__).parents[1] / each) for each in ("", "ranks"))

import cases
import harness
import pytest
import torch
import torch.distributed as dist
from harness import CLOSE, REPLICATED, ROW_WISE, Pair, Ranker, Spec, columns, on
from torchrec.optim import RowWiseAdagrad
from twins import never_draining

import compilepath

GPU = torch.device("cuda", 0)


class Indexing(Ranker):
    def __init__(self, specs):
        super().__init__(specs)
        self.register_buffer("gains", torch.linspace(0.5, 1, 9))

    def embed(self, batch):
        return super().embed(batch) * self.gains[batch.labels.abs().long(), None]


def pair_of(route, kind=Ranker, **options):
    specs = {
        "first": Spec("ab", on(0), optimizer=(RowWiseAdagrad, {"lr": 0.1, "eps": 1e-3})),
        "rows": Spec("c", ROW_WISE, mean=True),
        "replica": Spec("d", REPLICATED),
    }
    return Pair(lambda: kind(specs), {"tables": specs}, route, device=GPU, **options)


def steadily(graph_launches):
    """gloo passes CUDA tensors through the host, which drains the device, so only one rank can be held to this."""
    return never_draining(graph_launches) if dist.get_world_size() == 1 else contextlib.nullcontext()


def pipeline(mode=None, variable=False, on_device=False, kind=Ranker):
    def batch(step, rank=None):
        return harness.batch(step, rank, samples=6, variable=variable)

    pair, batches = pair_of("pipeline", kind, mode=mode), [batch(step) for step in range(8)]
    batches[3].features.values()[0] = -1
    if on_device:
        batches = [each._make(part.to(GPU) for part in each) for each in batches]
    loader = iter(batches)
    outputs = [pair.pipeline.progress(loader) for _ in range(3)]
    with pytest.raises(compilepath.InvalidBatchError, match="has id -1"):
        pair.pipeline.progress(loader)
    outputs.append(pair.pipeline.progress(loader))
    with steadily(3 if mode else 0):
        outputs += [pair.pipeline.progress(loader) for _ in range(3)]
    expected = [pair.expect(lambda rank, step=step: batch(step, rank)) for step in range(8) if step != 3]
    torch.testing.assert_close(outputs, expected, **CLOSE)
    pair.check()
    if mode:
        assert pair.pipeline._trainer.training.recorder.replayed >= 3
    return pair


def replayed_pipeline():
    """In the end one rank's device refuses a label. The replicas then differ, so that rank must not go on."""
    pair, bad = pipeline("reduce-overhead", variable=True, kind=Indexing), harness.batch(8, samples=6, variable=True)
    if dist.get_rank():
        pair.step(bad)
        return
    bad.labels[0] = 100
    with pytest.raises(compilepath.InvalidBatchError):
        pair.step(bad)
        pair.pipeline.detach()
    with pytest.raises(RuntimeError, match="out of step"):
        pair.step(bad)


def step_from_the_host():
    pair, steps = pair_of("step", mode="reduce-overhead"), harness.steps(6, samples=6)
    pair.train(steps[:4])
    for batch_of in steps[4:]:
        with steadily(1):
            scores = pair.step(batch_of(dist.get_rank()))[1]
        torch.testing.assert_close(scores, pair.expect(batch_of), **CLOSE)
    pair.check()


def sequences():
    specs = {"first": Spec("a", on(0)), "rows": Spec("bd", ROW_WISE), "replica": Spec("c", REPLICATED)}
    pair = Pair(lambda: cases.Sequences(specs), {"tables": specs}, "pipeline", prepare=harness.expanded, device=GPU)
    pair.train([*harness.steps(2), *harness.steps(1, variable=True), *harness.steps(1, longest=0)])


def weighted_columns_with_accumulation():
    specs = {"split": Spec("abc", columns(0, 1)), "replica": Spec("d", REPLICATED)}
    options = {"device": GPU, "accumulation_steps": 2, "mode": "reduce-overhead"}
    pair, ranks = Pair(lambda: Ranker(specs, weighted=True), {"tables": specs}, **options), dist.get_world_size()
    for step, batch_of in enumerate(harness.steps(8, samples=6, weighted=True)):
        outputs = [pair.reference(batch_of(rank)) for rank in range(ranks)]
        with steadily(1) if step > 5 else contextlib.nullcontext():
            scores = pair.step(batch_of(dist.get_rank()))[1]
        torch.testing.assert_close(scores, outputs[dist.get_rank()][1], **CLOSE)
        (sum(loss for loss, _ in outputs) / ranks / 2).backward()
        if step % 2:
            pair.reference_optimizer.step()
            pair.reference_optimizer.zero_grad()
    pair.check()


def own_loop():
    def on_device(batch_of):
        each = batch_of(dist.get_rank())
        return each._make(part.to(GPU) for part in each)

    pair = pair_of("wrapper")
    for batch_of in harness.steps(3):
        torch.testing.assert_close(pair.step(on_device(batch_of))[1], pair.expect(batch_of), **CLOSE)
    pair.check()


if __name__ == "__main__":
    store, rank, ranks, *jobs = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=600), int(ranks), int(rank))
    warnings.simplefilter("error", compilepath.SlowPathWarning)
    for job in jobs:
        globals()[job]()
    dist.destroy_process_group()
