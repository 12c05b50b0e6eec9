"""More of what every rank runs: the features of large jobs, each beside stock TorchRec on the same ranks."""

import os
import warnings
from unittest import mock

import cases
import harness
import pytest
import support
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from cases import ROW_ADAGRAD, Sequences, assert_same_shards, job, set_id, small_specs, spoiled
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from harness import (
    CPU,
    REPLICATED,
    ROW_WISE,
    Pair,
    Ranker,
    Spec,
    columns,
    dense_parameters,
    on,
    shard,
    steps,
)
from support import CLOSE, ROWS, graphs_compiled
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torchrec import KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import sharding_plan
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs_registry
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.modules import mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from without_inductor import EVERY_ENTRY, interpret

import compilepath
from compilepath import InvalidBatchError, SlowPathWarning, testing
from compilepath._compat import compiler

DECAYED = (ROW_ADAGRAD[0], {**ROW_ADAGRAD[1], "weight_decay": 0.1})  # FBGEMM's kernels serve it


def interpreted(case):
    """Two of these cases stand for all under Inductor, unless every entry is asked for."""
    return case if EVERY_ENTRY else mock.patch.object(compiler, "run_inductor", interpret)(case)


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


def _quantized_jobs(kind, *precisions, replica=REPLICATED):
    specs = {**small_specs(), "rows": Spec("a", ROW_WISE, optimizer=ROW_ADAGRAD), "split": Spec("b", columns(1, 0))}
    specs["replica"] = Spec("d", replica)
    if kind is Sequences:
        specs = {"first": Spec("ab", on(0)), "second": Spec("c", on(1)), "rows": Spec("d", ROW_WISE)}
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


def inductor_rounds_as_stock_and_overlaps_the_reduction():
    ours, stock = _quantized_jobs(Ranker, CommType.BF16, CommType.FP16, None, 100.0, replica=on(1))
    follow_stock(step := stepper("step", *ours), stock, close=UNROUNDED)
    assert_same_shards(ours, stock)
    with torch.profiler.profile() as profile:
        step(batch(0))
    watched = ("_c10d_functional::", "compilepath::update_tables")
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    names = [each.name.partition("::")[2].rstrip("_") for each in events if each.name.startswith(watched)]
    assert names[-5:] == ["all_to_all_single", "all_reduce", "wait_tensor", "update_tables", "wait_tensor"], names


@interpreted
@mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2")
def tables_on_two_hosts_match_stock():
    def on_one_host(*arguments):
        placed = columns(3, 2)(*arguments)
        placed.sharding_type = "table_column_wise"
        return placed

    host, grid = sharding_plan.table_row_wise, sharding_plan.grid_shard
    specs = {
        "near": Spec("ab", host(0), 4, optimizer=ROW_ADAGRAD, rows=41),
        "whole": Spec("a", on(1)),
        "grid": Spec("c", grid([1, 0]), 256),
        "far": Spec("d", host(1), 12),
        "rows": Spec("b", ROW_WISE),
        "split": Spec("d", on_one_host, 16),
    }
    ours, stock = job(specs), job(specs)
    step, before = stepper("step", *ours), graphs_compiled()
    follow_stock(step, stock)
    assert_same_shards(ours, stock)
    assert graphs_compiled() == before + 1

    # Stock cannot run these batches on gloo. Only one host has row-wise shards.
    specs = {"far": Spec("ab", host(1), mean=True), "sums": Spec("c", host(1), 4), "replica": Spec("d", REPLICATED)}
    Pair(lambda: Ranker(specs), {"tables": specs}).train([*steps(2), *steps(2, variable=True), *steps(1, longest=0)])


class StockBatches(Ranker):
    def forward(self, batch):
        return super().forward(support.Batch(batch.dense_features, batch.sparse_features, batch.labels))


@interpreted
def groups_that_each_hold_all_tables_match_stock():
    """Each group trains its own copy until `sync`. A bad batch stops the other group too."""
    whole = {"first": Spec("ab", on(0), optimizer=ROW_ADAGRAD), "replica": Spec("d", REPLICATED)}
    split = {"rows": Spec("c", ROW_WISE, optimizer=ROW_ADAGRAD), "columns": Spec("a", columns(0, 1), 16)}
    for route, group_size, specs in [("step", 2, whole | split), ("wrapper", 1, whole)]:
        ours, stock = (job(specs, group_size=group_size) for _ in range(2))
        step = stepper(route, *ours)
        follow_stock(step, stock, range(2))
        bad, before = batch(9), graphs_compiled()
        bad.features.values()[0] = ROWS if dist.get_rank() == 3 else 0
        with pytest.raises(InvalidBatchError, match="has id 40"):
            step(bad)
        assert_same_shards(ours, stock)
        for model, _ in (ours, stock):
            model.sync()
        follow_stock(step, stock, range(2, 4))
        assert_same_shards(ours, stock)
        assert graphs_compiled() == before

    ours, stock = (job(whole, StockBatches, group_size=2) for _ in range(2))
    for kind, side in ((compilepath.CompiledAutogradPipeline, ours), (TrainPipelineSparseDist, stock)):
        pipeline = kind(*side, CPU, dmp_collection_sync_interval_batches=2)
        loader = (Batch(*batch(number)) for number in range(4))
        for _ in range(4):
            pipeline.progress(loader)
    assert_same_shards(ours, stock)


class Positioned(Ranker):
    def __init__(self, specs, as_collection=False):
        super().__init__(specs, weighted=True)
        lengths = {"a": 4, "c": 6, "d": 5}
        if as_collection:
            processors = PositionWeightedModuleCollection(lengths)
        else:
            processors = {key: PositionWeightedModule(lengths.get(key, 4)) for key in harness.KEYS}
        self.tables = FeatureProcessedEmbeddingBagCollection(self.tables, processors)
        for name, weights in self.named_parameters():
            if "position" in name:
                nn.init.uniform_(weights, 0.5, 1.5)


@interpreted
def position_weights_train_beside_their_shards():
    specs = {
        "first": Spec("a", on(0), optimizer=DECAYED),
        "second": Spec("bc", on(1)),
        "replica": Spec("d", REPLICATED),
    }
    ours, stock = job(specs, Positioned), job(specs, Positioned)
    step = stepper("step", *ours)
    follow_stock(step, stock)
    with pytest.raises(InvalidBatchError, match=r"feature '.' has a bag of \d+ ids, but only \d position weights"):
        step(batch(3, longest=30 if dist.get_rank() else 4))
    assert_same_shards(ours, stock)

    for route, specs in [
        ("pipeline", {"rows": Spec("ab", ROW_WISE), "split": Spec("cd", columns(1, 0), 16)}),
        ("wrapper", {"only": Spec("abc", on(1)), "replica": Spec("d", REPLICATED)}),
    ]:
        pair = Pair(lambda specs=specs: Positioned(specs, as_collection=True), {"tables": specs}, route)
        pair.train([*steps(2), *steps(1, keys=list("dxcba"))])


def _managed(kind, tables, configs, **options):
    policies = (mc_modules.LFU_EvictionPolicy, mc_modules.DistanceLFU_EvictionPolicy)
    modules = {
        each.name: mc_modules.MCHManagedCollisionModule(each.num_embeddings, CPU, policy(), interval, **options)
        for interval, (each, policy) in enumerate(zip(configs, policies), 2)
    }
    return kind(tables, mc_modules.ManagedCollisionCollection(modules, configs))


class HashedBags(Ranker):
    def __init__(self, specs):
        super().__init__(specs)
        self.tables = _managed(ManagedCollisionEmbeddingBagCollection, self.tables, self.tables.embedding_bag_configs())

    def pool(self, features):
        pooled, _ = self.tables(features)
        return torch.cat([pooled[name] for name in self.names], 1)


class HashedSequences(Sequences):
    def __init__(self, specs):
        super().__init__(specs)
        hashing = {"input_hash_func": torch.remainder, "input_hash_size": 37}
        self.tables = _managed(
            ManagedCollisionEmbeddingCollection, self.tables, self.tables.embedding_configs(), **hashing
        )

    def forward(self, batch):
        rows, _ = self.tables(batch.features)
        scores = self.head(torch.cat([rows[name].to_padded_dense(3) for name in self.names], 1).flatten(1))[:, 0]
        return (scores - batch.labels).pow(2).sum() / 8, scores.detach()


def raw(number, **options):
    """Its ids span all of int64."""
    each = batch(number, **options)
    each.features.values().sub_(3).mul_(2 * 10**17 + 1)
    return each


def _reset(tables, pruned_indices, logical_table_ids, **_):
    """What FBGEMM's CUDA kernel does for row-wise Adagrad. Without one for the CPU, stock cannot evict there."""
    tables.momentum1_host[tables.momentum1_physical_offsets[logical_table_ids] + pruned_indices] = 0


def _follow_evictions(step, stock, numbers):
    """An evicted row is drawn anew."""
    for number in numbers:
        torch.manual_seed(number)
        with mock.patch.object(SplitTableBatchedEmbeddingBagsCodegen, "reset_embedding_weight_momentum", _reset):
            expected = support.loop_step(*stock, raw(number))[1]
        torch.manual_seed(number)
        torch.testing.assert_close(step(raw(number)), expected, **CLOSE)


def _hashed_specs(optimizer=ROW_ADAGRAD):
    return {
        "shared": Spec("ca", ROW_WISE, rows=16, optimizer=ROW_ADAGRAD),
        "other": Spec("bd", ROW_WISE, rows=12, optimizer=optimizer),
    }


def managed_collision_evicts_as_stock():
    for route, kind, specs in [
        ("step", HashedBags, _hashed_specs(DECAYED)),
        ("pipeline", HashedSequences, _hashed_specs()),
    ]:
        ours, stock = job(specs, kind), job(specs, kind)
        step, before = stepper(route, *ours), graphs_compiled()
        follow = _follow_evictions if route == "step" else interpreted(_follow_evictions)
        follow(step, stock, range(4))
        with pytest.raises(InvalidBatchError, match="the lengths sum to"):
            step(spoiled(lambda features: features.lengths().add_(1)))
        follow(step, stock, range(4, 8))
        assert_same_shards(ours, stock)
        assert graphs_compiled() == before + (1 if route == "step" else 2)


@interpreted
def managed_collision_checkpoints_move_both_ways():
    def move(source, target, name):
        states = [{"model": model.state_dict(), **optimizer.state_dict()} for model, optimizer in (source, target)]
        checkpoint.save(states[0], checkpoint_id=cases.FOLDER / name)
        checkpoint.load(states[1], checkpoint_id=cases.FOLDER / name)
        target[0].load_state_dict(states[1]["model"])

    ours, stock, ours_resumed, stock_resumed = (job(_hashed_specs(), HashedBags, seed) for seed in (0, 0, 1, 2))
    _follow_evictions(stepper("step", *ours), stock, range(5))
    move(ours, stock_resumed, "remapped")
    move(stock, ours_resumed, "remapped by stock")
    assert_same_shards(ours_resumed, ours)
    _follow_evictions(stepper("step", *ours_resumed), stock_resumed, range(5, 11))
    assert_same_shards(ours_resumed, stock_resumed)


class Labelled(HashedBags):
    def forward(self, batch):
        loss, scores = super().forward(batch)
        return loss + scores[batch.labels.abs().long() // 50].sum(), scores


@interpreted
def an_eviction_for_a_bad_batch_is_taken_back():
    ours, stock = job(_hashed_specs(), Labelled), job(_hashed_specs(), Labelled)
    step = stepper("step", *ours)
    for number in range(5):
        (bad := raw(20 + number)).labels.fill_(5000)
        with pytest.raises(InvalidBatchError):
            step(bad)
        assert_same_shards(ours, stock)
        _follow_evictions(step, stock, [number])


class Drifting(Ranker):
    """On rank 1, its graph breaks and its compiled results are off."""

    def embed(self, batch):
        if self.is_odd:
            torch._dynamo.graph_break()
        return super().embed(batch) * (1.5 if self.is_odd and torch.compiler.is_compiling() else 1)


@interpreted
def explain_and_the_assertions_leave_a_sharded_model_as_it_was():
    specs = {"first": Spec("abc", on(0), optimizer=ROW_ADAGRAD), "replica": Spec("d", REPLICATED)}
    ours, stock, batches = job(specs, Drifting), job(specs, Drifting), [batch(number) for number in range(3)]
    ours[0].module.is_odd = stock[0].module.is_odd = False
    report = compilepath.explain(ours[0], batches, ours[1])
    assert (len(report.graphs), report.breaks, report.recompiles, report.fallbacks) == (1, (), (), ())
    updates = {table.name: table.update for table in report.tables}
    own = {"tables.embedding_bags.first": "rows"} if dist.get_rank() == 0 else {}
    assert updates == {**own, "tables.embedding_bags.replica": "dense"}
    testing.assert_no_recompiles(ours[0], batches, ours[1])
    testing.assert_matches_eager(ours[0], batches, ours[1])
    with pytest.raises(TypeError, match="a list of batches"):
        testing.assert_one_graph(ours[0], batches[0])

    ours[0].module.is_odd = dist.get_rank() == 1
    with pytest.raises(AssertionError, match=("on rank 1, " * (1 - dist.get_rank())) + "the model does not trace"):
        testing.assert_one_graph(ours[0], batches[:1])
    with pytest.raises(AssertionError, match="differs from eager's"):
        testing.assert_matches_eager(ours[0], batches[:1], ours[1])
    ours[0].module.is_odd = False
    follow_stock(lambda each: support.loop_step(*ours, each)[1], stock)  # DistributedDataParallel still averages
    assert_same_shards(ours, stock)
