"""Runs of elements in a device's tensors, whose bounds the host knows."""

import numpy as np
import torch
from torch import Tensor

from compilepath.kernels import transfers


def offsets_of(sizes: np.ndarray) -> np.ndarray:
    """Where each run begins if they are laid end to end, row after row."""
    return sizes.cumsum().reshape(sizes.shape) - sizes


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return transfers.send(torch.from_numpy(np.ascontiguousarray(array)), device)


def join(tensor: Tensor, begins: np.ndarray, sizes: np.ndarray) -> Tensor:
    """A copy of these runs, end to end."""
    if not tensor.is_cpu or not len(begins):
        return tensor[positions(begins, sizes, tensor.device)]
    array = tensor.numpy()  # its slices cost a tenth of a tensor's
    return torch.from_numpy(np.concatenate([array[a:b] for a, b in zip(begins.tolist(), (begins + sizes).tolist())]))


def positions(begins: np.ndarray, sizes: np.ndarray, device: torch.device) -> Tensor:
    return torch.arange(int(sizes.sum()), device=device) + repeat(begins - offsets_of(sizes), sizes, device)


def repeat(values: np.ndarray, sizes: np.ndarray, device: torch.device) -> Tensor:
    """For each element, its run's value."""
    return upload(values, device).repeat_interleave(upload(sizes, device), output_size=int(sizes.sum()))


def carrier(size: int) -> Tensor:
    """Brings a number into a graph as a symbol: it is this tensor's length."""
    return torch.empty((size, 0), dtype=torch.uint8, device="cpu")
