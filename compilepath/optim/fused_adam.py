"""Has torch's fused kernel step what a compiled model's Adam holds besides the tables that go by row.

On a CPU it keeps the same state as the default code, and passes over memory once where that takes seven passes.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from compilepath.optim.rules import Group
from compilepath.optim.slots import has_step_hooks

_compiled = WeakIdKeyDictionary()


def note_compiled(inputs: Iterable[object]) -> None:
    """Takes a graph's inputs."""
    _compiled.update((each, True) for each in inputs if isinstance(each, torch.nn.Parameter))


def trains_compiled_model(optimizer: Optimizer) -> bool:
    return any(parameter in _compiled for group in optimizer.param_groups for parameter in group["params"])


def fuse_adam(optimizer: Optimizer, groups: Sequence[Group]) -> bool:
    """`groups` are copies of its own, for one step. Returns whether any was changed."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return False
    if has_step_hooks(optimizer):  # they may edit the real groups
        return False
    fusable = [group for group in groups if _can_fuse(optimizer, group)]
    for group in fusable:
        group["fused"] = True
    return bool(fusable)


def _can_fuse(optimizer: Optimizer, group: Group) -> bool:
    if group["fused"] is not None or group["foreach"] is not None or group["capturable"] or group["differentiable"]:
        return False
    stepped = (parameter for parameter in group["params"] if parameter.grad is not None)
    return all(_is_plain(each) for p in stepped for each in (p, p.grad, *optimizer.state.get(p, {}).values()))


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()
