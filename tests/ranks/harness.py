"""Sharded models beside an unsharded twin that sees every rank's batch."""

import os
from typing import NamedTuple
from unittest import mock

import support
import torch
import torch.distributed as dist
from support import ROWS
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DMPCollection
from torchrec.distributed.types import ShardingPlan
from without_inductor import UNDER_INDUCTOR, interpret

import compilepath
from compilepath._compat import compiler

CLOSE = {**support.CLOSE, "check_device": False}
CPU = torch.device("cpu")
KEYS = ["a", "b", "c", "d"]


def interpreted(case):
    """Everything runs as usual, except that Inductor does not compile the final graph."""
    return case if UNDER_INDUCTOR else mock.patch.object(compiler, "run_inductor", interpret)(case)


class Spec(NamedTuple):
    keys: str
    place: object
    width: int = 8
    mean: bool = False
    optimizer: tuple = (torch.optim.SGD, {"lr": 0.1})
    rows: int = ROWS


def on(rank):
    return sharding_plan.table_wise(rank=rank % dist.get_world_size())


def columns(*ranks):
    return sharding_plan.column_wise(ranks=[rank % dist.get_world_size() for rank in ranks])


ROW_WISE, REPLICATED = sharding_plan.row_wise(), sharding_plan.data_parallel()


def bags(specs, weighted=False):
    configs = [
        EmbeddingBagConfig(
            spec.rows,
            spec.width,
            name,
            feature_names=list(spec.keys),
            pooling=PoolingType.MEAN if spec.mean else PoolingType.SUM,
        )
        for name, spec in specs.items()
    ]
    return EmbeddingBagCollection(configs, is_weighted=weighted)


class Ranker(nn.Module):
    """Reads embeddings by name, since sharding reorders them."""

    def __init__(self, specs, weighted=False):
        super().__init__()
        self.tables = bags(specs, weighted)
        self.names = list(self.tables._embedding_names)
        self.head = nn.Linear(3 + sum(self.tables._lengths_per_embedding), 1)

    def embed(self, batch):
        return self.pool(batch.features)

    def pool(self, features):
        pooled = self.tables(features)
        return torch.cat([pooled[name] for name in self.names], 1)

    def forward(self, batch):
        scores = self.head(torch.cat([batch.dense, self.embed(batch)], 1))[:, 0]
        return (scores - batch.labels).pow(2).sum() / 8, scores.detach()


def batch(step, rank=None, samples=None, **options):
    rank = dist.get_rank() if rank is None else rank
    samples = 4 + step % 3 + 2 * rank if samples is None else samples
    return support.batch(10 * step + rank, samples, **{"keys": KEYS, **options})


def expanded(each):
    """One bag per sample."""
    features = each.features
    if features.inverse_indices_or_none() is None:
        return each
    keys, inverse = features.inverse_indices()
    chosen = [features[key].to_dense()[at] for key, row in zip(keys, inverse.tolist()) for at in row]
    lengths = torch.tensor([len(bag) for bag in chosen], dtype=torch.int32)
    return each._replace(features=KeyedJaggedTensor(keys, torch.cat([features.values()[:0], *chosen]), lengths=lengths))


class _OnCpu(DistributedModelParallel):
    def __init__(self, module, env, _, plan, *others):
        specs = (table.sharding_spec for tables in plan.plan.values() for table in tables.values())
        for each in (each for spec in specs if spec for each in spec.shards):
            each.placement = dist._remote_device(f"rank:{each.placement.rank()}/cpu")
        super().__init__(module, env, CPU, plan, *others)


class _CollectionOnCpu(DMPCollection, _OnCpu):
    """Stock insists on CUDA, but only its average needs more than gloo."""

    def __init__(self, module, *others, **options):
        super().__init__(module, torch.device("cuda"), *others, **options)

    def _create_process_groups(self, **options):
        self._device = CPU
        return super()._create_process_groups(**options)


def _in_groups(model, plan, sharders, group_size):
    def average(tensors):
        for each in tensors:
            dist.all_reduce(each, group=sharded.device_mesh.get_group("replicate"))
            each /= dist.get_world_size() // group_size

    sizes = dist.get_world_size(), group_size
    sharded = _CollectionOnCpu(model, plan, *sizes, dist.group.WORLD, sharders=sharders, custom_all_reduce=average)
    return sharded


def shard(model, plans, device=CPU, init_data_parallel=True, group_size=None, **sharder_options):
    """`plans` has the specs of each collection, by its attribute. With a `group_size`, each group holds all tables."""
    of_bags, of_sequences = (
        EmbeddingBagCollectionSharder(**sharder_options),
        EmbeddingCollectionSharder(**sharder_options),
    )
    sharders = [
        of_bags,
        of_sequences,
        FeatureProcessedEmbeddingBagCollectionSharder(of_bags),
        ManagedCollisionEmbeddingBagCollectionSharder(of_bags),
        ManagedCollisionEmbeddingCollectionSharder(of_sequences),
    ]
    whole = {name: value.clone() for name, value in model.state_dict().items()}
    ranks, plan = group_size or dist.get_world_size(), {}
    for path, specs in plans.items():
        collection = getattr(model, path)
        _attach_optimizers(collection, specs)
        sharder = next(each for each in sharders if isinstance(collection, each.module_type))
        places = {name: spec.place for name, spec in specs.items()}
        per_host = int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) if device == CPU else 1  # all have the first GPU
        plan[path] = sharding_plan.construct_module_sharding_plan(
            collection, places, sharder, per_host, ranks, device.type
        )
    if group_size:
        sharded = _in_groups(model, ShardingPlan(plan), sharders, group_size)
    else:
        sharded = DistributedModelParallel(
            model, device=device, plan=ShardingPlan(plan), sharders=sharders, init_data_parallel=init_data_parallel
        )
    for name, value in sharded.state_dict().items():
        for part, where in () if "_managed_collision" in name else local_parts(value):
            part.copy_(whole[name][where])
    return sharded


def _attach_optimizers(collection, specs):
    for name, table in collection.named_parameters():
        spec = specs.get(name.split(".")[-2]) if name.endswith(".weight") else None
        if spec and spec.place is not REPLICATED:
            _apply_optimizer_in_backward(spec.optimizer[0], [table], dict(spec.optimizer[1]))


def local_parts(value):
    if hasattr(value, "to_local"):
        if not hasattr(value := value.to_local(), "local_shards"):
            return [(value, None)]
        shards = zip(value.local_shards(), value.local_offsets())
    elif hasattr(value, "local_shards"):
        shards = ((each.tensor, each.metadata.shard_offsets) for each in value.local_shards())
    else:
        return [(value, ...)]
    return [(part, tuple(slice(a, a + n) for a, n in zip(offsets, part.shape))) for part, offsets in shards]


def dense_parameters(model):
    return [parameter for parameter in model.parameters() if not hasattr(parameter, "_in_backward_optimizers")]


def momentum(model):
    return torch.optim.SGD(dense_parameters(model), lr=0.05, momentum=0.5)


class Pair:
    def __init__(self, build, plans, route="step", optimize=momentum, prepare=lambda each: each, device=CPU, **options):
        torch.manual_seed(0)
        self.model = shard(build().to(device), plans, device)
        torch.manual_seed(0)
        self.reference, self.prepare = build(), prepare
        for path, specs in plans.items():
            _attach_optimizers(getattr(self.reference, path), specs)
        self.optimizer, self.reference_optimizer = optimize(self.model), optimize(self.reference)
        self.options, self.device = options, device
        self.use(route)

    def use(self, route):
        if route == "step":
            self.step = compilepath.compile_step(self.model, self.optimizer, **self.options)
        elif route == "pipeline":
            self.pipeline = compilepath.CompiledAutogradPipeline(
                self.model, self.optimizer, self.device, **self.options
            )
            self.step = lambda each: (None, self.pipeline.progress(iter([each])))
        else:
            model = self.model if route == "stock" else compilepath.compile(self.model, **self.options)
            self.step = lambda each: support.loop_step(model, self.optimizer, each)
        return self

    def expect(self, batch_of):
        """Trains the twin on the mean of the ranks' losses. Returns this rank's scores."""
        self.reference_optimizer.zero_grad()
        batches = [batch_of(rank) for rank in range(dist.get_world_size())]
        outputs = [self.reference(self.prepare(each)) if len(each.dense) else (0, each.labels) for each in batches]
        (sum(loss for loss, _ in outputs) / len(outputs)).backward()
        self.reference_optimizer.step()
        return outputs[dist.get_rank()][1]

    def train(self, steps):
        """Each step is a function from a rank to its batch."""
        for batch_of in steps:
            torch.testing.assert_close(self.step(batch_of(dist.get_rank()))[1], self.expect(batch_of), **CLOSE)
        return self.check()

    def check(self):
        whole = self.reference.state_dict()
        for name, value in self.model.state_dict().items():
            for part, where in local_parts(value):
                torch.testing.assert_close(part, whole[name][where], **CLOSE, msg=lambda text, n=name: f"{n}: {text}")
        return self


def steps(count=3, first=0, **options):
    return [lambda rank, step=step: batch(step, rank, **options) for step in range(first, first + count)]
