"""Answers the questions that Dynamo cannot: those about a size that depends on data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from compilepath._compat.patches import swapped
from compilepath._compat.probe import require

_current_translator = require("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")
_tracing_context = require("torch._guards:TracingContext.try_get")
key_get = require("torch.utils._pytree:key_get")
require("torch.fx.experimental.symbolic_shapes:ShapeEnv.guard_or_defer_runtime_assert")
_ASSUMED = "compilepath_assumed"

Condition = Any  # of sympy
# Takes the graph so far, a condition and the number of earlier answers. None leaves the question to Dynamo.
Answer = Callable[[fx.Graph, Condition, int], bool | None]


@contextmanager
def answering(answer: Answer) -> Iterator[None]:
    """Under the compile lock. It ends when the backend calls `take_assumed`."""
    original = ShapeEnv.evaluate_expr

    def evaluate(shape_env: Any, condition: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(shape_env, condition, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            assumed = vars(shape_env).setdefault(_ASSUMED, [])
            unknown = set(filter(shape_env.is_unbacked_symint, condition.free_symbols))
            if assumed is None or shape_env is not _shape_env() or not unknown <= shape_env.size_like:
                raise
            if (holds := answer(_current_translator().output.graph, condition, len(assumed))) is None:
                raise
        assumed.append(condition if holds else ~condition)
        shape_env.guard_or_defer_runtime_assert(assumed[-1], "a size is not as it was assumed")
        return sympy.true if holds else sympy.false

    with swapped(ShapeEnv, "evaluate_expr", evaluate):
        yield


def take_assumed() -> list[Condition]:
    """In a backend: what the trace has taken for true, in order."""
    shape_env = _shape_env()
    assumed, vars(shape_env)[_ASSUMED] = vars(shape_env).get(_ASSUMED), None
    return assumed or []


def _shape_env() -> Any:
    context = _tracing_context()
    return context and context.fake_mode.shape_env


def first_expression(size: object) -> Any:
    """As it was made, before torch found it equal to another."""
    return size.node._expr if isinstance(size, torch.SymInt) else None
