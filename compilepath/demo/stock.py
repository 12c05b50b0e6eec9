"""The fastest way to train with stock TorchRec, for comparison."""

import logging
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan

from compilepath.demo.click_log import bags_across_keys, copy_bags


def with_fused_tables(model: nn.Module, device: torch.device) -> Any:
    """Moves the model's tables, weights and all, into FBGEMM's fused ones, spread table by table over the ranks."""
    logging.getLogger("torchrec").setLevel(logging.ERROR)
    if not dist.is_initialized():
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
        )
    ranks, sharder = dist.get_world_size(), EmbeddingBagCollectionSharder()
    plans = {
        name: construct_module_sharding_plan(
            module,
            {table: table_wise(rank=index % ranks) for index, table in enumerate(module.embedding_bags)},
            sharder,
            local_size=ranks,
            world_size=ranks,
            device_type=device.type,
        )
        for name, module in model.named_modules()
        if isinstance(module, EmbeddingBagCollection)
    }
    weights = model.state_dict()
    sharded = DistributedModelParallel(
        model, device=device, plan=ShardingPlan(plans), sharders=[sharder], init_data_parallel=ranks > 1
    )
    for name, value in sharded.state_dict().items():
        for shard in value.local_shards() if hasattr(value, "local_shards") else ():
            shard.tensor.copy_(weights[name])
    return sharded


def one_bag_per_sample(features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """A variable batch, expanded. On a CPU, stock is often faster on this."""
    keys, inverse = features.inverse_indices()
    bags = bags_across_keys(inverse, features.stride_per_key())
    ids, lengths = copy_bags(features.values(), features.lengths(), bags.flatten())
    return KeyedJaggedTensor(keys, ids, lengths=lengths)
