"""Calls a function through Dynamo, with its batch sizes marked dynamic."""

import itertools
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from compilepath import adapters
from compilepath._compat import shapes
from compilepath._compat.stances import compiling_at_once, without_compiling
from compilepath._compat.tracing import BatchRefusedWhileTracing
from compilepath.adapters.inputs import varying_dims
from compilepath.errors import InvalidBatchError

_numbers = itertools.count()
_only_if_compiled: ContextVar[int | None] = ContextVar("only_if_compiled", default=None)  # that entry's number
_NO_GRAPH = object()


class Entry:
    def __init__(
        self,
        function: Callable[..., Any],
        backend: Callable[..., Any],
        fullgraph: bool,
        dynamic: bool | None = None,
        marks: bool = True,
    ) -> None:
        number = self._number = next(_numbers)

        def entry(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling() and _only_if_compiled.get() == number:
                return _NO_GRAPH
            return function(*args, **kwargs)

        # Dynamo keeps its cache, its recompile limit and its history of sizes by code object and name.
        code = entry.__code__.replace(co_name=f"entry_{number}")
        own = types.FunctionType(code, dict(entry.__globals__), code.co_name, None, entry.__closure__)
        self._compiled = torch.compile(own, backend=backend, fullgraph=fullgraph, dynamic=dynamic)
        self._marks = marks and dynamic is not False
        # After a graph break, a later part might need compiling when the first has already run.
        self._cached = without_compiling(own) if fullgraph else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Marks and settings matter only to a compilation, so the graphs that exist are tried without them."""
        if self._cached is not None:
            token = _only_if_compiled.set(self._number)
            try:
                output = self._cached(*args, **kwargs)
            finally:
                _only_if_compiled.reset(token)
            if output is not _NO_GRAPH:
                return output
        return self._call_or_compile(args, kwargs)

    def _call_or_compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        adapters.install()
        marked = shapes.mark_dynamic(varying_dims((*args, *kwargs.values()))) if self._marks else []
        undo_shapes, undo_dynamo = shapes.keep_zero_and_one_symbolic(), shapes.trace_whole_models()
        try:
            with compiling_at_once():
                return self._compiled(*args, **kwargs)
        except BatchRefusedWhileTracing as error:
            raise InvalidBatchError(str(error).partition("\n")[0]) from None
        finally:
            undo_dynamo()
            undo_shapes()
            shapes.unmark(marked)
