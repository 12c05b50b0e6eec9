"""What `explain` found, as data and as text. A `where` is a line of the user's code, or empty."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from compilepath.errors import in_bytes

_MAX_NAMES = 3
_MAX_GRAPHS = 6


@dataclass(frozen=True)
class Symbol:
    name: str
    example: int | None  # its value in the batch that was traced; None if it is read from a tensor's contents
    sources: tuple[str, ...]


@dataclass(frozen=True)
class SizeGuard:
    condition: str
    where: str


@dataclass(frozen=True)
class Graph:
    batch: int  # the position of the batch that needed it
    operations: int
    symbols: tuple[Symbol, ...]
    guards: tuple[SizeGuard, ...]


@dataclass(frozen=True)
class Break:
    reason: str
    where: str
    remedy: str


@dataclass(frozen=True)
class Recompile:
    batch: int
    reason: str
    where: str
    remedy: str


@dataclass(frozen=True)
class TableReport:
    name: str
    rows: int
    width: int
    kernel: str  # "cpp", "triton", "fbgemm", or "torch" for the module's own operators
    update: str  # "rows", "dense", "sparse", "frozen" or "unknown"
    detail: str
    dense_gradient_bytes: int = 0
    dense_traffic_bytes: int = 0  # read and written by each step


@dataclass(frozen=True)
class Fallback:
    subject: str  # a module's path, "step", or "graph 0"
    reason: str
    remedy: str


@dataclass(frozen=True)
class Timing:
    part: str
    milliseconds: float  # of each step


@dataclass(frozen=True)
class Explanation:
    batches: int
    graphs: tuple[Graph, ...]
    breaks: tuple[Break, ...]
    recompiles: tuple[Recompile, ...]
    tables: tuple[TableReport, ...]
    fallbacks: tuple[Fallback, ...]
    timings: tuple[Timing, ...] = ()

    def as_dict(self) -> dict[str, Any]:
        """Ready for `json.dumps`."""
        return asdict(self)

    def __str__(self) -> str:
        counts = [_count(len(getattr(self, f"{noun}s")), noun) for noun in ("graph", "break", "recompile", "fallback")]
        sections = {
            "Breaks": [_entry(each.reason, each.where, each.remedy) for each in self.breaks],
            "Recompiles": [_entry(f"Batch {r.batch}: {r.reason}", r.where, r.remedy) for r in self.recompiles],
            "Fallbacks": list(self._fallbacks()),
            "Tables": list(self._tables()),
            "Time of a step": list(self._timings()),
            "Graphs": [_graph(number, graph) for number, graph in enumerate(self.graphs[:_MAX_GRAPHS])],
        }
        if len(self.graphs) > _MAX_GRAPHS:
            sections["Graphs"].append(f"and {len(self.graphs) - _MAX_GRAPHS} more, in .graphs")
        parts = [f"{title}\n" + textwrap.indent("\n".join(lines), "  ") for title, lines in sections.items() if lines]
        return "\n\n".join([f"{_count(self.batches, 'batch', 'batches')}: {', '.join(counts)}", *parts])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _timings(self) -> Iterator[str]:
        total = sum(each.milliseconds for each in self.timings)
        for each in self.timings:
            yield f"{each.milliseconds:8.2f} ms {each.milliseconds / total:4.0%}  {each.part}"

    def _fallbacks(self) -> Iterator[str]:
        alike = defaultdict(list)
        for each in self.fallbacks:
            alike[each.reason, each.remedy].append(each.subject)
        for (reason, remedy), subjects in alike.items():
            yield _entry(f"{_some(subjects)}: {reason}", "", remedy)

    def _tables(self) -> Iterator[str]:
        alike = defaultdict(list)
        for table in self.tables:
            alike[table.kernel, table.detail].append(table)
        for (kernel, detail), tables in alike.items():
            yield _some([f"{table.name} [{table.rows} x {table.width}]" for table in tables])
            yield f"  kernel: {kernel}\n  update: {detail}"
            if gradient := sum(table.dense_gradient_bytes for table in tables):
                traffic = in_bytes(sum(table.dense_traffic_bytes for table in tables))
                yield f"  cost:   {in_bytes(gradient)} of gradient, and {traffic} or more read and written every step"


def _entry(title: str, where: str, remedy: str) -> str:
    return "\n".join([title, *([f"  at {where}"] if where else []), f"  remedy: {remedy}"])


def _graph(number: int, graph: Graph) -> str:
    lines = [f"Graph {number}, for batch {graph.batch}: {_count(graph.operations, 'operation')}"]
    for symbol in graph.symbols:
        value = "depends on the data" if symbol.example is None else f"was {symbol.example}"
        lines.append(f"  {symbol.name} {value}: {_some(list(symbol.sources))}")
    for guard in graph.guards:
        lines.append(f"  holds while {guard.condition}" + (f", from {guard.where}" if guard.where else ""))
    return "\n".join(lines)


def _some(names: list[str]) -> str:
    hidden = len(names) - _MAX_NAMES
    return ", ".join(names[:_MAX_NAMES]) + (f" and {hidden} more" if hidden > 0 else "")


def _count(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"
