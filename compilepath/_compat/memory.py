"""Who uses a tensor's memory."""

import torch
from torch import Tensor

from compilepath._compat.probe import require

_tensor_users = require("torch:Tensor._use_count")
_storage_users = require("torch:_C._storage_Use_Count")
_storage_address = require("torch:UntypedStorage._cdata.__get__")


def users_of(storage: torch.UntypedStorage) -> int:
    """The tensors and the slices that reach it."""
    return _storage_users(_storage_address(storage)) - 1  # the Python object is one too


def is_alone(tensor: Tensor) -> bool:
    """Whether it is a plain tensor that no view, array, C++ code or other process reaches."""
    storage = tensor.untyped_storage()
    is_shared = tensor.is_cpu and storage.is_shared()  # torch says so of all CUDA memory
    return type(tensor) is Tensor and _tensor_users(tensor) == users_of(storage) == 1 and not is_shared
