"""The private parts of `fully_shard`."""

import inspect
from typing import Any

from torch import nn

from compilepath._compat.modules import hooks_of
from compilepath._compat.probe import require

_State = require("torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState")
require("torch.distributed.fsdp:FSDPModule._get_fsdp_state")


def remove_hooks(module: nn.Module) -> None:
    """Those that gather and free its parameters."""
    for hooks in hooks_of(module):
        for key, hook in list(hooks.items()):
            if isinstance(getattr(inspect.unwrap(hook, stop=inspect.ismethod), "__self__", None), _State):
                del hooks[key]


def is_root(module: Any) -> bool:
    """False before its first forward pass."""
    return bool(module._get_fsdp_state()._is_root)
