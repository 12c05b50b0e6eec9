"""`compilepath.explain`: runs the forward pass as the other entry points would, and reports what happened."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx
from torch.optim import Optimizer

from compilepath import frontend
from compilepath._compat import observe
from compilepath._compat.compiler import NOT_ONE_GRAPH
from compilepath.compiler.capture import CompiledFunction
from compilepath.compiler.rewrites import with_rewrites
from compilepath.compiler.rewrites.attention import padded_attentions
from compilepath.compiler.rewrites.penalties import PenaltyRoute
from compilepath.compiler.settings import Settings
from compilepath.embedding.launch.select import check_choice
from compilepath.errors import CompilerFailed, SlowPathWarning
from compilepath.explain import causes, symbols
from compilepath.explain.calls import CallArgs, CallTarget, copied
from compilepath.explain.causes import unadapted
from compilepath.explain.places import locate
from compilepath.explain.report import Explanation, Fallback, Graph, Recompile, Timing
from compilepath.explain.samples import Samples
from compilepath.explain.tables import GraphInputs, TableReporter
from compilepath.explain.timing import time_step
from compilepath.export.replica import unwrap
from compilepath.kernels.cpp.build import SETUP_WARNINGS
from compilepath.runtime.forward import compile_or_interpret
from compilepath.step import compile_step, listed

Optimizers = Optimizer | Iterable[Optimizer] | None


def explain(
    model: Any,
    batches: Any,
    optimizer: Optimizers = None,
    *,
    loss_fn: Callable[..., Any] | None = None,
    kernels: str = "auto",
    timed: bool = False,
) -> Explanation:
    """The graphs, breaks, recompiles, symbols and table updates that these batches lead to. Print the result.

    Nothing is trained, and the model is left as it is.

    Args:
        model: A module, a method of one, or a function.
        batches: One batch or several. A tuple holds a call's arguments.
        optimizer: With one or several the report is for `compile_step`, and otherwise for `compile`.
        loss_fn: As in `compile_step`.
        kernels: As in `compile_step`.
        timed: Also compiles the step in full and times its parts. That needs `optimizer`, and a copy of the weights.
    """
    if timed and optimizer is None:
        raise ValueError("timing a step needs its optimizer; pass [] if every parameter has an in-backward one")
    target = CallTarget(unwrap(model), loss_fn, check_choice(kernels))
    optimizers = None if optimizer is None else listed(optimizer)
    calls, backend = target.calls(batches), _RecordingBackend(target, kernels, optimizers is not None)
    with target.restored(optimizer_state=False), observed(target, kernels) as events:
        function = target.function
        compiled = CompiledFunction(function, backend, fullgraph=optimizers is not None)

        def run(arguments: CallArgs) -> None:
            backend.batch, backend.samples = backend.batch + 1, Samples(target, arguments).count
            started = target.sharded and target.sharded.start(function, copied(arguments), {})
            with started or nullcontext():
                trace(lambda: started.arguments[0] if started else copied(arguments))

        def trace(arguments: Callable[[], CallArgs]) -> None:
            nonlocal compiled
            try:
                compiled(*arguments())
            except (*NOT_ONE_GRAPH, CompilerFailed) as error:
                if isinstance(error, CompilerFailed):
                    backend.failures.append(causes.failure(len(backend.graphs), error))
                backend.is_step = False
                compiled = CompiledFunction(target.function, backend, fullgraph=False)
                compiled(*arguments())

        recompiles = find_recompiles(run, calls, events, target)
        reporter = TableReporter(target, optimizers, backend.inputs)
        tables = tuple(reporter.tables())
        fallbacks = (*backend.failures, *unadapted(target.survey(kernels)), *reporter.fallbacks())
        fallbacks += (causes.uncompiled(compiled.autograd_call),) if compiled.autograd_call else ()
        fallbacks += tuple(map(causes.unpipelined, target.sharded.unpipelined.items() if target.sharded else ()))
    recompiles = tuple(replace(each, reason=symbols.renamed(each.reason, backend.graphs)) for each in recompiles)
    timings: tuple[Timing, ...] = ()
    if timed:
        with target.restored(optimizers), warnings.catch_warnings():
            warnings.simplefilter("ignore", SlowPathWarning)
            step = compile_step(target.owner, optimizers, loss_fn=partial(_call, target.function), kernels=kernels)
            timings = time_step(step, calls)
    breaks = causes.breaks(events.breaks)
    return Explanation(len(calls), tuple(backend.graphs), breaks, recompiles, tables, fallbacks, timings)


def _call(function: Callable[..., Any], model: object, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@contextmanager
def observed(target: CallTarget, kernels: str) -> Iterator[observe.Events]:
    """The report stands in for the warnings about slow routes, which the user's own run must still give."""
    frontend.install()
    adapted: list[Any] = [module for _, module in target.named_modules() if hasattr(type(module), "_compilepath")]
    lookups = [module._compilepath[kernels] for module in adapted]
    unexplained = [lookup for lookup in lookups if not lookup.explained]
    try:
        with warnings.catch_warnings(), observe.observing(locate) as events:
            warnings.filterwarnings("ignore", f"(?!{SETUP_WARNINGS})", SlowPathWarning)
            yield events
    finally:
        for lookup in unexplained:
            lookup.explained = False


def find_recompiles(
    run: Callable[[CallArgs], object], calls: Sequence[CallArgs], events: observe.Events, target: CallTarget
) -> tuple[Recompile, ...]:
    found = []
    for number, arguments in enumerate(calls):
        events.compilations.clear()
        run(arguments)
        if number and events.compilations:
            found.append(causes.recompile(number, events.compilations, target))
    return tuple(found)


class _RecordingBackend:
    """A backend that notes each graph, and runs it without Inductor."""

    def __init__(self, target: CallTarget, kernels: str, is_step: bool) -> None:
        self.compilepath_kernels, self._target, self.is_step = kernels, target, is_step
        self.batch, self.samples = -1, 0
        self.graphs: list[Graph] = []
        self.failures: list[Fallback] = []
        self.inputs = GraphInputs()

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        penalties = PenaltyRoute.SWEPT if self.is_step else PenaltyRoute.LAZY
        return with_rewrites(graph, inputs, Settings(self.compilepath_kernels), self._compile, penalties)

    def _compile(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self.inputs.add(graph, inputs)
        compiled, error = compile_or_interpret(observe.compile_without_inductor, graph, inputs)
        if error:  # the rest of the report helps to find the part at fault
            self.failures.append(causes.failure(len(self.graphs), error))
        self.failures += map(causes.padded_attention, padded_attentions(graph))
        operations = sum(node.op.startswith("call") for node in graph.graph.nodes)
        self.graphs.append(Graph(self.batch, operations, *symbols.describe(graph, self._target, self.samples)))
        return compiled
