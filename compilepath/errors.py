"""Error and warning types."""

import logging
import warnings
from contextvars import ContextVar

log = logging.getLogger("compilepath")


class InvalidBatchError(ValueError, RuntimeError):
    """A batch contradicts itself or the model's tables. It trained nothing. Eager raises a `RuntimeError` here."""


class InvalidIndexError(InvalidBatchError, IndexError):
    """The model's own code was given an index or a label out of range."""


class CompilerFailed(RuntimeError):
    """Tracing or compiling raised, and nothing ran. The fault may be the batch's, the model's or the compiler's."""


class ExportError(RuntimeError):
    """A model cannot be written as one program of ATen operators."""


class KernelBuildError(RuntimeError):
    """A generated kernel could not be built."""


class OptimizerStateError(RuntimeError):
    """An optimizer's state no longer fits its parameter."""


class UnsupportedTorchError(ImportError):
    """The installed torch lacks an internal that compilepath relies on."""


class SlowPathWarning(UserWarning):
    """Part of the work gives eager's result by a slower route."""


# Set by a caller that gives the one warning itself.
already_warned = ContextVar("already_warned", default=False)


def warn_slow(message: str, always: bool = False) -> None:
    if always or not already_warned.get():
        warnings.warn(f"compilepath: {message}", SlowPathWarning, stacklevel=3)


def describe_failure(error: BaseException) -> str:
    cause = getattr(error, "inner_exception", error)
    first_line = str(cause).strip().partition("\n")[0]
    return f"the compiler failed ({type(cause).__name__}: {first_line[:300]})"


def in_bytes(count: int) -> str:
    size, unit = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / size:.1f} {unit}"
