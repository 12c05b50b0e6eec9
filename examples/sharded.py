"""Trains TorchRec's DLRM, sharded by its planner, with checkpoints that resume on any number of ranks.

torchrun --standalone --nproc-per-node=2 examples/sharded.py [--steps 200] [--checkpoint FOLDER]
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

import compilepath
from compilepath.demo.click_log import DENSE_FEATURES, KEYS, ROWS, WIDTH, ClickLog


def build(device: torch.device) -> tuple[DistributedModelParallel, CombinedOptimizer]:
    torch.manual_seed(0)
    configs = [EmbeddingBagConfig(ROWS, WIDTH, key, feature_names=[key], pooling=PoolingType.MEAN) for key in KEYS]
    tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.05})
    dlrm = DLRM(tables, DENSE_FEATURES, [64, WIDTH], [128, 64, 1], dense_device=device)
    model = DistributedModelParallel(DLRMTrain(dlrm), device=device)
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    adagrad = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.Adagrad(parameters, lr=0.02))
    return model, CombinedOptimizer([model.fused_optimizer, adagrad])


def batch(log: ClickLog, number: int) -> Batch:
    """Its size differs from the other ranks', and each user's features are stored once."""
    clicks = log.batch(number)
    features = KeyedJaggedTensor(
        KEYS,
        clicks.ids,
        lengths=clicks.lengths,
        stride_per_key_per_rank=clicks.bags_per_key,
        inverse_indices=(KEYS, clicks.inverse),
    )
    return Batch(clicks.dense, features, clicks.labels)


def train(device: torch.device, steps: int, folder: Path | None) -> list[float]:
    model, optimizer = build(device)
    state: dict[str, Any] = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 0}
    if folder and (folder / ".metadata").exists():
        checkpoint.load(state, checkpoint_id=folder)  # in place

    pipeline = compilepath.CompiledAutogradPipeline(model, optimizer, device)  # was TrainPipelineSparseDist

    log, rank, ranks, losses = ClickLog(), dist.get_rank(), dist.get_world_size(), []
    numbers = range(state["step"], state["step"] + steps)
    batches = (batch(log, number * ranks + rank) for number in numbers)
    for number in numbers:
        loss, _, _ = pipeline.progress(batches)
        losses.append(float(loss))
        if rank == 0 and (number + 1) % 20 == 0:
            print(f"step {number + 1:5}  loss {sum(losses[-20:]) / len(losses[-20:]):.4f}", flush=True)
    if folder:
        checkpoint.save({**state, "step": numbers.stop}, checkpoint_id=folder)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoint", type=Path, help="resume from this folder if it has a checkpoint; save to it")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(device, options.steps, options.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
