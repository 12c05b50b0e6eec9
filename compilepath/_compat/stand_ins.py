"""Has Dynamo trace one function in place of another. Models import these by name, so no patch would reach them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from torch.autograd import Variable

from compilepath._compat.patches import swapped
from compilepath._compat.probe import require

_rules = require("torch._dynamo:trace_rules")
_rule_for = require("torch._dynamo.trace_rules:lookup")
_Skipped = require("torch._dynamo.variables.functions:SkipFunctionVariable")
_call_skipped = require("torch._dynamo.variables.functions:SkipFunctionVariable.call_function")
_Class = require("torch._dynamo.variables.user_defined:UserDefinedClassVariable")
_call_class = require("torch._dynamo.variables.user_defined:UserDefinedClassVariable.call_function")
_variable_for = require("torch._dynamo.variables.builder:SourcelessBuilder.create")

STAND_INS: dict[Callable[..., Any], Callable[..., Any]] = {}  # filled by adapters


@contextmanager
def tracing_stand_ins() -> Iterator[None]:
    """Under the compile lock. The original counts as skipped, so that it is what runs after a graph break."""
    with (
        swapped(_rules, "lookup", _rule),
        swapped(_Skipped, "call_function", _call),
        swapped(_Class, "call_function", _construct),
    ):
        yield


def _has_stand_in(value: object) -> bool:
    return isinstance(value, FunctionType) and value in STAND_INS


def _rule(value: object, *args: Any, **kwargs: Any) -> Any:
    return _Skipped if _has_stand_in(value) else _rule_for(value, *args, **kwargs)


def _call(function: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    if _has_stand_in(function.value):
        return _variable_for(translator, STAND_INS[function.value]).call_function(translator, args, kwargs)
    return _call_skipped(function, translator, args, kwargs)


def _construct(cls: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    """Older models still write `Variable(tensor)`, which detaches it."""
    is_plain = len(args) == 1 and all(name == "requires_grad" for name in kwargs)
    if cls.value is Variable and is_plain and not any(each.as_python_constant() for each in kwargs.values()):
        return args[0].call_method(translator, "detach", [], {})
    return _call_class(cls, translator, args, kwargs)
