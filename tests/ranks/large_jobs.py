"""More of what every rank runs: the features of large jobs, each beside stock TorchRec on the same ranks."""

import warnings

import harness
import pytest
import support
import torch
import torch.distributed as dist
from cases import ROW_ADAGRAD, Sequences, assert_same_shards, job, set_id, small_specs, spoiled
from harness import CPU, ROW_WISE, Ranker, Spec, columns, dense_parameters, interpreted, shard
from support import CLOSE, ROWS, graphs_compiled
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torchrec import KeyedJaggedTensor
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs_registry

import compilepath
from compilepath import InvalidBatchError, SlowPathWarning


def batch(number, **options):
    """Of one size on all ranks, as stock's row-wise collectives need on gloo."""
    return harness.batch(number, samples=4 + number % 3, **options)


def stepper(route, model, optimizer, **options):
    """Trains on a batch and returns its scores."""
    if route == "pipeline":
        pipeline = compilepath.CompiledAutogradPipeline(model, optimizer, CPU, **options)
        return lambda each: pipeline.progress(iter([each]))
    if route == "step":
        step = compilepath.compile_step(model, optimizer, **options)
        return lambda each: step(each)[1]
    compiled = compilepath.compile(model, **options)
    return lambda each: support.loop_step(compiled, optimizer, each)[1]


def follow_stock(step, stock, numbers=range(3), close=CLOSE, make=batch, **options):
    for number in numbers:
        expected = support.loop_step(*stock, make(number, **options))[1]
        torch.testing.assert_close(step(make(number, **options)), expected, **close)


class Block(nn.Module):
    """It has a table of its own, whose weight FSDP frees between the passes."""

    def __init__(self, width):
        super().__init__()
        self.layer, self.buckets, self.gain = nn.Linear(width, 7), nn.Embedding(4, 7), 1

    def forward(self, inputs):
        return self.layer(inputs).tanh() * self.gain + self.buckets((inputs[:, 0] > 0).long())


class Deep(Ranker):
    def __init__(self, specs, shifts=False):
        super().__init__(specs)
        self.head, self.shifts = nn.Sequential(Block(self.head.in_features), nn.Linear(7, 1)), shifts

    def embed(self, batch):
        given = batch.features
        if self.shifts:
            given = KeyedJaggedTensor(given.keys(), given.values() + 0, lengths=given.lengths())
        return self.pool(given)


def _fsdp_job(whole=False, shifts=False, **options):
    torch.manual_seed(0)
    specs = {**small_specs(), "rows": Spec("a", ROW_WISE, optimizer=ROW_ADAGRAD)}
    model, mesh = shard(Deep(specs, shifts), {"tables": specs}, init_data_parallel=False), init_device_mesh("cpu", (2,))
    plain = model.module
    fully_shard(plain.head[0], mesh=mesh, **options)
    fully_shard(plain if whole else plain.head, mesh=mesh, ignored_params=set(plain.tables.parameters()), **options)
    return model, torch.optim.Adam(dense_parameters(model), lr=0.02, eps=1e-3, foreach=False)


@interpreted
def a_dense_part_under_fully_shard_matches_stock():
    doubles = {"mp_policy": MixedPrecisionPolicy(torch.float64)}
    for route, options in [("step", {}), ("pipeline", {"whole": True, "shifts": True}), ("wrapper", doubles)]:
        ours, stock = _fsdp_job(**options), _fsdp_job(**options)
        step = stepper(route, *ours)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", SlowPathWarning)
            for first in (0, 2):  # the first comes while the inputs are being found
                with pytest.raises(InvalidBatchError, match="has id 40"):
                    step(spoiled(set_id(ROWS)))
                follow_stock(step, stock, range(first, first + 2))
            before = graphs_compiled()
            with torch.profiler.profile() as profile:
                step(batch(4))
            support.loop_step(*stock, batch(4))
            assert graphs_compiled() == before
            assert not any(event.name.startswith("fbgemm::split_embedding") for event in profile.events())
            for model, _ in (ours, stock):
                model.module.head[0].gain = 2
            follow_stock(step, stock, [5])
        assert any("fully_shard gathers" in str(each.message) for each in caught) == (route != "wrapper")
        assert_same_shards(ours, stock)

    ours, (model, optimizer) = _fsdp_job(), _fsdp_job()
    step = compilepath.compile_step(*ours, max_grad_norm=0.1, accumulation_steps=2)
    with pytest.warns(SlowPathWarning, match="fully_shard"):
        for number in range(4):
            step(batch(number))
            (model(batch(number))[0] / 2).backward()
            if number % 2:
                grads = [each.grad for each in dense_parameters(model)]
                norm = torch.cat([getattr(each, "full_tensor", each.clone)().flatten() for each in grads]).norm()
                for each in grads:
                    each.mul_(min(0.1 / (float(norm) + 1e-6), 1))
                optimizer.step()
                optimizer.zero_grad()
    assert_same_shards(ours, (model, optimizer))


def _quantized_jobs(kind, *precisions):
    specs = {**small_specs(), "rows": Spec("a", ROW_WISE, optimizer=ROW_ADAGRAD), "split": Spec("b", columns(1, 0))}
    codecs = get_qcomm_codecs_registry(QCommsConfig(*precisions))
    return [job(specs, kind, qcomm_codecs_registry=codecs) for _ in range(2)]


# Far below what fp16 loses, so that a value which was not rounded shows.
UNROUNDED = {"rtol": 1e-5, "atol": 2e-6}


@interpreted
def quantized_collectives_match_stock_in_half_the_bytes():
    half, brain, full = CommType.FP16, CommType.BF16, CommType.FP32
    for route, kind, precisions, types in [
        ("pipeline", Ranker, (half, brain), ["c10::Half", "c10::BFloat16"]),
        ("wrapper", Ranker, (full, half, None, 100.0), ["float", "c10::Half"]),
        ("step", Sequences, (brain, half), ["c10::BFloat16", "c10::Half"]),
    ]:
        ours, stock = _quantized_jobs(kind, *precisions)
        step = stepper(route, *ours)
        follow_stock(step, stock, close=UNROUNDED)
        assert_same_shards(ours, stock)
        with torch.profiler.profile(record_shapes=True) as profile:
            step(batch(0))
        sent = [each.input_dtypes[0] for each in profile.events() if each.name == "_c10d_functional::all_to_all_single"]
        assert list(dict.fromkeys(sent)) == types

    tables = _quantized_jobs(Sequences, CommType.FP8, half)[0][0].module.tables
    assert "quantizes its collectives to fp8" in tables._compilepath["auto"].obstacle


def quantized_collectives_round_as_stock_under_inductor():
    ours, stock = _quantized_jobs(Ranker, CommType.BF16, CommType.FP16, None, 100.0)
    follow_stock(stepper("step", *ours), stock, close=UNROUNDED)
    assert_same_shards(ours, stock)
