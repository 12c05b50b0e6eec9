"""Traces through a test on the batch, such as `if rows.size(0) == 1` or `if mask.any()`, by assuming its outcome.

Ahead of each run, the outcomes are worked out from the batch. If one is not as assumed, nothing has been written, and
the call goes to the graph of the other branch.
"""

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from compilepath._compat.compiler import was_written
from compilepath._compat.data_dependent import Condition, first_expression, key_get, take_assumed, traced_input
from compilepath.embedding.indices import operation_name

_MAX_TESTS = 128  # in one graph
_MAX_GRAPHS = 8  # independent tests multiply, and each graph takes as long to compile as the first
_NO_MODULE = torch.nn.Module()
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

    def assume(self, unusual: tuple[int, ...], graph: fx.Graph, condition: Condition, number: int) -> bool | None:
        if len(self._traced) < _MAX_GRAPHS:
            self._traced.add(unusual)
        if unusual not in self._traced or number >= _MAX_TESTS or not (tests := _Tests(graph)).can_find(condition):
            return None
        key = (*(each for each in unusual if each < number), number)
        if key not in self._usual:
            try:
                seen = tests.outcome(condition, tests.interpreter(map(traced_input, tests.placeholders)))
            except Exception:  # eager will raise it, in its own words
                return None
            self._usual[key] = seen != (number in unusual)
        return self._usual[key] != (number in unusual)


def checker_of_assumptions(module: fx.GraphModule) -> Callable[[Sequence[Any]], None] | None:
    """In a backend. The result takes the graph's inputs, and raises `OtherBranch`."""
    if not (assumed := take_assumed()):
        return None
    tests = _Tests(module.graph)

    def check(inputs: Sequence[Any]) -> None:
        interpreter = tests.interpreter(inputs)
        for number, (condition, outcome) in enumerate(assumed):
            if tests.outcome(condition, interpreter) != outcome:
                raise OtherBranch(number)

    return check


class _Tests:
    """Runs as little of a graph as gives the outcome of a test."""

    def __init__(self, graph: fx.Graph) -> None:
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

    def can_find(self, condition: Condition) -> bool:
        """Only from what comes out the same when it is computed twice: the batch, and nothing that is trained."""
        seen, waiting = set(), [condition] if isinstance(condition, fx.Node) else [*condition.free_symbols]
        while waiting:
            if (needed := waiting.pop()) in seen:
                continue
            seen.add(needed)
            if not isinstance(needed, fx.Node):
                if needed not in self._sources:
                    return False
                waiting.append(self._sources[needed][0])
            elif not _is_repeatable(needed):
                return False
            else:
                waiting += _needs(needed)
        return True

    def interpreter(self, inputs: Iterable[Any]) -> fx.Interpreter:
        interpreter = fx.Interpreter(_NO_MODULE, garbage_collect_values=False, graph=fx.Graph())
        interpreter.env = dict(zip(self.placeholders, inputs))
        return interpreter

    @torch.no_grad()
    def outcome(self, condition: Condition, interpreter: fx.Interpreter) -> bool:
        return bool((self._run if isinstance(condition, fx.Node) else self._evaluate)(condition, interpreter))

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
    is_trained = isinstance(source, fx.Node) and getattr(source.meta.get("example_value"), "requires_grad", False)
    selects = node.meta.get("unbacked_bindings") and operation_name(node.target) in _SELECTIONS
    return source if is_trained and (selects or node.target == "size") else None  # type: ignore[return-value]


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
