"""The private attributes of modules and optimizers."""

import sys
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from compilepath._compat.probe import require

ATTACHED_OPTIMIZERS = "_in_backward_optimizers"
OPTIMIZER_HOOKS_SUFFIX = "_hooks"  # of the attributes that hold them

_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_MODULE_HOOKS = [require(f"torch.nn.modules.module:_global{name}") for name in _MODULE_HOOKS]
GLOBAL_STEP_HOOKS = [require(f"torch.optim.optimizer:_global_optimizer_{when}_hooks") for when in ("pre", "post")]


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def tensor_holder(module: nn.Module, name: str) -> dict[str, Any]:
    """The dict that holds this parameter or buffer."""
    return module._parameters if name in module._parameters else module._buffers


def hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    return [getattr(module, name) for name in _MODULE_HOOKS]


def step_hooks_of(optimizer: Optimizer) -> list[dict[int, Any]]:
    return [vars(optimizer).get(f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post")]


def attached_optimizers(parameter: Tensor) -> list[Optimizer]:
    """The optimizers that step this parameter in every backward pass.

    With `register_hook=False` they are only a note for TorchRec's sharder, and eager never runs them.
    """
    registry = sys.modules.get("torch.distributed.optim.apply_optimizer_in_backward")
    if registry is None or parameter not in registry.param_to_optim_hook_handle_map:
        return []
    return getattr(parameter, ATTACHED_OPTIMIZERS, [])


def attached_hooks(parameter: Tensor) -> dict[int, Any]:
    """The hooks that step its attached optimizer. `DistributedDataParallel` removes them and does the stepping."""
    registry = sys.modules["torch.distributed.optim.apply_optimizer_in_backward"]
    return registry.param_to_optim_hook_handle_map[parameter][0].hooks_dict_ref()


def has_own_step(optimizer: Optimizer) -> bool:
    """Whether something other than a learning-rate scheduler replaced this instance's `step`."""
    step = vars(optimizer).get("step")
    return step is not None and not hasattr(step, "_wrapped_by_lr_sched")


def is_outermost_step(optimizer: Optimizer) -> bool:
    """Called by a step hook. False in the `super().step()` of a subclass, which runs the hooks again."""
    running = sys._getframe(2).f_locals.get("func")
    return running is not None and running is getattr(type(optimizer).step, "__wrapped__", None)


def note_step_taken(optimizer: Optimizer) -> None:
    """Keeps schedulers from warning that they ran before the optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
