"""The autograd engine's and the dispatcher's private corners."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from compilepath._compat.probe import require

current_backward_id: Callable[[], int] = require("torch:_C._current_graph_task_id")
after_backward: Callable[[Callable[[], None]], None] = require(
    "torch.autograd:Variable._execution_engine.queue_callback"
)
tree_map_only = require("torch.utils._pytree:tree_map_only")
NO_TORCH_FUNCTION = require("torch:_C._disabled_torch_function_impl")
HOOK_ATTRIBUTES = ("_backward_hooks", "_post_accumulate_grad_hooks")

_will_execute = require("torch:_C._will_engine_execute_node")
_make_wrapper_subclass = require("torch:Tensor._make_wrapper_subclass")
for _name in HOOK_ATTRIBUTES:
    require(f"torch:Tensor.{_name}")


def will_accumulate(node: Node) -> bool:
    """Whether the running backward pass reaches this leaf's accumulator."""
    try:
        return _will_execute(node)
    except RuntimeError:  # torch.autograd.grad refuses the question, and accumulates nothing
        return False


def has_gradient_hooks(tensor: Tensor) -> bool:
    return any(getattr(tensor, name) for name in HOOK_ATTRIBUTES)


def storageless_like(cls: type, tensor: Tensor) -> Any:
    return _make_wrapper_subclass(cls, tensor.shape, dtype=tensor.dtype, device=tensor.device)


def is_random(target: object) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
