"""Stands between Dynamo and each frame that it is about to compile."""

from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from compilepath._compat.probe import require

compile_lock = require("torch._dynamo.convert_frame:compile_lock")
forget_graphs: Callable[[CodeType], None] = require("torch._dynamo.eval_frame:reset_code")

_optimize = require("torch._dynamo:optimize")
_ComparableBackend = require("torch:_TorchCompileWrapper")
_Outcome = require("torch._dynamo.types:ConvertFrameReturn")
_Strategy = require("torch._dynamo.types:FrameExecStrategy")
_Action = require("torch._dynamo.types:FrameAction")
_set_strategy = require("torch._dynamo.eval_frame:set_code_exec_strategy")
_is_torchs_own = require("torch._dynamo.trace_rules:check")
_dynamo_config = require("torch._dynamo:config")
_dispatch_modes = require("torch:_C._len_torch_dispatch_stack")

# Takes a frame, and the function that compiles it and returns Dynamo's outcome.
# Returns the outcome to use.
Supervisor = Callable[[FrameType, Callable[[], Any]], Any]


def supervised(
    function: Callable[..., Any],
    backend: Callable[..., Any],
    fullgraph: bool,
    dynamic: bool | None,
    supervisor: Supervisor,
    on_failed_guard: Callable[[str], None],
) -> Callable[..., Any]:
    """As `torch.compile`. The supervisor holds the compile lock, and costs nothing once the graphs exist."""
    context = _optimize(
        _ComparableBackend(backend, "default", None, dynamic),
        nopython=fullgraph,
        dynamic=dynamic,
        guard_fail_fn=lambda failure: on_failed_guard(failure.reason),
    )
    if hasattr(context, "callback"):  # not under TORCHDYNAMO_DISABLE
        context.callback = _Callback(context.callback, supervisor)
    return context(function)


class _Callback:
    def __init__(self, convert: Any, supervisor: Supervisor) -> None:
        self._torchdynamo_orig_backend, self._supervisor = convert, supervisor

    def __call__(self, frame: Any, *state: Any) -> Any:
        convert = self._torchdynamo_orig_backend
        if _is_torchs_own(frame.f_code):
            return convert(frame, *state)
        with compile_lock:
            outcome = self._supervisor(frame, lambda: convert(frame, *state))
        if not has_graph(outcome) and (_dynamo_config.disable or _dispatch_modes()):
            outcome.apply_to_code = False  # or one step under a FLOP counter, say, would leave the frame eager for good
        return outcome


def has_graph(outcome: Any) -> bool:
    return outcome.guarded_code is not None


def left_uncompiled() -> Any:
    """The outcome for a frame that gets no more graphs. It keeps those it has, and what it calls is compiled."""
    return _Outcome(_Strategy(_Action.RUN_ONLY, _Action.DEFAULT))


def left_eager() -> Any:
    """The outcome for one run of a frame in which nothing is compiled, not even what it calls."""
    return _Outcome(_Strategy(_Action.SKIP, _Action.SKIP), apply_to_code=False)


def allow_compiling(code: CodeType) -> None:
    _set_strategy(code, _Strategy(_Action.DEFAULT, _Action.DEFAULT))
