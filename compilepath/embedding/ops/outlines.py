"""Operators that are quick to trace, for features that the model may never read.

Dynamo works out each result's size by running a composite operator's whole body on fake tensors. An outline only states
the size. Those that survive the removal of unread features are then replaced by their bodies.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from compilepath.kernels.library import define, define_composite

BODIES: dict[Any, Any] = {}


def _not_filled_in(ctx: Any, grad: Any) -> NoReturn:
    raise AssertionError("an outline reached autograd")


def define_outline(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    outline = define(f"outline_{schema}", run, fake)
    torch.library.register_autograd(outline, _not_filled_in)  # so that the result requires a gradient when it should
    BODIES[outline] = define_composite(schema, run)
    return outline


def define_view_outline(schema: str, run: Callable[..., Any], unchecked: Callable[..., Any]) -> Any:
    """`unchecked` gives the same view as `run`."""
    outline = define_composite(f"outline_{schema}", unchecked)
    BODIES[outline] = define_composite(schema, run)
    return outline
