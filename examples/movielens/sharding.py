"""Shards the ranker's tables over the ranks that `torchrun` started, or over this one process."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan


def join_ranks(device: torch.device) -> torch.device:
    """Returns this rank's device."""
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return device


def shard(model: nn.Module, device: torch.device, adagrad: dict[str, float]) -> DistributedModelParallel:
    """One table to each rank in turn, with the model's weights, and Adagrad in their backward pass."""
    ranks, sharder = dist.get_world_size(), EmbeddingBagCollectionSharder()
    whole = {name: weight.clone() for name, weight in model.state_dict().items()}
    _apply_optimizer_in_backward(torch.optim.Adagrad, model.tables.parameters(), dict(adagrad))  # TorchRec adds to it
    places = {name: table_wise(rank=index % ranks) for index, name in enumerate(model.tables.embedding_bags)}
    plan = construct_module_sharding_plan(model.tables, places, sharder, get_local_size(ranks), ranks, device.type)
    sharded = DistributedModelParallel(model, device=device, plan=ShardingPlan({"tables": plan}), sharders=[sharder])
    for name, weight in sharded.state_dict().items():
        for local in weight.local_shards() if hasattr(weight, "local_shards") else ():
            local.tensor.copy_(whole[name])
    return sharded
