"""What export knows about foreign code: TorchRec's and FBGEMM's modules, batches and operators, in ATen terms."""

import importlib
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from compilepath.frontend.export.forms import Form
from compilepath.frontend.export.scope import Patch

_ADAPTERS = {
    "torch": ("torch_operators",),
    "fbgemm_gpu": ("fbgemm_operators", "fbgemm_tables"),
    "torchrec": ("torchrec_arguments", "torchrec_jagged", "torchrec_modules"),
}


@dataclass
class Adapters:
    """Each function in a list returns None for what is not its own."""

    patches: list[Patch] = field(default_factory=list)
    operators: dict[Any, Callable[..., Any]] = field(default_factory=dict)
    # A module's packed tables, which its patched `forward` finds under `PACKED`.
    packers: list[Callable[[nn.Module], nn.Module | None]] = field(default_factory=list)
    # (name, argument, the model's modules)
    arguments: list[Callable[[str, Any, Iterable[nn.Module]], Form | None]] = field(default_factory=list)
    outputs: list[Callable[[Any], Any]] = field(default_factory=list)


PACKED = "packed_tables"


def load() -> Adapters:
    """For the libraries that are already imported: a model cannot use any other."""
    adapters = Adapters()
    for library, names in _ADAPTERS.items():
        if sys.modules.get(library) is not None:
            for name in names:
                importlib.import_module(f"{__name__}.{name}").register(adapters)
    return adapters
