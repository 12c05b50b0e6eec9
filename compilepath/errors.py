"""Error and warning types."""

import logging
import warnings
from contextvars import ContextVar

log = logging.getLogger("compilepath")


class InvalidBatchError(ValueError, RuntimeError):
    """A batch contradicts itself or the model's tables. It trained nothing. Eager raises a `RuntimeError` here."""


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
