"""Defines operators, and the handles through which they reach Python objects."""

import itertools
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from compilepath._compat.autograd import skip_dispatcher

CHECKS: list[Any] = []

_library = torch.library.Library("compilepath", "DEF")
_owners: "WeakValueDictionary[float, Any]" = WeakValueDictionary()
_numbers = itertools.count(1)


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    tags: tuple[torch.Tag, ...] = (torch.Tag.flexible_layout,),
) -> Any:
    """Lower level than `torch.library.custom_op`, whose Python layers cost more than a small lookup does."""
    # Inductor's own CUDA graphs would replay these without the host's share of their work.
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe, *tags))
    op = getattr(torch.ops.compilepath, name).default
    skip_dispatcher(op, run)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"compilepath::{name}", fake, lib=_library)
    return op


def define_check(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """For an operator whose third result says that a batch is valid. Every write of a graph waits for that flag."""
    CHECKS.append(define(schema, run, fake))
    return CHECKS[-1]


def define_composite(schema: str, run: Callable[..., Any]) -> Any:
    """One node in Dynamo's graph, where rewrites can find it, and `run`'s own operations after that."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeImplicitAutograd")
    return getattr(torch.ops.compilepath, name).default


def new_handle(owner: object) -> Tensor:
    """A tensor that stands for `owner` in a graph. As an input, it keeps the graph the same for every owner."""
    number = float(next(_numbers))
    _owners[number] = owner
    with torch.inference_mode(False):
        return torch.tensor([number], dtype=torch.float64, device="cpu")


def owner_of(handle: Tensor) -> Any:
    return _owners[handle.item()]


def owner_if_handle(value: object) -> Any:
    """The owner if `value` is the very tensor that `new_handle` made, else None."""
    if type(value) is not Tensor or value.dtype != torch.float64 or value.shape != (1,) or not value.is_cpu:
        return None
    owner = _owners.get(value.item())
    return owner if getattr(owner, "handle", None) is value else None


class HasToken:
    """Its `token` is a handle of int64, which takes no gradient and which a graph can make from a constant."""

    def __init__(self) -> None:
        number = next(_numbers)
        with torch.inference_mode(False):
            self.token = torch.tensor([number], device="cpu")
        _owners[number] = self
