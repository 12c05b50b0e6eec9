"""Traces through a test on the batch, such as `if rows.size(0) == 1` or `if mask.any()`, by assuming its outcome.

Ahead of each run, the outcomes are worked out from the batch. If one is not as assumed, nothing has been written, and
the call goes to the graph of the other branch. Where the graph may break, the call cannot start again, so each frame's
guards do this.
"""

import functools
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn

from compilepath._compat.compiler import was_written
from compilepath._compat.data_dependent import (
    Condition,
    answering,
    assumed_so_far,
    can_guard,
    first_expression,
    guard_inputs,
    key_get,
    take_assumed,
    traced_input,
)
from compilepath.compiler.nodes import is_trained
from compilepath.compiler.writes import note_hidden_writes
from compilepath.embedding.indices import operation_name
from compilepath.embedding.ops.fbgemm import fbgemm_tables
from compilepath.embedding.ops.lookup import pool

_MAX_TESTS = 128  # in one graph
_MAX_GUARDED_TESTS = 4  # few, so that a loop over the samples is left to Python
_MAX_GRAPHS = 8  # independent tests multiply, and each graph takes as long to compile as the first
_NO_MODULE = nn.Module()
_GUARDED = "compilepath_guarded"
_SELECTIONS = ("getitem", "masked_select", "repeat_interleave")  # the values of their first argument decide no size
_NOT_REPEATABLE = re.compile("rand|dropout|bernoulli|multinomial|normal|poisson|_norm")


class OtherBranch(Exception):
    def __init__(self, number: int) -> None:
        self.number = number

    def after(self, unusual: tuple[int, ...]) -> tuple[int, ...]:
        """The tests that go the unusual way, by number. Those after this one may be other tests now."""
        return tuple(sorted({each for each in unusual if each <= self.number} ^ {self.number}))


class Branches:
    """Chooses the outcomes of one function's tests. The usual one of each is the one that was seen first."""

    def __init__(self) -> None:
        self._usual: dict[tuple[int, ...], bool] = {}  # by a test's number, after the unusual ones that led to it
        self._traced: set[tuple[int, ...]] = set()

    @contextmanager
    def assuming(self, unusual: tuple[int, ...]) -> Iterator[None]:
        """For one compilation. A branch that does not compile must not become the usual one."""
        usual = dict(self._usual)
        try:
            with answering(functools.partial(self._assume, unusual)):
                yield
        except BaseException:
            self._usual = usual
            raise

    def _assume(self, unusual: tuple[int, ...], graph: fx.Graph, condition: Condition, number: int) -> bool | None:
        if len(self._traced) < _MAX_GRAPHS:
            self._traced.add(unusual)
        if unusual not in self._traced or number >= _MAX_TESTS or not (tests := _Tests(graph)).steps_to(condition):
            return None
        key = (*(each for each in unusual if each < number), number)
        if key not in self._usual:
            if (seen := tests.outcome_or_none(condition, map(traced_input, tests.placeholders))) is None:
                return None
            self._usual[key] = seen != (number in unusual)
        return self._usual[key] != (number in unusual)


class GuardedBranches:
    """For frames whose graphs may break. Each test goes as it does now, and a guard holds later calls to that."""

    def __init__(self) -> None:
        self._graphs: Counter[CodeType] = Counter()
        self._has_assumed = False

    @contextmanager
    def assuming(self, code: CodeType) -> Iterator[None]:
        """For one compilation."""
        self._has_assumed = False
        with answering(functools.partial(self._assume, code)):
            yield
        self._graphs[code] += self._has_assumed

    def _assume(self, code: CodeType, graph: fx.Graph, condition: Condition, number: int) -> bool | None:
        if self._graphs[code] >= _MAX_GRAPHS or number >= _MAX_GUARDED_TESTS:
            return None
        copies: dict[fx.Node, fx.Node] = {}
        (own := fx.Graph()).graph_copy(graph, copies)  # Dynamo goes on to change its graph
        condition, tests = copies.get(condition, condition), _Tests(own)
        steps = tests.steps_to(condition)
        needed = tests.placeholders = [each for each in tests.placeholders if each in steps]
        if not needed or not all(map(can_guard, needed)) or any(map(_reads_weights, steps)):
            return None

        outcome = functools.partial(tests.outcome_or_none, condition)
        if (seen := outcome(map(traced_input, needed))) is not None:
            guard_inputs(needed, lambda *inputs: outcome(inputs) == seen, "the outcome of a test on the batch")
            self._has_assumed = vars(graph)[_GUARDED] = True
        return seen


def _reads_weights(node: fx.Node) -> bool:
    """Without gradients a whole model is repeatable, but it should not run twice."""
    return node.target in (pool, fbgemm_tables) or (
        node.op == "placeholder" and isinstance(traced_input(node), nn.Parameter)
    )


def checker_of_assumptions(module: fx.GraphModule) -> Callable[[Sequence[Any]], None] | None:
    """In a backend. The result takes the graph's inputs, and raises `OtherBranch`."""
    if not (assumed := take_assumed()) or _GUARDED in vars(module.graph):
        return None
    tests = _Tests(module.graph)

    def check(inputs: Sequence[Any]) -> None:
        interpreter = tests.interpreter(inputs)
        for number, (condition, outcome) in enumerate(assumed):
            if tests.outcome(condition, interpreter) != outcome:
                raise OtherBranch(number)

    return check


def outcomes_now(graph: fx.Graph, conditions: Sequence[Condition]) -> list[bool | None]:
    """For the batch being traced; empty if it takes another branch. None where the batch alone does not decide."""
    if not conditions:
        return []
    tests = _Tests(graph)
    inputs = list(map(traced_input, tests.placeholders))
    if any(tests.outcome_or_none(condition, inputs) != outcome for condition, outcome in assumed_so_far()):
        return []
    return [tests.outcome_or_none(each, inputs) if tests.steps_to(each) else None for each in conditions]


class _Tests:
    """Runs as little of a graph as gives the outcome of a test."""

    def __init__(self, graph: fx.Graph) -> None:
        note_hidden_writes(graph)
        self.placeholders = list(graph.find_nodes(op="placeholder"))
        self._sources: dict[sympy.Symbol, tuple[fx.Node, Callable[[Any], int]]] = {}
        for node in self.placeholders:
            example = node.meta.get("example_value")
            self._sources[first_expression(example)] = node, int
            for dim, size in enumerate(example.shape if isinstance(example, Tensor) else ()):
                self._sources[first_expression(size)] = node, operator.methodcaller("size", dim)
        for node in graph.nodes:
            for symbol, path in (node.meta.get("unbacked_bindings") or {}).items():
                self._sources[symbol] = _source_of(node, path)

    def steps_to(self, condition: Condition) -> set[fx.Node]:
        """Empty unless each comes out the same when computed twice: from the batch, and nothing that is trained."""
        seen, waiting = set(), [condition] if isinstance(condition, fx.Node) else [*condition.free_symbols]
        while waiting:
            if (needed := waiting.pop()) in seen:
                continue
            seen.add(needed)
            if not isinstance(needed, fx.Node):
                if needed not in self._sources:
                    return set()
                waiting.append(self._sources[needed][0])
            elif not _is_repeatable(needed):
                return set()
            else:
                waiting += _needs(needed)
        return {each for each in seen if isinstance(each, fx.Node)}

    def interpreter(self, inputs: Iterable[Any]) -> fx.Interpreter:
        interpreter = fx.Interpreter(_NO_MODULE, garbage_collect_values=False, graph=fx.Graph())
        interpreter.env = dict(zip(self.placeholders, inputs))
        return interpreter

    @torch.no_grad()
    def outcome(self, condition: Condition, interpreter: fx.Interpreter) -> bool:
        return bool((self._run if isinstance(condition, fx.Node) else self._evaluate)(condition, interpreter))

    def outcome_or_none(self, condition: Condition, inputs: Iterable[Any]) -> bool | None:
        try:
            return self.outcome(condition, self.interpreter(inputs))
        except Exception:  # eager will raise it, in its own words
            return None

    def _evaluate(self, expression: Any, interpreter: fx.Interpreter) -> Any:
        sources = {symbol: self._sources[symbol] for symbol in expression.free_symbols}
        return expression.xreplace(
            {symbol: sympy.Integer(int(read(self._run(node, interpreter)))) for symbol, (node, read) in sources.items()}
        )

    def _run(self, node: fx.Node, interpreter: fx.Interpreter) -> Any:
        known = interpreter.env
        if node not in known:
            for each in _needs(node):
                if isinstance(each, fx.Node):
                    self._run(each, interpreter)
            if (sized := _only_sized(node)) is None:
                known[node] = interpreter.run_node(node)
            else:
                example, rest = sized.meta["example_value"], fx.map_arg((node.args[1:], node.kwargs), known.get)
                shape = [int(self._evaluate(_expression(size), interpreter)) for size in example.shape]
                blank = torch.empty((), dtype=torch.bool, device=example.device).expand(shape)
                known[node] = getattr(interpreter, node.op)(node.target, (blank, *rest[0]), rest[1])
        return known[node]


def _source_of(node: fx.Node, path: Any) -> tuple[fx.Node, Callable[[Any], int]]:
    """Where to read the size that `node` introduces. Offsets give that of unpadded rows, whatever the rows hold."""
    if operation_name(node.target) == "dense_to_jagged":
        offsets: Any = node.args[1] if len(node.args) > 1 else node.kwargs["x_offsets"]
        return offsets[-1], lambda value: int(value.max())
    return node, lambda value: key_get(value, path)


def _expression(size: Any) -> Any:
    return sympy.Integer(size) if isinstance(size, int) else first_expression(size)


def _only_sized(node: fx.Node) -> fx.Node | None:
    """Its first argument, if that comes from trained weights and only its shape matters here."""
    source = node.args[0] if node.args else None
    selects = node.meta.get("unbacked_bindings") and operation_name(node.target) in _SELECTIONS
    return source if is_trained(source) and (selects or node.target == "size") else None  # type: ignore[return-value]


def _needs(node: fx.Node) -> Iterator[Any]:
    """Nodes and symbols."""
    sized = _only_sized(node)
    yield from (each for each in node.all_input_nodes if each is not sized)
    for size in sized.meta["example_value"].shape if sized else ():
        yield from _expression(size).free_symbols


def _is_repeatable(node: fx.Node) -> bool:
    example = node.meta.get("example_value")
    if node.op == "placeholder":
        return not isinstance(example, Tensor) or not was_written(example)
    if _only_sized(node):
        return True
    if isinstance(example, Tensor) and (example.requires_grad or was_written(example)):
        return False
    reads_blank = any(each.target != "size" and _only_sized(each) for each in node.all_input_nodes)
    return node.op != "get_attr" and not reads_blank and not _NOT_REPEATABLE.search(operation_name(node.target))
