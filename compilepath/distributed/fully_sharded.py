"""A dense part under `fully_shard`. Its own hooks gather the parameters and reduce their gradients, between graphs."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from compilepath._compat import fsdp
from compilepath._compat.modules import parameters_of

NEEDS_EAGER = "fully_shard gathers parameters and reduces gradients in hooks, which run between graphs"


def units_among(modules: Iterable[nn.Module]) -> list[FSDPModule]:
    return [module for module in modules if isinstance(module, FSDPModule)]


def make_local(modules: list[nn.Module]) -> None:
    """For a trial run, which another rank may leave early: zeros stand in for what FSDP would gather.

    The caller puts the modules' dicts back.
    """
    for module in modules if units_among(modules) else ():
        fsdp.remove_hooks(module)
        for name, sharded in list(parameters_of(module).items()):
            if isinstance(sharded, DTensor):
                zeros = torch.zeros((), dtype=sharded.dtype, device=sharded.device).expand(sharded.shape)
                parameters_of(module)[name] = nn.Parameter(zeros, sharded.requires_grad)


def recover(units: list[FSDPModule]) -> bool:
    """After a forward pass that every rank left at the same place. False if this torch cannot."""
    roots = [unit for unit in units if fsdp.is_root(unit)]
    if not all(hasattr(root, "reset_iter_state") for root in roots):
        return False
    for root in roots:
        root.reset_iter_state()
    return True
