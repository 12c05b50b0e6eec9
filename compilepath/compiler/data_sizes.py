"""Keeps `x[mask]`, `unique` and `.item()` in a graph, and right where torch would guess about their results."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols

from compilepath._compat import shapes, unbacked
from compilepath.compiler.assumptions import outcomes_now
from compilepath.compiler.nodes import example, is_ours, is_trained, squeezed_sizes
from compilepath.embedding.indices import operation_name

_MAX_VALUES = 64  # in a graph that may break. More come from a loop over the samples.
# Their tracing, or that of their gradient, compares a size with 0 or 1.
_COMPARE_SIZES = {"cummax", "cummin", "diag", "diagonal", "isin"}
_COMPARE_SIZES_IN_BACKWARD = {"cumsum", "cumprod", "logcumsumexp", "prod"}
_EXTREMES = {"max", "min"}
_Float = float | torch.SymFloat
_Number = int | torch.SymInt | torch.SymBool | _Float


@contextlib.contextmanager
def tracing(may_break: bool) -> Iterator[None]:
    """Under the compile lock, for one frame, inside `answering`."""
    with unbacked.around_each_node(_trace), unbacked.capturing() if may_break else contextlib.nullcontext():
        yield


def _trace(node: fx.Node, fake_value: Callable[[], Any]) -> Any:
    given = [each for each in map(example, node.all_input_nodes) if isinstance(each, Tensor | _Number)]
    unknown, attempt = free_unbacked_symbols(given), unbacked.attempt()
    if unknown and not is_ours(node):
        _settle_guesses(node)
    value = fake_value()
    if isinstance(value, _Number) and not all(each.is_integer for each in unknown):
        _refuse_rounding(node, value)
    if attempt and unbacked.has_new_symbols() and not is_ours(node):
        attempt.made.append(node)
        if len(attempt.made) > _MAX_VALUES:
            unbacked.break_graph("Data dependent operator", f"it has given over {_MAX_VALUES} sizes or numbers.")
    return value


def _refuse_rounding(node: fx.Node, result: object) -> None:
    """torch takes `x % 1` for 0, and leaves the float out of a separate backward graph that needs it as an integer."""
    is_remainder = operation_name(node.target) in ("mod", "floordiv")
    if is_remainder or (unbacked.attempt() and not isinstance(result, _Float)):
        unbacked.break_graph("Data-dependent float", "it rounds or tests a float that was read from a tensor.")


def _settle_guesses(node: fx.Node) -> None:
    """Each test here is assumed and checked like one of the model's own."""
    name, tensor = operation_name(node.target), example(node.all_input_nodes[0])
    if not isinstance(tensor, Tensor):
        return
    if name in ("getitem", "setitem"):
        for bound in _slice_bounds(node.args[1]):
            _outcome(bound >= 0)
    elif name == "squeeze":
        if any(_outcome(size == 1) is None for size in squeezed_sizes(node) if free_unbacked_symbols(size)):
            unbacked.break_graph("Data-dependent squeeze", "its result has fewer dims if a size turns out to be 1.")
    elif name in _EXTREMES and len(node.args) + len(node.kwargs) == 1:
        for size in filter(free_unbacked_symbols, tensor.shape):
            shapes.check(size >= 1)  # eager raises, where Inductor would give an infinity
    elif name in _COMPARE_SIZES or (name in _COMPARE_SIZES_IN_BACKWARD and is_trained(tensor)):
        for each in map(example, node.all_input_nodes):
            for size in filter(free_unbacked_symbols, getattr(each, "shape", ())):
                if _outcome(size >= 2) is False:
                    unbacked.break_graph("Data-dependent size of 0 or 1", f"torch cannot trace {name} over it.")


def _slice_bounds(index: Any) -> Iterator[torch.SymInt]:
    for item in index if isinstance(index, tuple) else (index,):
        for bound in map(example, (item.start, item.stop) if isinstance(item, slice) else ()):
            if isinstance(bound, torch.SymInt) and free_unbacked_symbols(bound):
                yield bound


def _outcome(test: Any) -> bool | None:
    try:
        return bool(test)
    except GuardOnDataDependentSymNode:
        return None


def refuse_wrong_guesses(graph: fx.Graph) -> None:
    """In a backend. torch asserts that two sizes which meet are equal, though eager would broadcast a 1."""
    ours = {symbol for node in graph.nodes if is_ours(node) for symbol in node.meta.get("unbacked_bindings") or ()}
    outcomes = outcomes_now(graph, [each for each in unbacked.asserted_equalities() if not each.free_symbols & ours])
    attempt = unbacked.attempt()
    if attempt and attempt.made:
        loops_over_samples = any(2 <= size <= len(attempt.made) for size in unbacked.fixed_sizes())
        if (loops_over_samples or not all(outcomes)) and unbacked.give_up():
            unbacked.break_if_given_up()
    if False in outcomes:
        raise NotImplementedError("a size that depends on data must equal another, and in this batch it does not")
