"""Calls a function through Dynamo, with its batch sizes marked dynamic."""

import itertools
import random
import types
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from compilepath import frontend
from compilepath._compat import frames, shapes
from compilepath._compat.compiler import NOT_ONE_GRAPH
from compilepath._compat.stances import compiling_at_once, without_compiling
from compilepath._compat.tracing import BatchRefusedWhileTracing
from compilepath._compat.values import ordinary_values
from compilepath.compiler import data_sizes, progress
from compilepath.compiler.assumptions import Branches, GuardedBranches, OtherBranch
from compilepath.compiler.inner_autograd import find_autograd_call
from compilepath.compiler.recompiles import Recompiles
from compilepath.errors import CompilerFailed, InvalidBatchError, SlowPathWarning, describe_failure, warn_slow
from compilepath.frontend.inputs import varying_after_break, varying_dims

NO_GRAPH = object()

_numbers = itertools.count()
_only_if_compiled: ContextVar[int | None] = ContextVar("only_if_compiled", default=None)  # that entry's number


@dataclass
class _Frames:
    """What Dynamo did to the frames of one call."""

    arguments: tuple[Any, ...]
    unusual: tuple[int, ...]
    compiled: list[types.CodeType] = field(default_factory=list)
    skipped: list[types.CodeType] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


_call: ContextVar[_Frames] = ContextVar("call")


class CompiledFunction:
    """If the compiler fails, `fullgraph` raises `CompilerFailed` before anything has run. Otherwise that frame runs
    as it is written, with a warning."""

    def __init__(
        self,
        function: Callable[..., Any],
        backend: Callable[..., Any],
        fullgraph: bool,
        dynamic: bool | None = None,
        marks: bool = True,
    ) -> None:
        number = self._number = next(_numbers)

        def entry(branches: str, /, *args: Any, **kwargs: Any) -> Any:
            if not branches:  # never, but reading it gives each choice of branches its own graph
                return None
            if not torch.compiler.is_dynamo_compiling() and _only_if_compiled.get() == number:
                return NO_GRAPH
            return function(*args, **kwargs)

        # Dynamo keeps its cache, its recompile limit and its history of sizes by code object and name.
        code = entry.__code__.replace(co_name=f"entry_{number}")
        own = types.FunctionType(code, dict(entry.__globals__), code.co_name, None, entry.__closure__)
        self._fullgraph, self._dynamic, self._marks = fullgraph, dynamic, marks and dynamic is not False
        self._recompiles, self._branches, self._guarded = Recompiles(), Branches(), GuardedBranches()
        self._unusual: tuple[int, ...] = ()  # the branches that the last call took; see `assumptions`
        self._compiled = frames.supervised(
            own, backend, fullgraph, dynamic, self._compile_frame, self._recompiles.note_failed_guard
        )
        self._cached = without_compiling(own)
        self._function = function
        self.autograd_call: str | None = None  # if its graph breaks and it has one, training runs it as it is written

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.autograd_call and torch.is_grad_enabled():
            return self._function(*args, **kwargs)
        if not self._fullgraph:  # after a graph break, a later part might need compiling when the first has run
            return self._call_or_compile((), args, kwargs)
        return self._call_whole(args, kwargs, may_compile=True)

    def call_if_compiled(self, /, *args: Any, **kwargs: Any) -> Any:
        """For `fullgraph`. Gives `NO_GRAPH` if none of its graphs fits."""
        return self._call_whole(args, kwargs, may_compile=False)

    def _call_whole(self, args: tuple[Any, ...], kwargs: dict[str, Any], may_compile: bool) -> Any:
        unusual, python_random = self._unusual, random.getstate()
        while True:
            try:
                output = self._call_cached(unusual, args, kwargs)
                if output is NO_GRAPH and may_compile:
                    with frames.compile_lock:  # Dynamo's count of a whole graph's frames is not safe from other threads
                        output = self._call_or_compile(unusual, args, kwargs)
            except Exception as error:
                random.setstate(python_random)  # Dynamo draws the model's numbers ahead of a graph that may then refuse
                if not isinstance(error, OtherBranch):
                    raise
                unusual = error.after(unusual)
                continue
            if output is not NO_GRAPH:
                self._unusual = unusual
            return output

    def _call_cached(self, unusual: tuple[int, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        token = _only_if_compiled.set(self._number)
        try:
            return self._cached(str(unusual), *args, **kwargs)
        finally:
            _only_if_compiled.reset(token)

    def _call_or_compile(self, unusual: tuple[int, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        frontend.install()
        call = _Frames((*args, *kwargs.values()), unusual)
        token = _call.set(call)
        try:
            with compiling_at_once():
                output = self._compiled(str(unusual), *args, **kwargs)
        except BaseException as error:
            self._take_back(call, error)
            if isinstance(error, BatchRefusedWhileTracing):
                raise InvalidBatchError(str(error).partition("\n")[0]) from None
            raise
        finally:
            _call.reset(token)
        for failure in call.failures:
            warn_slow(failure, always=True)
        return output

    def _take_back(self, call: _Frames, error: BaseException) -> None:
        """Dynamo splits or skips the frames on the way to an exception, and would do so for every later batch."""
        self.autograd_call = None
        for code in call.skipped:
            frames.allow_compiling(code)
        if not self._fullgraph and not isinstance(error, InvalidBatchError):
            with frames.compile_lock:
                for code in call.compiled:
                    frames.forget_graphs(code)

    def _needs_eager(self, frame: types.FrameType, call: _Frames) -> bool:
        """For a frame that a graph break has left."""
        if not self.autograd_call and torch.is_grad_enabled():
            self.autograd_call = find_autograd_call(frame.f_code, frame.f_globals, frame.f_locals.values())
            if self.autograd_call:
                call.failures.append(f"the model trains uncompiled, because its graph breaks and {self.autograd_call}.")
        return bool(self.autograd_call) and torch.is_grad_enabled()

    def _compile_frame(self, frame: types.FrameType, convert: Callable[[], Any]) -> Any:
        code, variables = frame.f_code, frame.f_locals
        call, is_entry = _call.get(), code.co_name == f"entry_{self._number}"
        if not (is_entry or self._fullgraph) and self._needs_eager(frame, call):
            return frames.left_eager()
        try:
            with ExitStack() as undo:
                if self._marks:
                    dims = varying_dims(call.arguments)
                    derived, counts = ([], []) if is_entry else varying_after_break(variables, dims)
                    undo.callback(shapes.unmark, shapes.mark_dynamic(dims + derived))
                    undo.enter_context(shapes.dynamic_locals(counts))
                undo.callback(shapes.keep_zero_and_one_symbolic())
                undo.callback(shapes.trace_whole_models())
                if self._dynamic is None:
                    undo.callback(shapes.follow_changing_integers())
                undo.enter_context(
                    self._branches.assuming(call.unusual) if self._fullgraph else self._guarded.assuming(code)
                )
                undo.enter_context(ordinary_values())
                undo.enter_context(data_sizes.tracing(may_break=not self._fullgraph))
                undo.enter_context(progress.reporting())
                outcome = convert()
        except (*NOT_ONE_GRAPH, BatchRefusedWhileTracing):
            raise
        except Exception as error:
            if isinstance(cause := getattr(error, "inner_exception", None), SlowPathWarning):
                raise cause from None  # the user has made it an error
            if self._fullgraph:
                raise CompilerFailed(describe_failure(error)) from error
            name = "the model's call" if is_entry else f"{code.co_name}()"
            call.failures.append(f"{name} runs outside a graph, because {describe_failure(error)}.")
            outcome = frames.left_uncompiled()
        (call.compiled if frames.has_graph(outcome) else call.skipped).append(code)
        self._recompiles.note_compilation()
        return outcome
