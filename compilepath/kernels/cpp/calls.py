"""Calls a built kernel. Each takes integers and addresses, then the number of threads, and returns a status."""

from collections.abc import Callable

import torch
from torch import Tensor

_OUT_OF_MEMORY = 2


def run(kernel: Callable[..., int], *arguments: int) -> int:
    status = kernel(*arguments, torch.get_num_threads())
    if status == _OUT_OF_MEMORY:
        raise MemoryError("a kernel could not get its working memory")
    return status


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
