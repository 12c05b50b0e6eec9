"""The dispatcher's records, and operators that have no public name."""

from collections.abc import Callable
from typing import Any

from torch import fx
from torch.library import Library

from compilepath._compat.probe import require

CHECKPOINT = require("torch._higher_order_ops.wrap:tag_activation_checkpoint")
_CUSTOM_FUNCTION = require("torch._functorch.autograd_function:autograd_function_apply")
_HigherOrderOperator = require("torch._ops:HigherOrderOperator")

has_kernel: Callable[[str, str], bool] = require("torch:_C._dispatch_has_kernel_for_dispatch_key")
_registered = require("torch._library.simple_registry:singleton.find")


def has_fake_kernel(operator: str) -> bool:
    """Whether fake tensors can run it, by a kernel of their own or through the operators that it calls."""
    keys = ("Meta", "CompositeImplicitAutograd")
    return _registered(operator).fake_impl.kernel is not None or any(has_kernel(operator, key) for key in keys)


def fake_kernel_of(operator: str) -> Any:
    return _registered(operator).fake_impl.kernel


def add_fake_kernel(operator: str, fake: Callable[..., Any], library: Library) -> None:
    """`torch.library.register_fake` accepts one only from the module that the operator's C++ library names."""
    _registered(operator).fake_impl.register(fake, fake.__module__, library, allow_override=True)


def hides_gradients(target: object) -> bool:
    """Whether Dynamo's fake results of this call may lack their path back to its arguments."""
    return isinstance(target, _HigherOrderOperator) and target not in (CHECKPOINT, _CUSTOM_FUNCTION)


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def written_by(node: fx.Node) -> list[fx.Node]:
    """The arguments that a call changes in place."""
    arguments = getattr(getattr(node.target, "_schema", None), "arguments", ())
    given = dict(zip((each.name for each in arguments), node.args)) | dict(node.kwargs)
    written: list[fx.Node] = []
    for each in arguments:
        if each.alias_info is not None and each.alias_info.is_write:
            fx.map_arg(given.get(each.name), written.append)
    return written
