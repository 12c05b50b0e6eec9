"""Answers the questions that Dynamo cannot: those about a size or a tensor that depends on data."""

import dis
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch import fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from compilepath._compat.patches import swapped
from compilepath._compat.probe import require

_current_translator = require("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")
_tracing_context = require("torch._guards:TracingContext.try_get")
key_get = require("torch.utils._pytree:key_get")
require("torch.fx.experimental.symbolic_shapes:ShapeEnv.guard_or_defer_runtime_assert")
_Unsupported = require("torch._dynamo.exc:Unsupported")
_TensorVariable = require("torch._dynamo.variables:TensorVariable")
_constant = require("torch._dynamo.variables:ConstantVariable.create")
_unset_fake_mode = require("torch._subclasses.fake_tensor:unset_fake_temporarily")
_install_guard = require("torch._dynamo.guards:install_guard")
_guard_helpers = require("torch._dynamo.guards:_get_closure_vars")
_add_guard = require("torch._dynamo.guards:GuardBuilder.add_python_lambda_leaf_guard_to_root")
_FRAME_SOURCES = tuple(require(f"torch._dynamo.source:{kind}Source") for kind in ("Local", "Global"))
_TRANSLATORS = [
    require(f"torch._dynamo.symbolic_convert:{kind}InstructionTranslator")
    for kind in ("", "Inlining", "InliningGenerator")
]
_JUMPS = {code for name, code in dis.opmap.items() if name.startswith("POP_JUMP") and name.endswith(("TRUE", "FALSE"))}
_ASSUMED = "compilepath_assumed"

Condition = Any  # of sympy, or a node whose tensor is tested
# Takes the graph so far, a condition and the number of earlier answers. None leaves the question to Dynamo.
Answer = Callable[[fx.Graph, Condition, int], bool | None]


@contextmanager
def answering(answer: Answer) -> Iterator[None]:
    """Under the compile lock, for one trace. It ends when the backend calls `take_assumed`."""

    def ask(condition: Condition) -> bool | None:
        assumed, output = vars(_shape_env()).setdefault(_ASSUMED, []), _current_translator().output
        if assumed is None or not output.is_root_tracer():
            return None
        with _unset_fake_mode():
            holds = answer(output.graph, condition, len(assumed))
        if holds is not None:
            assumed.append((condition, holds))
        return holds

    with ExitStack() as undo:
        undo.enter_context(swapped(ShapeEnv, "evaluate_expr", _answering_sizes(ask)))
        for translator in _TRANSLATORS:
            table = [
                _answering_jump(ask, each) if code in _JUMPS else each
                for code, each in enumerate(translator.dispatch_table)
            ]
            undo.enter_context(swapped(translator, "dispatch_table", table))
        yield


def _answering_sizes(ask: Callable[[Condition], bool | None]) -> Callable[..., Any]:
    original = ShapeEnv.evaluate_expr

    def evaluate(shape_env: Any, condition: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(shape_env, condition, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            is_test = isinstance(condition, Boolean) and not condition.is_Symbol
            is_of_integers = all(each.is_integer for each in condition.free_symbols)
            if shape_env is not _shape_env() or not (is_test and is_of_integers) or (holds := ask(condition)) is None:
                raise
        shape_env.guard_or_defer_runtime_assert(condition if holds else ~condition, "a size is not as it was assumed")
        return sympy.true if holds else sympy.false

    return evaluate


def _answering_jump(ask: Callable[[Condition], bool | None], jump: Callable[..., None]) -> Callable[..., None]:
    """`jump` goes first, as it keeps an `assert` in the graph."""

    def answered(translator: Any, instruction: Any) -> None:
        tested = translator.stack[-1]
        if not isinstance(tested, _TensorVariable):
            return jump(translator, instruction)
        try:
            with swapped(translator, "one_graph", True):  # or it would split the graph at once
                return jump(translator, instruction)
        except _Unsupported as refusal:
            refusal.remove_from_stats()
        if (holds := ask(tested.as_proxy().node)) is not None:
            tested.call_method(translator, "detach", [], {})  # Dynamo would remove an element that nothing reads
        translator.push(tested if holds is None else _constant(holds))
        return jump(translator, instruction)

    return answered


def traced_input(placeholder: fx.Node) -> Any:
    """The real value that Dynamo is tracing with."""
    value = placeholder.meta["grapharg"].example
    return value.node.hint if isinstance(value, torch.SymInt) else value


def can_guard(placeholder: fx.Node) -> bool:
    """Whether a guard can read this input from the frame."""
    argument = placeholder.meta["grapharg"]
    source = argument.source
    while hasattr(source, "base"):
        source = source.base
    return isinstance(source, _FRAME_SOURCES) and not argument.pass_arg_as_tensor


def guard_inputs(placeholders: Sequence[fx.Node], holds: Callable[..., bool], description: str) -> None:
    """While tracing: the frame is compiled again for inputs of which this does not hold. Other guards come first."""
    sources = [each.meta["grapharg"].source for each in placeholders]

    def add(builder: Any, guard: Any) -> None:
        call = f"___holds({', '.join(builder.arg_ref(each.name) for each in sources)})"
        _add_guard(builder, [call], [description], {**_guard_helpers(), "___holds": holds})

    _install_guard(sources[0].make_guard(add))


def assumed_so_far() -> list[tuple[Condition, bool]]:
    """Each condition with the outcome that the trace has assumed, in order."""
    return vars(_shape_env()).get(_ASSUMED) or []


def take_assumed() -> list[tuple[Condition, bool]]:
    """In a backend."""
    assumed, vars(_shape_env())[_ASSUMED] = assumed_so_far(), None
    return assumed


def _shape_env() -> Any:
    context = _tracing_context()
    return context and context.fake_mode.shape_env


def first_expression(size: object) -> Any:
    """As it was made, before torch found it equal to another."""
    return size.node._expr if isinstance(size, torch.SymInt) else None
