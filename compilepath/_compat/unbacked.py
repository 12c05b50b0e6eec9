"""Sizes and numbers that depend on data, which torch calls unbacked, while Dynamo traces."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import sympy
from torch import fx

from compilepath._compat import shapes
from compilepath._compat.patches import swapped
from compilepath._compat.probe import require

_dynamo_config = require("torch._dynamo:config")
_NODE_MAKERS = [require(f"torch._dynamo.variables.{name}") for name in ("builder", "tensor")]
_Root = require("torch._dynamo.symbolic_convert:InstructionTranslator")
_unimplemented = require("torch._dynamo.exc:unimplemented")
_tracing_context = require("torch._guards:TracingContext.get")
_current_compilation = require("torch._guards:CompileContext.try_get")
_FLAGS = ("capture_scalar_outputs", "capture_dynamic_output_shape_ops")
_ATTEMPT = "compilepath_attempt"


@dataclass
class Attempt:
    """One frame's try at a graph that holds such values, although it may break."""

    made: list[fx.Node] = field(default_factory=list)  # the nodes at which `torch.compile` would have broken
    has_failed: bool = False


def attempt() -> Attempt | None:
    """In a compilation. None if there is nothing to fall back on."""
    return getattr(_current_compilation(), _ATTEMPT, None)


@contextmanager
def capturing() -> Iterator[None]:
    """Under the compile lock, for one frame. If it then fails, it is traced again and breaks at each such value."""
    original = _Root.run

    def run(translator: Any) -> None:
        is_capturing = all(getattr(_dynamo_config, flag) for flag in _FLAGS)
        setattr(_current_compilation(), _ATTEMPT, Attempt() if is_capturing else None)
        try:
            original(translator)
        except (shapes.RESTART, Warning):
            raise
        except Exception:
            if give_up():
                break_if_given_up(translator)
            raise

    with _dynamo_config.patch(dict.fromkeys(_FLAGS, True)), swapped(_Root, "run", run):
        yield


def give_up() -> bool:
    """Notes a failure. Returns whether the frame will be traced again, so that it needs no other remedy."""
    if (current := attempt()) is None or not current.made:
        return False
    current.has_failed = True
    return True


def break_if_given_up(translator: Any = None) -> None:
    if (current := attempt()) is not None and current.has_failed:
        for flag in _FLAGS:
            setattr(_dynamo_config, flag, False)  # `capturing` restores it
        shapes.trace_again("sizes that depend on data must break the graph", translator)


@contextmanager
def around_each_node(trace: Callable[[fx.Node, Callable[[], Any]], Any]) -> Iterator[None]:
    """Under the compile lock. `trace` takes a new node, and the function that gives its fake value."""

    def fake_value(original: Callable[..., Any], node: fx.Node, *args: Any, **kwargs: Any) -> Any:
        return trace(node, lambda: original(node, *args, **kwargs))

    with ExitStack() as undo:
        for module in _NODE_MAKERS:
            undo.enter_context(swapped(module, "get_fake_value", functools.partial(fake_value, module.get_fake_value)))
        yield


def has_new_symbols() -> bool:
    """Right after a node has got its fake value."""
    return bool(_tracing_context().fake_mode.shape_env.pending_fresh_unbacked_symbols)


def break_graph(kind: str, explanation: str) -> None:
    _unimplemented(gb_type=kind, context="", explanation=explanation, hints=[])


def asserted_equalities() -> list[Any]:
    """Of sympy: what the graph so far asserts as it runs."""
    by_symbol = _tracing_context().fake_mode.shape_env.deferred_runtime_asserts
    return [each.expr for asserts in by_symbol.values() for each in asserts if isinstance(each.expr, sympy.Eq)]


def fixed_sizes() -> list[int]:
    """The values to which the trace has held sizes that were meant to vary."""
    shape_env = _tracing_context().fake_mode.shape_env
    return [
        int(value)
        for symbol, value in shape_env.replacements.items()
        if symbol in shape_env.var_to_sources and value.is_Integer
    ]
