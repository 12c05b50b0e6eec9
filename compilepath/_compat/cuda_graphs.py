"""The private parts of torch that recording a CUDA graph needs."""

import contextlib
from typing import TYPE_CHECKING, Any

import torch

from compilepath._compat.probe import require

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
else:
    DispatchMode = require("torch.utils._python_dispatch:TorchDispatchMode")

__all__ = ["DispatchMode", "stop_allocating_to"]


def stop_allocating_to(pool: Any, device: torch.device) -> None:
    """After a failed capture. While the allocator thinks one is under way, it frees nothing that two streams used."""
    end = require("torch:_C._cuda_endAllocateToPool")
    with contextlib.suppress(RuntimeError):  # torch has done it itself
        end(device.index, pool)
