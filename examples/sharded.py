"""Trains TorchRec's DLRM, sharded by its planner, with checkpoints that resume on any number of ranks.

torchrun --standalone --nproc-per-node=2 examples/sharded.py [--steps 200] [--checkpoint FOLDER]
torchrun --standalone --nproc-per-node=2 --max-restarts=1 examples/sharded.py --checkpoint FOLDER --die-at 100
"""

import argparse
import os
import signal
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

import compilepath
from compilepath.demo.click_log import DENSE_FEATURES, KEYS, ROWS, WIDTH, ClickLog, copy_bags

USUAL_SAMPLES = 256


def build(device: torch.device) -> tuple[DistributedModelParallel, CombinedOptimizer]:
    torch.manual_seed(0)
    configs = [EmbeddingBagConfig(ROWS, WIDTH, key, feature_names=[key], pooling=PoolingType.MEAN) for key in KEYS]
    tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.05})
    dlrm = DLRM(tables, DENSE_FEATURES, [64, WIDTH], [128, 64, 1], dense_device=device)
    # Under another sharding type, a table's optimizer may keep state of another shape.
    by_table = {key: ParameterConstraints(sharding_types=["table_wise"]) for key in KEYS}
    topology = Topology(dist.get_world_size(), device.type, local_world_size=get_local_size())
    whole, sharders = DLRMTrain(dlrm), get_default_sharders()
    plan = EmbeddingShardingPlanner(topology, constraints=by_table).collective_plan(whole, sharders)
    model = DistributedModelParallel(whole, device=device, plan=plan, sharders=sharders)
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    adagrad = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.Adagrad(parameters, lr=0.02))
    return model, CombinedOptimizer([model.fused_optimizer, adagrad])


def batch(log: ClickLog, number: int) -> Batch:
    """This rank's samples of the job's batch, so that any number of ranks trains on the same data."""
    clicks, own = log.batch(number), slice(dist.get_rank(), None, dist.get_world_size())
    used, inverse = zip(*(bags.unique(return_inverse=True) for bags in clicks.bag_of_each_sample()[:, own]))
    ids, lengths = copy_bags(clicks.ids, clicks.lengths, torch.cat(used))
    features = KeyedJaggedTensor(  # each user's features are stored once
        KEYS,
        ids,
        lengths=lengths,
        stride_per_key_per_rank=[[len(each)] for each in used],
        inverse_indices=(KEYS, torch.stack(inverse)),
    )
    return Batch(clicks.dense[own], features, clicks.labels[own])


def newest_checkpoint(folder: Path) -> Path | None:
    """`checkpoint.save` writes `.metadata` last and atomically, so a save that was cut short has none."""
    whole = [each.parent for each in folder.glob("step_*/.metadata")]
    return max(whole, key=lambda each: int(each.name.removeprefix("step_")), default=None)


class DyingWriter(checkpoint.FileSystemWriter):
    """For `--die-at`: the process is killed once its shards are written, before the checkpoint is complete."""

    def finish(self, *args: Any, **kwargs: Any) -> None:
        os.kill(os.getpid(), signal.SIGKILL)


def train(device: torch.device, steps: int, folder: Path | None, every: int = 50, die_at: int = 0) -> dict[int, float]:
    """Up to step `steps`. Returns the job's loss at each step that it ran."""
    model, optimizer = build(device)
    state: dict[str, Any] = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 0}
    if folder and (newest := newest_checkpoint(folder)):
        checkpoint.load(state, checkpoint_id=newest)  # in place
    log, ranks, losses = ClickLog(), dist.get_world_size(), {}
    per_sample = ranks / USUAL_SAMPLES

    def forward(batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Gradients are averaged over the ranks, so each sample counts the same however the batch is shared."""
        loss = model(batch)[0] * batch.labels.size(0) * per_sample
        return loss, loss.detach()

    # This was TrainPipelineSparseDist.
    pipeline = compilepath.CompiledAutogradPipeline(model, optimizer, device, custom_model_fwd=forward)

    numbers = range(state["step"] + 1, steps + 1)
    batches = (batch(log, number) for number in numbers)
    for number in numbers:
        loss = pipeline.progress(batches) / ranks
        dist.all_reduce(loss)
        losses[number] = float(loss)
        if dist.get_rank() == 0 and number % 10 == 0:
            print(f"step {number:5}  loss {losses[number]:.6f}", flush=True)
        if folder and (number % every == 0 or number == steps):
            writer = DyingWriter if number == die_at else checkpoint.FileSystemWriter
            checkpoint.save({**state, "step": number}, storage_writer=writer(folder / f"step_{number}"))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200, help="the step to stop after")
    parser.add_argument("--checkpoint", type=Path, help="resume from this folder if it has a checkpoint; save to it")
    parser.add_argument("--every", type=int, default=50, help="steps between checkpoints")
    parser.add_argument("--die-at", type=int, default=0, help="kill rank 0 while it saves this step, once")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    # torchrun keeps its store across restarts, and the first attempt's addresses are still in it.
    store, rank, ranks = next(dist.rendezvous("env://"))
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    backend, store = "nccl" if device.type == "cuda" else "gloo", dist.PrefixStore(f"attempt {attempt}", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    train(device, options.steps, options.checkpoint, options.every, 0 if attempt else options.die_at)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
