"""Watches Dynamo compile, apart from the graphs and the history of sizes that it already has."""

import copy
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from traceback import FrameSummary
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import fx

from compilepath._compat.compiler import NOT_ONE_GRAPH
from compilepath._compat.patches import swapped
from compilepath._compat.probe import require

Stack = Sequence[FrameSummary]


class GraphBreak(NamedTuple):
    """Code that Dynamo could not put in a graph."""

    kind: str
    explanation: str
    context: str
    hints: list[str]
    stack: Stack


class Compilation(NamedTuple):
    """`failed_guard` is empty for the first compilation of a frame."""

    code: CodeType
    failed_guard: str
    stack: Stack


@dataclass
class Events:
    breaks: list[GraphBreak] = field(default_factory=list)
    compilations: list[Compilation] = field(default_factory=list)


@contextmanager
def observing(locate: Callable[[Stack], str]) -> Iterator[Events]:
    """Only for functions that are compiled inside the block. `locate` words the place of each guard on a size."""
    frames = require("torch._dynamo:convert_frame")
    current_stack = require("torch._guards:TracingContext.extract_stack")
    reset_code = require("torch._dynamo.eval_frame:reset_code")
    events, thread = Events(), threading.get_ident()
    own_ids: set[str] = set()
    failures: list[str] = []
    was_unused: dict[CodeType, bool] = {}
    region = next(getattr(require("torch._dynamo:eval_frame"), "_next_isolate_recompiles_id", iter([None])))

    def compile_frame(original: Any, code: CodeType, *args: Any, **kwargs: Any) -> Any:
        was_unused.setdefault(code, not _count_entries(code))
        failures.clear()
        try:
            result = original(code, *args, **kwargs)
        except NOT_ONE_GRAPH as error:
            events.breaks.append(_graph_break(error))
            raise
        own_ids.add(str(kwargs["compile_id"]))
        if result.guarded_code is not None:
            events.compilations.append(Compilation(code, *_parse_failure(failures[0] if failures else "")))
        return result

    def find_failures(original: Any, *args: Any, **kwargs: Any) -> Any:
        reasons = original(*args, **kwargs)
        failures.extend(text for owner, _, text in (each.partition(": ") for each in reasons) if owner in own_ids)
        return reasons

    def log_break(original: Any, *args: Any, **kwargs: Any) -> Any:
        events.breaks += [_graph_break(each) for each in (*args, *kwargs.values()) if isinstance(each, Exception)]
        return original(*args, **kwargs)

    def summarise_stack(original: Any, *args: Any, **kwargs: Any) -> Any:
        place, details = original(*args, **kwargs)
        return type(place)("", locate(current_stack())), details

    def make_context(original: Any, context: Any, *args: Any, **kwargs: Any) -> None:
        original(context, *args, **kwargs)
        if region is not None:
            context._isolate_recompiles_id = region  # with a recompile limit of its own

    hooks = {
        "torch._dynamo:convert_frame._compile": compile_frame,
        "torch._dynamo:convert_frame.get_and_maybe_log_recompilation_reasons": find_failures,
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.log_graph_break": log_break,
        "torch.fx.experimental.symbolic_shapes:ShapeEnv._get_stack_summary": summarise_stack,
        "torch._dynamo.eval_frame:_TorchDynamoContext.__init__": make_context,
    }
    with ExitStack() as stack:
        for path, hook in hooks.items():
            owner, _, name = path.rpartition(".")
            stack.enter_context(swapped(require(owner), name, _in_thread(thread, require(path), hook)))
        history: dict[Any, Any] = defaultdict(require("torch._dynamo.pgo:CodeState"))
        stack.enter_context(swapped(require("torch._dynamo:pgo"), "_CODE_STATE", history))
        counters = require("torch._dynamo.utils:counters")  # users' own tests count their compilations with these
        stack.callback(counters.update, copy.deepcopy(counters))
        stack.callback(counters.clear)
        try:
            yield events
        finally:
            with frames.compile_lock:
                for code in filter(was_unused.get, was_unused):
                    reset_code(code)


def _count_entries(code: CodeType) -> int:
    entries_of = require("torch._dynamo.eval_frame:_debug_get_cache_entry_list")
    in_all_regions = getattr(require("torch._dynamo:eval_frame"), "_get_total_cache_entry_count", None)
    return in_all_regions(code) if in_all_regions else len(entries_of(code))


def _in_thread(thread: int, original: Any, hook: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs) if threading.get_ident() == thread else original(*args, **kwargs)

    return call


def _graph_break(error: BaseException) -> GraphBreak:
    text = str(error).partition("\nfrom user code:")[0]

    def fields(label: str) -> list[str]:
        return [" ".join(found.split()) for found in re.findall(rf"^ *{label}: (.*(?:\n {{4}}.*)*)", text, re.M)]

    explanation, context = ((*fields(label), "")[0] for label in ("Explanation", "Developer debug context"))
    kind = text.strip().partition("\n")[0]
    return GraphBreak(kind, explanation, context, fields("Hint"), getattr(error, "real_stack", None) or ())


def _parse_failure(reason: str) -> tuple[str, Stack]:
    guard, _, trace = reason.partition("\nUser stack trace:")
    found = re.findall(r'File "(.*)", line (\d+), in (.*)', trace)
    return guard, [FrameSummary(file, int(line), name) for file, line, name in found]


def compile_without_inductor(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Traces the backward pass too, which adds guards of its own."""
    with require("torch._functorch:config").patch(enable_autograd_cache=False):
        return require("torch._dynamo.backends.debugging:aot_eager")(graph, list(inputs))


class SizeFacts(NamedTuple):
    """Of the graph that is being compiled, in sympy."""

    sources: dict[Any, list[str]]  # for each symbol that stands for a size or a number among the inputs
    hints: dict[Any, int]
    equal: dict[Any, Any]  # what the trace proved a symbol equal to
    guards: list[tuple[Any, str]]  # with their places


def size_facts() -> SizeFacts:
    env = require("torch._guards:TracingContext.get")().fake_mode.shape_env
    hints = env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
    return SizeFacts(
        {symbol: [source.name for source in sources] for symbol, sources in env.var_to_sources.items()},
        {symbol: int(hint) for symbol, hint in hints.items() if symbol.is_integer},
        {symbol: env.replace(symbol) for symbol in env.replacements},
        [(guard.expr, guard.sloc.maybe_user_loc or "") for guard in env.guards],
    )


def symbols_in(node: fx.Node) -> set[Any]:
    """The symbols among the sizes of a node's result, in Dynamo's graph."""
    value = node.meta.get("example_value")
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    return {symbol for size in sizes if isinstance(size, torch.SymInt) for symbol in size.node.expr.free_symbols}


def symbols_made_by(node: fx.Node) -> list[Any]:
    """Those that depend on a tensor's contents."""
    return [symbol for symbol in node.meta.get("unbacked_bindings") or () if symbol.is_integer]


def stack_of(node: fx.Node) -> Stack:
    return _parse_failure(f"\nUser stack trace:{node.meta.get('stack_trace') or ''}")[1]
