"""The operators of a backward pass that compiled autograd captured."""

from typing import Any

import torch
from torch import Tensor

from compilepath._compat.autograd import recording_gradients
from compilepath.kernels.library import define, define_check, owner_of


def _relay(valid: Tensor, after: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    return valid.new_empty(0), valid.new_empty(0), valid.clone()


# Stands for the forward graph's checks, so that writes are masked by them. `after` makes them wait for more.
relay_flag = define_check("relay_flag(Tensor valid, Tensor[] after) -> (Tensor, Tensor, Tensor)", _relay, _relay)


def _like(tensors: list[Tensor]) -> list[Tensor]:
    return [torch.empty_like(each, memory_format=torch.contiguous_format) for each in tensors]


def _run_hooks(updater: Tensor, after: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
    with recording_gradients(False):  # a hook may switch autograd on
        return owner_of(updater).run_hooks(grads)


run_hooks = define(
    "run_hooks(Tensor updater, Tensor[] after, Tensor[] grads) -> Tensor[]",
    _run_hooks,
    lambda updater, after, grads: _like(grads),
)


def _run_activation_hook(backward: Tensor, *arguments: Any) -> list[Tensor]:
    with recording_gradients(False):
        return [backward.clone(), *owner_of(backward).run_activation_hook(*arguments)]


def _fake_activation_hook(backward: Tensor, site: int, grads: list[Tensor | None], sizes: list[int]) -> list[Tensor]:
    return _like([backward, *(each for each in grads[: sizes[0] if sizes else 1] if each is not None)])


# `grads` are the hook's tuples in one list, which `sizes` splits, or else its one gradient. The first result is the
# handle for the next hook, which keeps them in order. The others replace the first tuple's tensors.
run_activation_hook = define(
    "run_activation_hook(Tensor backward, int site, Tensor?[] grads, int[] sizes) -> Tensor[]",
    _run_activation_hook,
    _fake_activation_hook,
)
