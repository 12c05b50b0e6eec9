"""Calls a function through Dynamo, with its batch sizes marked dynamic."""

import itertools
import types
from collections.abc import Callable
from typing import Any

import torch

from compilepath import adapters
from compilepath._compat import shapes
from compilepath._compat.tracing import BatchRefusedWhileTracing
from compilepath.adapters.inputs import varying_dims
from compilepath.errors import InvalidBatchError

_numbers = itertools.count()


class Entry:
    def __init__(
        self,
        function: Callable[..., Any],
        backend: Callable[..., Any],
        fullgraph: bool,
        dynamic: bool | None = None,
        marks: bool = True,
    ) -> None:
        def entry(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        # Dynamo keeps its cache, its recompile limit and its history of sizes by code object and name.
        code = entry.__code__.replace(co_name=f"entry_{next(_numbers)}")
        own = types.FunctionType(code, dict(entry.__globals__), code.co_name, None, entry.__closure__)
        self._compiled = torch.compile(own, backend=backend, fullgraph=fullgraph, dynamic=dynamic)
        self._marks = marks and dynamic is not False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        adapters.install()
        marked = shapes.mark_dynamic(varying_dims((*args, *kwargs.values()))) if self._marks else []
        undo_shapes, undo_dynamo = shapes.keep_zero_and_one_symbolic(), shapes.trace_whole_models()
        try:
            return self._compiled(*args, **kwargs)
        except BatchRefusedWhileTracing as error:
            raise InvalidBatchError(str(error).partition("\n")[0]) from None
        finally:
            undo_dynamo()
            undo_shapes()
            shapes.unmark(marked)
