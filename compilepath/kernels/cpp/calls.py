"""Calls a built kernel. Each takes integers and addresses, then the number of threads, and returns a status."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from compilepath.kernels.cpp import build

_OUT_OF_MEMORY = 2


def run(kernel: Callable[..., int], *arguments: int) -> int:
    status = kernel(*arguments, torch.get_num_threads())
    if status == _OUT_OF_MEMORY:
        raise MemoryError("a kernel could not get its working memory")
    return status


@functools.cache
def plain_kernel(name: str, arguments: int, *templates: str | Path) -> Callable[..., int]:
    """From templates that have no variants."""
    return build.entry_point(build.load(build.render(templates, {})), name, arguments)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
