"""The metaclass of TorchRec's jagged types, which is torch's own, calls a function that torch has deprecated."""

from contextlib import AbstractContextManager

from compilepath._compat.patches import swapped
from compilepath._compat.probe import require


def without_deprecated_call() -> AbstractContextManager[None]:
    """Has it call the successor, which does not warn. The two differ only under `torch.export`."""
    module = require("torch.fx:_symbolic_trace")
    return swapped(module, "is_fx_tracing", require("torch.fx._symbolic_trace:is_fx_symbolic_tracing"))
