"""Sharded models: the input dist ahead of the graph, and the output dist and all-reduces inside it."""

import importlib
import sys
from typing import TYPE_CHECKING

from torch import nn
from torch.nn.parallel import DistributedDataParallel

if TYPE_CHECKING:
    from compilepath.distributed.model import Sharded
    from compilepath.distributed.replicated import Replicated


def install() -> None:
    """From then on, a sharded module in a trace is compiled, or runs TorchRec's code whole and says why."""
    if sys.modules.get("torchrec") is not None:
        importlib.import_module(f"{__name__}.lookup").install()


def sharded_model(model: nn.Module, kernels: str = "auto", replays: bool = False) -> "Sharded | None":
    """None unless the model is a `DistributedModelParallel`, or holds one. `replays` keeps its sizes steady."""
    library = sys.modules.get("torchrec.distributed.model_parallel")
    if library is None or not isinstance(model, nn.Module):
        return None
    wrappers = [module for module in model.modules() if isinstance(module, library.DistributedModelParallel)]
    if not wrappers:
        return None
    from compilepath.distributed.model import Sharded

    install()
    return Sharded(model, wrappers, kernels, replays)


def replicated_model(model: nn.Module) -> "Replicated | None":
    """None unless the model is a `DistributedDataParallel`."""
    if not isinstance(model, DistributedDataParallel):
        return None
    from compilepath.distributed.replicated import Replicated

    return Replicated(model)


def sync_copies(model: nn.Module) -> None:
    """If it is a `DMPCollection`, averages its groups' tables and their optimizer state."""
    library = sys.modules.get("torchrec.distributed.model_parallel")
    if library is not None and isinstance(model, library.DMPCollection):
        model.sync()
