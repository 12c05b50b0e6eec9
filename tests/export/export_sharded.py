"""One rank of a sharded training job: `python export_sharded.py FOLDER RANK`."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from export_models import KEYS, Net, bag_config, jagged
from torch import nn
from torchrec import EmbeddingBagCollection
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import column_wise, construct_module_sharding_plan, data_parallel, table_wise
from torchrec.distributed.types import ShardingPlan

import compilepath
from compilepath.errors import ExportError

RANKS = 2


def build_model(device):
    tables = EmbeddingBagCollection([bag_config(key, key, 8) for key in KEYS], device=torch.device(device))
    return Net(lambda net, features: net.head(net.tables(features).values()), tables=tables, head=nn.Linear(24, 1))


def train(folder, rank):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    model, sharder = build_model("meta"), EmbeddingBagCollectionSharder(fused_params={"learning_rate": 0.1})
    layout = {"a": table_wise(rank=1), "b": column_wise(ranks=[0, 1]), "c": data_parallel()}
    plan = construct_module_sharding_plan(model.tables, layout, sharder, RANKS, RANKS, "cpu")
    model = DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan({"tables": plan}), sharders=[sharder]
    )
    optimizer = torch.optim.SGD([*model.module.head.parameters()], lr=0.1)
    for step in range(2):
        model(jagged(4, 2 + rank + step)).square().mean().backward()
        optimizer.step()
    with pytest.raises(ExportError, match="Sharded checkpoints"):
        compilepath.export(model, (jagged(4),))
    checkpoint.save(model.state_dict(), checkpoint_id=folder / "checkpoint")
    with torch.no_grad():
        torch.save(model(jagged(9)), folder / f"scores_{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(sys.argv[2]))
