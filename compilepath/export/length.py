"""Python's `len` must return an int, which would fix the batch size. A model's own files get one that need not."""

import builtins
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from compilepath._compat.patches import swapped

_LEFT_ALONE = {"torch", "compilepath", "numpy", "sympy", *sys.stdlib_module_names}


def model_files(model: Any) -> list[ModuleType]:
    """Where the model's classes and functions are defined, and what those files import."""
    parts = list(model.modules()) if isinstance(model, nn.Module) else [model]
    classes = {cls for part in parts for cls in type(part).__mro__}
    own = _files([*classes, model, *(value for part in parts for value in getattr(part, "__dict__", {}).values())])
    return list(own | _files(value for file in own for value in list(vars(file).values())))


def _files(values: Iterable[Any]) -> set[ModuleType]:
    names = set()
    for value in values:
        if issubclass(type(value), ModuleType | FunctionType | type):
            names.add(value.__name__ if isinstance(value, ModuleType) else value.__module__)
    return {sys.modules[n] for n in names if sys.modules.get(n) and n.partition(".")[0] not in _LEFT_ALONE}


def _length(value: Any) -> Any:
    return value.size(0) if isinstance(value, Tensor) and value.dim() else builtins.len(value)


@contextmanager
def symbolic_len(files: Iterable[ModuleType]) -> Iterator[None]:
    with ExitStack() as stack:
        for file in files:
            if "len" not in vars(file):
                stack.enter_context(swapped(file, "len", _length))
        yield
