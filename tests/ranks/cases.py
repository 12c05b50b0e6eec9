"""What every rank runs. test_sharded.py lists the cases."""

import datetime
import os
import time
import warnings
from unittest import mock

import pytest
import support
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from harness import (
    CPU,
    KEYS,
    REPLICATED,
    ROW_WISE,
    Pair,
    Ranker,
    Spec,
    bags,
    batch,
    columns,
    dense_parameters,
    expanded,
    interpreted,
    local_parts,
    momentum,
    on,
    shard,
    steps,
)
from support import CLOSE, ROWS, graphs_compiled
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor, optim
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

import compilepath
from compilepath import InvalidBatchError, SlowPathWarning
from compilepath.distributed import sharded_model
from compilepath.embedding.launch import cpp
from scripts import import_script

FOLDER = None  # shared by the ranks
ROW_ADAGRAD = (RowWiseAdagrad, {"lr": 0.1, "eps": 1e-3})


def mixed_specs():
    return {
        "replica": Spec("ad", REPLICATED, 4),
        "rows": Spec("b", ROW_WISE, 8, mean=True, optimizer=ROW_ADAGRAD),
        "first": Spec("ab", on(0), 12, optimizer=ROW_ADAGRAD),
        "split": Spec("c", columns(1, 0, 1), 24),
        "summed": Spec("c", ROW_WISE, 4, rows=41),
        "second": Spec("d", on(1), 8, mean=True),
    }


def small_specs():
    return {"first": Spec("ab", on(0)), "second": Spec("c", on(1)), "replica": Spec("d", REPLICATED)}


def pair_of(specs, route="step", kind=Ranker, **options):
    return Pair(lambda: kind(specs), {"tables": specs}, route, **options)


def spoiled(change, bad_rank=1, **options):
    """This rank's batch. On one rank, `change` edits its features."""
    each = batch(50, **options)
    if dist.get_rank() == bad_rank:
        change(each.features)
    return each


def set_id(value):
    return lambda features: features._values.__setitem__(-1, value)


def one_graph_serves_every_placement_and_batch():
    pair = pair_of(mixed_specs())
    with pytest.raises(InvalidBatchError, match="feature 'd' has id 40"):  # before anything is traced
        pair.step(spoiled(set_id(ROWS)))
    pair.train([lambda rank: batch(9, rank, samples=5 * rank), *steps(1)])  # no rows may cost a graph of its own
    before = graphs_compiled()
    pair.train([*steps(), *steps(variable=True), *steps(1, keys=list("xdcab")), *steps(1, longest=0)])
    pair.train([lambda rank: batch(7, rank, variable=bool(rank)), lambda rank: batch(8, rank, id_type=torch.int32)])
    pair.train([lambda rank: batch(9, rank, samples=5 * rank), *steps(1)])

    for bad_rank, (message, change, options) in enumerate(
        [
            ("feature 'd' has id 40, but its table .* has 40 rows", set_id(ROWS), {}),
            ("feature 'd' has id -5", set_id(-5), {"variable": True}),
            ("negative entry in lengths", lambda features: features._lengths.__setitem__(0, -1), {}),
            ("the lengths sum to", lambda features: features._lengths.add_(1), {}),
            ("ids must be integers", lambda features: setattr(features, "_values", features._values.float()), {}),
            ("feature 'a' is missing", lambda features: features._keys.__setitem__(0, "z"), {}),
            ("duplicate key: feature 'b'", lambda features: features._keys.__setitem__(0, "b"), {}),
            ("inverse_indices hold 99", lambda features: features._inverse_indices[1].fill_(99), {"variable": True}),
            ("no inverse_indices", lambda features: setattr(features, "_inverse_indices", None), {"variable": True}),
        ]
    ):
        with pytest.raises(InvalidBatchError, match=message) as caught:
            pair.step(spoiled(change, bad_rank % 2, **options))
        assert (f"on rank {bad_rank % 2}" in str(caught.value)) == (dist.get_rank() != bad_rank % 2)
    pair.check().train(steps(2, first=20))
    assert graphs_compiled() == before


class Hashing(nn.Module):
    def forward(self, batches, *, rows):
        features = batches["all"][0]
        assert features.values().tolist() is not None  # which no graph could hold
        return KeyedJaggedTensor(features.keys(), features.values() % rows, lengths=features.lengths())


class Preprocessed(Ranker):
    def __init__(self, specs):
        super().__init__(specs)
        self.hashing, self.plain = Hashing(), nn.Embedding(6, 3)

    def embed(self, batch):
        return self.pool(self.hashing({"all": [batch.features]}, rows=ROWS))

    def forward(self, batch):
        dense = batch.dense + self.plain(batch.labels)
        return super().forward(batch._replace(dense=dense, labels=batch.labels.float()))


def with_classes(step, rank=None, **options):
    each = batch(step, rank, rows=1000, **options)
    return each._replace(labels=each.labels.abs().long().clamp(max=5))


def the_pipeline_trains_each_batch_once():
    specs = {"only": Spec("abcd", on(1), 4)}  # so rank 0 has no shard
    pair, before = pair_of(specs, "pipeline", Preprocessed), graphs_compiled()
    for model in (pair.model.module, pair.reference):
        model.head.weight.register_hook(lambda grad: grad * 0.5)
    rank = dist.get_rank()

    def expect(loader, step, **options):
        scores = pair.pipeline.progress(loader)
        torch.testing.assert_close(scores, pair.expect(lambda rank: with_classes(step, rank, **options)), **CLOSE)

    for count in (5, 0, 1, 2):
        loader = map(with_classes, range(count))
        for step in range(count):
            expect(loader, step)
        with pytest.raises(StopIteration):
            pair.pipeline.progress(loader)

    batches = [with_classes(step) for step in range(4)]
    batches[1].features._lengths[0] += rank
    batches[2].labels[0] += 9 * (1 - rank)
    loader = iter(batches)
    expect(loader, 0)
    for message in ("the lengths sum to", "table 'plain' has 6 rows"):
        with pytest.raises(InvalidBatchError, match=message):
            pair.pipeline.progress(loader)
    expect(loader, 3)
    assert graphs_compiled() <= before + 2

    loader = map(with_classes, range(3))
    expect(loader, 0)
    pair.model.eval()  # with two batches on their way
    scores = interpreted(pair.pipeline.progress)(loader)
    torch.testing.assert_close(scores, pair.reference(with_classes(1))[1], **CLOSE)
    pair.model.train()
    expect(loader, 2)
    pair.check()


@interpreted
def a_loop_of_ones_own_trains_and_evaluates():
    specs = {**mixed_specs(), "rows": Spec("b", ROW_WISE)}  # beside a row-wise mean, stock divides other features too
    pair = pair_of(specs, "wrapper").train([*steps(), *steps(2, variable=True)])
    pair.train([lambda rank: batch(9, rank, samples=5 * rank)])
    pair.use("stock").train(steps(2, samples=4))
    with torch.no_grad():
        scores = compilepath.compile(pair.model).eval()(batch(3))[1]
        torch.testing.assert_close(scores, pair.reference(batch(3))[1], **CLOSE)
    pair.check()


class Sequences(nn.Module):
    def __init__(self, specs):
        super().__init__()
        configs = [EmbeddingConfig(each.rows, 8, name, feature_names=list(each.keys)) for name, each in specs.items()]
        self.tables = EmbeddingCollection(configs, need_indices=True)
        self.names = [name for names in self.tables._embedding_names_by_table for name in names]
        self.head = nn.Linear(8 * 3 * len(self.names), 1)

    def forward(self, batch):
        rows = self.tables(batch.features)
        padded = torch.cat([rows[name].to_padded_dense(3) for name in self.names], 1)
        scores = self.head(padded.flatten(1))[:, 0] + rows["d"].to_padded_dense_weights(2).sum(1) / 100
        return (scores - batch.labels).pow(2).sum() / 8, scores.detach()


class Both(Sequences):
    """Its two collections read one batch."""

    def __init__(self, specs):
        super().__init__(specs)
        self.bags, self.shift = bags(small_specs()), nn.Linear(8 * len(KEYS), 1)

    def forward(self, batch):
        pooled = self.bags(batch.features)
        shift = self.shift(torch.cat([pooled[name] for name in KEYS], 1))[:, 0]
        return super().forward(batch._replace(labels=batch.labels + shift))


@interpreted
def sequences_match_the_expanded_batch():
    specs = {
        "first": Spec("a", on(0)),
        "rows": Spec("bd", ROW_WISE, optimizer=ROW_ADAGRAD),
        "replica": Spec("a", REPLICATED),
        "split": Spec("c", columns(1, 0)),
    }
    pair, before = (
        Pair(lambda: Both(specs), {"tables": specs, "bags": small_specs()}, prepare=expanded),
        graphs_compiled(),
    )
    pair.train([*steps(), *steps(2, variable=True), *steps(1, keys=list("dxcba"))])
    assert graphs_compiled() == before + 1
    pair.train([*steps(1, longest=0), lambda rank: batch(9, rank, samples=5 * rank)])


@interpreted
def weights_uneven_shards_accumulation_and_clipping():
    ranks = dist.get_world_size()

    def uneven(*arguments):
        placed = ROW_WISE(*arguments)
        for each, first, rows in zip(placed.sharding_spec.shards, (0, 3, 30), (3, 27, 10)):
            each.shard_offsets[0], each.shard_sizes[0] = first, rows
        return placed

    specs = {"uneven": Spec("ab", uneven), "split": Spec("bc", columns(2, 0)), "replica": Spec("d", REPLICATED)}
    pair = Pair(lambda: Ranker(specs, weighted=True), {"tables": specs}, accumulation_steps=2, max_grad_norm=0.1)
    for step, batch_of in enumerate([*steps(2, weighted=True), *steps(2, weighted=True, variable=True)]):
        outputs = [pair.reference(batch_of(rank)) for rank in range(ranks)]
        torch.testing.assert_close(pair.step(batch_of(dist.get_rank()))[1], outputs[dist.get_rank()][1], **CLOSE)
        (sum(loss for loss, _ in outputs) / ranks / 2).backward()
        if step % 2:
            nn.utils.clip_grad_norm_(dense_parameters(pair.reference), 0.1)
            pair.reference_optimizer.step()
            pair.reference_optimizer.zero_grad()
    pair.check()


class Twice(Ranker):
    """Calls its tables on a part of the batch, and on features that it computes."""

    def embed(self, batch):
        features = batch.features
        shifted = KeyedJaggedTensor(features.keys(), features.values() + 1, lengths=features.lengths())
        return self.pool(features) - 2 * self.pool(shifted)


def an_input_made_in_the_forward_pass_runs_unpipelined():
    pair, before = pair_of(small_specs(), kind=Twice), graphs_compiled()
    with pytest.warns(SlowPathWarning, match="'tables' runs unpipelined.*computed in the forward pass"):
        pair.train(steps(1, rows=ROWS - 1))
    with pytest.raises(InvalidBatchError, match="has id 40"):
        pair.step(spoiled(set_id(ROWS - 1), rows=ROWS - 1))
    pair.train(steps(3, rows=ROWS - 1))
    assert graphs_compiled() == before + 1


class Folding(nn.Module):
    def forward(self, features, samples):
        lengths = features.lengths().view(len(KEYS), samples).flatten()
        return KeyedJaggedTensor(features.keys(), features.values() % ROWS, lengths=lengths)


class Sized(Ranker):
    def __init__(self, specs):
        super().__init__(specs)
        self.folding = Folding()

    def embed(self, batch):
        return self.pool(self.folding(batch.features, batch.dense.size(0)))


@interpreted
def a_size_is_not_taken_for_a_constant():
    pair = pair_of({"replica": Spec("abcd", REPLICATED)}, kind=Sized).train(steps(1, samples=5))
    with pytest.warns(SlowPathWarning, match="unpipelined.*'folding', which is passed a size"):
        pair.train(steps(2))


class Chatty(Ranker):
    """One rank alone compiles again, and then breaks its graph."""

    def __init__(self, specs):
        super().__init__(specs)
        self.level = 0

    def embed(self, batch):
        if self.level == 2:
            torch._dynamo.graph_break()
        return super().embed(batch) * (1 if self.level else 1.0)


@interpreted
def ranks_may_take_different_routes():
    pair = pair_of(small_specs(), kind=Chatty).train(steps(1))
    before = graphs_compiled()
    pair.model.module.level = dist.get_rank()
    pair.train(steps(1))
    assert graphs_compiled() == before + dist.get_rank()
    pair.model.module.level = 2 * dist.get_rank()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pair.train(steps(3))
    assert any("outside the graph" in str(each.message) for each in caught) == bool(dist.get_rank())


@interpreted
def other_optimizers_take_the_slow_route_and_stock_still_works():
    pair = pair_of(small_specs(), "stock", optimize=lambda model: torch.optim.Adafactor(dense_parameters(model)))
    pair.train(steps(2)).use("step")
    pair.train(steps())
    pair.optimizer.register_step_post_hook(lambda *_: None)
    with pytest.warns(SlowPathWarning, match="step hook"):
        pair.train(steps())
    pair.use("stock").train(steps())


def job(specs, kind=Ranker, seed=0, **sharder_options):
    """A sharded model with TorchRec's usual optimizer."""
    torch.manual_seed(seed)
    model = shard(kind(specs), {"tables": specs}, **sharder_options)
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    adagrad = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.Adagrad(parameters, 0.05, eps=1e-3))
    return model, CombinedOptimizer([model.fused_optimizer, adagrad])


def assert_same_shards(ours, stock):
    for side in (0, 1):
        torch.testing.assert_close(_tensors(ours[side].state_dict()), _tensors(stock[side].state_dict()), **CLOSE)


def _tensors(state):
    if isinstance(state, dict):
        return {key: _tensors(value) for key, value in state.items()}
    return [part for part, _ in local_parts(state)] if isinstance(state, torch.Tensor) else state


@interpreted
def fbgemms_optimizers_and_schedules_match_stock():
    adam = (optim.Adam, {"lr": 0.05, "eps": 1e-3})
    decayed = (RowWiseAdagrad, {"lr": 0.1, "eps": 1e-3, "weight_decay": 0.1})
    specs = {
        "first": Spec("ab", on(0), 8, optimizer=decayed),
        "wide": Spec("c", on(0), 12, optimizer=decayed),
        "rows": Spec("d", ROW_WISE, optimizer=(optim.Adagrad, adam[1])),
        "split": Spec("a", columns(0, 1), 16, optimizer=ROW_ADAGRAD),
    }
    for kernels in ("auto", "fbgemm"):
        ours, stock = job(specs), job(specs)
        step, before = compilepath.compile_step(*ours, kernels=kernels), graphs_compiled()
        for number in range(4):
            expected = support.loop_step(*stock, batch(number, samples=5))
            torch.testing.assert_close(step(batch(number, samples=5)), expected, **CLOSE)
            for group in (*ours[1].param_groups, *stock[1].param_groups):
                group["lr"] *= 0.7
        assert_same_shards(ours, stock)
        assert graphs_compiled() == before + 1


@interpreted
def what_is_not_compiled_runs_on_stocks_path():
    specs = small_specs()
    ours, stock = job(specs), job(specs)
    ours[0].module.tables.register_post_odist_tracker_fn(lambda *_: None)
    with pytest.warns(SlowPathWarning) as caught:
        step = compilepath.compile_step(*ours)
        for number in range(3):
            torch.testing.assert_close(step(batch(number)), support.loop_step(*stock, batch(number)), **CLOSE)
    assert "'tables' runs TorchRec's own forward, because a model tracker follows" in str(caught[0].message)
    assert_same_shards(ours, stock)


@interpreted
def plain_data_parallel_models_average_their_tables():
    parallel, backend = nn.parallel.DistributedDataParallel, support.backend_compile
    routes = {
        "inside": lambda model: parallel(compilepath.compile(model)),
        "outside": lambda model: compilepath.compile(parallel(model)),
        "backend": lambda model: backend(parallel(model)),
        "step": parallel,
    }

    def build():
        """Its head fills DDP's first bucket, at which Dynamo would split the graph."""
        return support.Ranker(head=nn.Sequential(nn.Linear(27, 520), nn.Linear(520, 520), nn.Linear(520, 1)))

    for route, wrap in routes.items():
        pair = support.Pair(build, lambda model: torch.optim.SGD(model.parameters(), lr=0.001))
        ours, eager = wrap(pair.model), parallel(pair.reference)
        step = compilepath.compile_step(ours, pair.optimizer) if route == "step" else None
        # Not the profiler: stopping it beside gloo's threads has crashed a rank.
        with warnings.catch_warnings(), mock.patch.object(cpp, "pool", wraps=cpp.pool) as pooled:
            warnings.simplefilter("error", SlowPathWarning)
            for number in range(3):
                each = support.batch(2 * number + dist.get_rank())
                output = step(each) if step else support.loop_step(ours, pair.optimizer, each)
                torch.testing.assert_close(output, support.loop_step(eager, pair.reference_optimizer, each), **CLOSE)
        pair.check()
        assert pooled.called, route


def a_step_under_plain_data_parallel_is_one_graph():
    def build():
        return support.Ranker(head=nn.Sequential(nn.Linear(27, 4), nn.BatchNorm1d(4), nn.Linear(4, 1, bias=False)))

    def batch(number):
        return support.batch(2 * number + dist.get_rank())

    pair = support.Pair(build, lambda model: torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5))
    ours, eager = (nn.parallel.DistributedDataParallel(each) for each in (pair.model, pair.reference))
    compiled = compilepath.compile_step(ours, pair.optimizer, loss_fn=lambda model, each: model(each))

    def follow(step, numbers):
        for each in map(batch, numbers):
            output = step(each)
            torch.testing.assert_close(output, support.loop_step(eager, pair.reference_optimizer, each), **pair.close)
        pair.check()

    before = graphs_compiled()
    follow(compiled, range(3))
    follow(lambda each: support.loop_step(ours, pair.optimizer, each), range(3, 5))  # the wrapper still averages
    follow(compiled, range(5, 7))
    assert graphs_compiled() == before + 1

    for each in (ours, eager):
        each.register_comm_hook(None, fp16_compress_hook)
    pair.close = {"rtol": 2e-3, "atol": 2e-4}  # a gradient may round to the next float16
    with pytest.warns(SlowPathWarning, match="must serve a communication hook"):
        follow(compiled, range(7, 9))


@interpreted
def the_backend_alone_runs_sharded_modules_on_stocks_path():
    (model, optimizer), stock = job(small_specs()), job(small_specs())
    compiled = support.backend_compile(model)
    with pytest.warns(SlowPathWarning, match="TorchRec's own forward"):
        for number in range(3):
            output = support.loop_step(compiled, optimizer, batch(number))
            torch.testing.assert_close(output, support.loop_step(*stock, batch(number)), **CLOSE)
    assert_same_shards((model, optimizer), stock)


def _checkpointed_job(seed):
    specs = {**small_specs(), "rows": Spec("a", ROW_WISE, optimizer=ROW_ADAGRAD)}
    model, optimizer = job(specs, seed=seed)
    kept = {name: state for name, state in optimizer.state_dict()["state"].items() if state}
    return model, optimizer, {"model": model.state_dict(), "optimizer": kept}


def _losses(step):
    """Every rank has the same batches, so that any number of ranks trains alike."""
    return [float(step(batch(number, 0))[0]) for number in range(3, 6)]


@interpreted
def checkpoints_move_between_stock_and_compiled_runs():
    model, optimizer, state = _checkpointed_job(0)
    step = compilepath.compile_step(model, optimizer)
    for number in range(3):
        step(batch(number))
    checkpoint.save(state, checkpoint_id=FOLDER / "compiled")
    losses = _losses(step)
    torch.save(losses, FOLDER / f"losses_{dist.get_rank()}")

    *stock, stock_state = _checkpointed_job(1)
    checkpoint.load(stock_state, checkpoint_id=FOLDER / "compiled")
    torch.testing.assert_close(_losses(lambda each: support.loop_step(*stock, each)), losses, **CLOSE)
    checkpoint.save(stock_state, checkpoint_id=FOLDER / "stock")
    _losses(step)
    checkpoint.load(state, checkpoint_id=FOLDER / "stock")
    model.load_state_dict(state["model"])
    torch.testing.assert_close(_losses(step), _losses(lambda each: support.loop_step(*stock, each)), **CLOSE)


@interpreted
def a_checkpoint_resumes_on_one_rank():
    model, optimizer, state = _checkpointed_job(2)
    checkpoint.load(state, checkpoint_id=FOLDER / "compiled")
    losses = _losses(compilepath.compile_step(model, optimizer))
    torch.testing.assert_close(losses, torch.load(FOLDER / "losses_0"), **CLOSE)


class Counting(Ranker):
    def __init__(self, specs, choose):
        super().__init__(specs)
        self.choose, self.calls, self.seen = choose, 0, []
        self.norm, self.same, self.noise, self.hashing = nn.BatchNorm1d(3), nn.Identity(), Noise(), Hashing()

    def forward(self, *args, **kwargs):
        self.calls += 1
        self.seen.append(self.norm(torch.randn(4, 3)))
        return self.tables(features=self.choose(self, *args, **kwargs)).values().sum()


class Noise(nn.Module):
    def forward(self, features):
        return KeyedJaggedTensor(KEYS, torch.randint_like(features.values(), ROWS), lengths=features.lengths())


def _clamped(model, each):
    each.features.values().clamp_(max=3)
    return each.features


def the_finder_follows_steps_and_leaves_no_trace():
    specs, each = small_specs(), batch(0)
    model = shard(Counting(specs, None), {"tables": specs})
    ids, random_state = each.features.values().clone(), torch.get_rng_state()

    def find(choose, *args, **kwargs):
        model.module.choose, sharded = choose, sharded_model(model)
        with sharded.start(model, args, kwargs):
            pass
        return [site.source.text for site in sharded.known_inputs(model).sites]

    assert find(lambda _, each: each.features, each) == ["args[0][1]"]
    nested = {"x": [0, mock.Mock(features=each.features)]}
    assert find(lambda _, *, named: named["x"][1].features, named=nested) == ["kwargs['named']['x'][1].features"]
    assert find(lambda net, one: net.hashing({"all": [net.same(one)]}, rows=7), each.features) == [
        "hashing(*list(dict('all': list(same(*list(args[0]), **dict())))), **dict('rows': 7))"
    ]
    for choose, reason in [
        (lambda _, each: each.features.permute([3, 2, 1, 0]), "computed in the forward pass"),
        (lambda net, each: net.noise(each.features), "'noise', which draws random numbers"),
        (_clamped, r"changes args\[0\]\[1\] in place"),
    ]:
        with pytest.warns(SlowPathWarning, match=f"runs unpipelined.*{reason}"):
            assert find(choose, each) == []
    assert (model.module.calls, model.module.seen, int(model.module.norm.num_batches_tracked)) == (0, [], 0)
    assert not model.module.norm.running_mean.any() and "forward" not in vars(model.module.tables)
    assert torch.equal(each.features.values(), ids) and torch.equal(torch.get_rng_state(), random_state)


@interpreted
def the_example_learns_and_is_cut_short_while_it_saves():
    train = import_script("examples/sharded.py")["train"]
    losses = train(CPU, 24, None)
    assert sum(list(losses.values())[-8:]) < sum(list(losses.values())[:8])
    torch.save(losses, FOLDER / f"unbroken_{dist.get_rank()}")
    with mock.patch.object(os, "kill", side_effect=OSError), pytest.raises(checkpoint.CheckpointException):
        train(CPU, 24, FOLDER / "example", every=10, die_at=20)
    assert list((FOLDER / "example" / "step_20").glob("*.distcp"))


@interpreted
def the_example_resumes_on_one_rank_with_the_same_losses():
    losses = import_script("examples/sharded.py")["train"](CPU, 24, FOLDER / "example", every=10)
    unbroken = torch.load(FOLDER / "unbroken_0")
    torch.testing.assert_close(losses, {number: unbroken[number] for number in range(11, 25)}, rtol=1e-3, atol=0)


@interpreted
def a_rank_that_hangs_makes_the_other_raise():
    specs = {"only": Spec("abcd", on(0))}
    model = shard(Ranker(specs), {"tables": specs})
    step = compilepath.compile_step(model, momentum(model))
    step(batch(0))
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
    began, outcome = time.monotonic(), FOLDER / "a_rank_that_hangs_makes_the_other_raise.0"
    if dist.get_rank() == 1:
        while not outcome.exists() and time.monotonic() < began + 60:
            time.sleep(0.1)
        return
    with pytest.raises(RuntimeError, match="Timed out"):
        step(batch(1))
    assert time.monotonic() < began + 20
    with pytest.raises(RuntimeError, match=r"out of step.*Timed out"):
        step(batch(2))


@interpreted
def a_dead_rank_ends_the_other():
    specs = small_specs()
    model = shard(Ranker(specs), {"tables": specs})
    step = compilepath.compile_step(model, momentum(model))
    step(batch(0))
    if dist.get_rank() == 1:
        (FOLDER / "a_dead_rank_ends_the_other.1").touch()
        os._exit(0)
    with pytest.raises(RuntimeError, match=r"Connection|Broken pipe|Timed out"):
        step(batch(1))
