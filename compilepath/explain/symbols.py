"""A graph's symbols under readable names, and its guards in their simplest form."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import sympy
from torch import fx

from compilepath._compat import observe
from compilepath.embedding.ops.jagged import read_size
from compilepath.explain.calls import CallTarget
from compilepath.explain.places import locate, spell
from compilepath.explain.report import Graph, SizeGuard, Symbol

_JAGGED = re.compile(r"(?P<owner>.*)\.(?P<field>values|weights|lengths|offsets)\(\)\.size\(0\)$")
_ONE_KEY = re.compile(r".*\['(?P<key>[^']*)'\]\.lengths\(\)\.size\(0\)$")
_SIZES = sympy.Interval(0, sympy.oo)


def describe(
    graph: fx.GraphModule, target: CallTarget, samples: int
) -> tuple[tuple[Symbol, ...], tuple[SizeGuard, ...]]:
    """While `graph` is being compiled."""
    facts = observe.size_facts()
    # Symbols that the trace found equal are one. One that it fixed keeps its name, for the guard that did so.
    merged = {old: new for old, new in facts.equal.items() if new.free_symbols}
    sources: dict[Any, list[str]] = defaultdict(list)
    for symbol in filter(facts.hints.__contains__, facts.sources):
        sources[merged.get(symbol, symbol)] += [spell(source, target) for source in facts.sources[symbol]]
    sizes = {
        symbol: Symbol("", facts.hints[symbol], tuple(dict.fromkeys(found)))
        for symbol, found in sources.items()
        if symbol.is_Symbol and symbol in facts.hints
    }
    names = _names(sizes, samples)
    named = {symbol: sympy.Symbol(name, integer=True) for symbol, name in names.items()}
    guards = simplified((test.xreplace(merged).xreplace(named), where) for test, where in facts.guards)
    used = {symbol for node in graph.graph.nodes for symbol in observe.symbols_in(node)}
    symbols = [Symbol(names[s], size.example, size.sources) for s, size in sizes.items() if s in used]
    symbols.sort(key=lambda symbol: (symbol.name != "batch", symbol.name))
    return (*symbols, *_from_data(graph, facts)), guards


def _names(sizes: dict[Any, Symbol], samples: int) -> dict[Any, str]:
    counts = [s for s, size in sizes.items() if size.example == samples and any(map(_may_count_samples, size.sources))]
    batch = max(counts, key=lambda symbol: _likeness_to_batch(sizes[symbol]), default=None)
    names: dict[Any, str] = {}
    for symbol, size in sizes.items():
        name = "batch" if symbol == batch else _name(min(size.sources, key=lambda source: "weights" in source))
        names[symbol] = size.sources[0] if name in names.values() else name
    return names


def _may_count_samples(source: str) -> bool:
    if _ONE_KEY.match(source) or source.endswith(".inverse_indices()[1].size(1)"):
        return True
    return source.endswith(".size(0)") and not _JAGGED.match(source) and not re.search(r"offsets", source)


def _likeness_to_batch(size: Symbol) -> tuple[bool, int]:
    return any("inverse_indices" in source for source in size.sources), len(size.sources)


def _name(source: str) -> str:
    if found := re.search(r"_compilepath_received_(\d+)\.(\w+)", source):
        return f"input_dist_{found[1]}[{found[2]}]"
    if found := _ONE_KEY.match(source):
        return f"bags[{found['key']}]"
    if found := _JAGGED.match(source):
        kind = {"values": "ids", "lengths": "bags"}.get(found["field"], found["field"])
        return f"{kind}[{found['owner'].rpartition('.')[2]}]"
    return source


def _from_data(graph: fx.GraphModule, facts: observe.SizeFacts) -> Iterator[Symbol]:
    for node in graph.graph.nodes:
        if any(symbol not in facts.equal for symbol in observe.symbols_made_by(node)):
            name = str(node.args[1]) if node.target is read_size else f"size[{node.name}]"
            yield Symbol(name, None, (locate(observe.stack_of(node)) or node.name,))


def renamed(text: str, graphs: Iterable[Graph]) -> str:
    """With the graphs' symbols in place of the sizes that they stand for."""
    names = {source: each.name for graph in graphs for each in graph.symbols for source in each.sources}
    for source in filter(lambda source: ".size(" in source, names):
        text = re.sub(rf"(?<![\w.]){re.escape(source)}", names[source], text)
    return text


def simplified(guards: Iterable[tuple[Any, str]]) -> tuple[SizeGuard, ...]:
    """Solves each guard on one size for that size, and leaves out those that others imply."""
    places: dict[Any, str] = {}
    for test, where in guards:
        test = _solved(test)
        if test.free_symbols:
            places[test] = places.get(test) or where
    allowed = {test: sizes for test in places if (sizes := _solutions(test)) is not None}

    def is_implied(test: Any) -> bool:
        rivals = (other for other in allowed if other != test and other.free_symbols == test.free_symbols)
        return test in allowed and any((allowed[other] - allowed[test]).is_empty for other in rivals)

    return tuple(SizeGuard(_written(test), where) for test, where in places.items() if not is_implied(test))


def _solutions(test: Any) -> Any:
    if not test.is_Relational or len(test.free_symbols) != 1 or not test.lhs.is_Symbol or not test.rhs.is_Integer:
        return None
    bound = test.rhs
    sets = {"==": sympy.FiniteSet(bound), "!=": _SIZES - sympy.FiniteSet(bound), "<=": sympy.Interval(0, bound)}
    return sets.get(test.rel_op, sympy.Interval(bound, sympy.oo))


def _solved(test: Any) -> Any:
    if not test.is_Relational:
        return test
    difference = sympy.expand(test.lhs - test.rhs)
    if len(difference.free_symbols) != 1 or not difference.is_polynomial() or sympy.degree(difference) != 1:
        return test if test.atoms(sympy.Function) else sympy.simplify(test).canonical
    (size,) = difference.free_symbols
    slope, offset = sympy.Poly(difference, size).all_coeffs()
    root, relation = -offset / slope, (test if slope > 0 else test.reversed).rel_op
    if relation in ("==", "!="):
        return sympy.Rel(size, root, relation) if root.is_Integer and root >= 0 else sympy.true
    if relation in ("<", "<="):
        return size <= (sympy.ceiling(root) - 1 if relation == "<" else sympy.floor(root))
    least = sympy.floor(root) + 1 if relation == ">" else sympy.ceiling(root)
    return size >= least if least > 0 else sympy.true


def _written(test: Any) -> str:
    return f"{test.lhs} {test.rel_op} {test.rhs}" if test.is_Relational else str(test)
