"""Whether, when and with which backend Dynamo compiles a call."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from compilepath._compat.patches import swapped
from compilepath._compat.probe import require

without_compiling = require("torch._dynamo:run")  # uses a function's graphs, and runs it as it is if none fits

_eval_frame = require("torch._dynamo:eval_frame")


def backend_is_overridden() -> bool:
    """Whether `torch.compiler.set_stance` would hand a traced graph to another backend than the one asked for."""
    return _eval_frame._stance.backend is not None


def compiling_at_once() -> AbstractContextManager[None]:
    """Sets aside the stances that wait for a second call to learn which sizes vary.

    They compile without `fullgraph`, and fail on a half-built `JaggedTensor`. `set_stance` would raise when the caller
    is itself under `torch.compile`.
    """
    stance = _eval_frame._stance
    if stance.stance not in ("eager_then_compile", "aot_eager_then_compile"):
        return nullcontext()
    return swapped(_eval_frame, "_stance", replace(stance, stance="default"))
