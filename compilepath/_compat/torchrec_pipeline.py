"""The private parts of TorchRec's `GradientAccumulationWrapper`, which puts a gate around a pipeline's optimizer."""

import sys
from typing import Any

from compilepath._compat.probe import require
from compilepath.errors import UnsupportedTorchError

_MODULE = "torchrec.distributed.train_pipeline.gradient_accumulation"


def is_gate(optimizer: Any) -> bool:
    """Its `step` and `zero_grad` reach the optimizer only at the ends of a window."""
    return _MODULE in sys.modules and isinstance(optimizer, require(f"{_MODULE}:_GAOptimizerWrapper"))


def behind(gate: Any) -> Any:
    for name in ("_optimizer", "_needs_zero_grad"):
        if name not in vars(gate):  # it passes other names on to the optimizer
            raise UnsupportedTorchError(f"this TorchRec's {type(gate).__name__} has no {name}, which compilepath needs")
    return vars(gate)["_optimizer"]


def is_open(gate: Any) -> bool:
    """Whether the coming batch is the last of its window."""
    return require(f"{_MODULE}:_GAOptimizerWrapper._should_step")(gate)


def note_step(gate: Any) -> None:
    """As if its own `step` had gone through."""
    gate._needs_zero_grad = True
