"""Draws dropout's mask on a CPU: eager's numbers from eager's generator, in a fraction of the time."""

import ctypes
import functools
import math
from pathlib import Path

import torch
from torch import Tensor

from compilepath._compat.generator import TwisterState
from compilepath.errors import warn_slow
from compilepath.kernels.cpp.calls import plain_kernel
from compilepath.kernels.library import define

_MIN_ELEMENTS = 2048  # fewer are drawn in the time that copying the generator's state takes
_TEMPLATE = Path(__file__).with_suffix(".cpp")


def _fill(mask: Tensor, keep: float, generator: torch.Generator) -> Tensor:
    """As `mask.bernoulli_(keep)`, which also goes in the order of memory. `mask` has no gaps."""
    kernel, memory = plain_kernel("draw_mask", 5, _TEMPLATE), generator.get_state()
    state = TwisterState.from_address(memory.data_ptr())
    used, limit = len(state.words) + 1 - state.left, math.ceil(keep * 2**53)
    state.next = kernel(ctypes.addressof(state.words), used, limit, mask.data_ptr(), mask.numel())
    state.left = len(state.words) + 1 - state.next
    generator.set_state(memory)
    return mask


def _is_a_twister(generator: torch.Generator) -> bool:
    """Whether a newly seeded state has the layout that the kernel writes to."""
    memory = generator.get_state()
    if len(memory) < ctypes.sizeof(TwisterState):
        return False
    state = TwisterState.from_address(memory.data_ptr())
    return (state.left, state.next, state.words[0]) == (1, 0, generator.initial_seed())


@functools.cache
def _draws_as_torch_does() -> bool:
    """Some builds of torch give this work to MKL, whose numbers differ."""
    ours, torchs = (torch.Generator().manual_seed(7) for _ in range(2))
    mask = torch.empty(_MIN_ELEMENTS, dtype=torch.bool, device="cpu")
    agree = (
        _is_a_twister(ours)
        and torch.equal(_fill(mask.clone(), 0.7, ours), mask.bernoulli_(0.7, generator=torchs))
        and torch.equal(ours.get_state(), torchs.get_state())
    )
    if not agree:
        warn_slow("this build of torch draws dropout's masks in its own way, so they take as long as in eager.")
    return agree


def _empty_mask(values: Tensor, keep: float) -> Tensor:
    return torch.empty_like(values, dtype=torch.bool)


def _dropout_mask(values: Tensor, keep: float) -> Tensor:
    mask = _empty_mask(values, keep)
    if mask.numel() >= _MIN_ELEMENTS and _draws_as_torch_does():
        return _fill(mask, keep, torch.default_generator)
    return mask.bernoulli_(keep)


# The order of the strides decides which element gets which number.
dropout_mask = define(
    "dropout_mask(Tensor values, float keep) -> Tensor",
    _dropout_mask,
    _empty_mask,
    tags=(torch.Tag.nondeterministic_seeded, torch.Tag.needs_fixed_stride_order),
)
