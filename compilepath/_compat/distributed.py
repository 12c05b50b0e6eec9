"""Functional collectives, and the private parts of `DistributedDataParallel`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from compilepath._compat.probe import require

# The import registers their fake kernels and their gradients.
require("torch.distributed._functional_collectives:all_to_all_single_backward")
all_to_all = require("torch:ops._c10d_functional.all_to_all_single.default")
all_reduce = require("torch:ops._c10d_functional.all_reduce.default")
all_reduce_in_place = require("torch:ops._c10d_functional.all_reduce_.default")
wait = require("torch:ops._c10d_functional.wait_tensor.default")
COLLECTIVES = [all_to_all, all_reduce, all_reduce_in_place, wait]
_resolve_group = require("torch.distributed.distributed_c10d:_resolve_process_group")

for _name in (
    *("_pre_forward", "_post_forward", "_remove_autograd_hooks", "_build_params_for_reducer"),
    *("_build_debug_param_to_name_mapping", "_ddp_init_helper", "_set_static_graph", "_sync_buffers"),
):
    require(f"torch.nn.parallel:DistributedDataParallel.{_name}")


def group_named(name: Any) -> Any:
    """A functional collective takes a process group or its name."""
    return _resolve_group(name) if isinstance(name, str) else name


def lower_as_collective(operator: Any) -> None:
    """Inductor then keeps it in order with its own collectives, and keeps its input until the wait."""
    start = require("torch._inductor.ir:_CollectiveKernel.create_out_of_place")
    boxed = require("torch._inductor.ir:TensorBox.create")
    require("torch._inductor.lowering:add_layout_constraint")(
        operator, require("torch._inductor.lowering:constrain_to_fx_strides")
    )
    require("torch._inductor.lowering:register_lowering")(operator, type_promotion_kind=None)(
        lambda *arguments: boxed(start(operator, *arguments))
    )


def reduced_parameters(wrapper: Any) -> list[Tensor]:
    """The parameters whose gradients this `DistributedDataParallel` averages."""
    return wrapper._module_parameters


def communication_hooks(wrapper: Any) -> list[tuple[Callable[..., Any], Any]]:
    return wrapper._comm_hooks


def option_needing_reducer(wrapper: Any) -> str:
    """What makes this wrapper do more than average every gradient, if anything."""
    options = {
        "find_unused_parameters": wrapper.find_unused_parameters,
        "mixed_precision": wrapper.mixed_precision is not None,
        "a communication hook": wrapper._comm_hooks or hasattr(wrapper, "buffer_hook"),
        "a delayed all-reduce": wrapper._delay_all_reduce_params,
        "no_sync()": not wrapper.require_backward_grad_sync,
        "join()": wrapper._join_config.enable,
    }
    return next((name for name, is_set in options.items() if is_set), "")


def broadcast_buffers(wrapper: Any) -> None:
    wrapper._sync_buffers()


def run_in_place_of(wrappers: Sequence[Any], forward: Callable[[], Any]) -> Any:
    """Calls `forward` as if each of these had, so that they average the gradients of its backward pass."""
    for wrapper in wrappers:
        wrapper._pre_forward(None)
    output = forward()
    for wrapper in wrappers:
        output = wrapper._post_forward(output)
    return output


def detach_reducer(wrapper: Any) -> None:
    wrapper._remove_autograd_hooks()


def renew_reducer(wrapper: Any) -> None:
    """After `detach_reducer`. The wrapper then starts as if it were new."""
    parameters, sparse = wrapper._build_params_for_reducer()
    names = wrapper._build_debug_param_to_name_mapping(parameters)
    wrapper._ddp_init_helper(parameters, sparse, names, wrapper.static_graph)
    wrapper._has_rebuilt_buckets = False
    if wrapper.static_graph:
        wrapper.static_graph = False
        wrapper._set_static_graph()
    hooks, wrapper._comm_hooks = wrapper._comm_hooks, []
    for hook, state in hooks:
        wrapper.register_comm_hook(state, hook)
