"""`torch.compile(model, backend="compilepath")`. torch loads this module through its entry point."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from compilepath import distributed, frontend
from compilepath.compiler.settings import Settings
from compilepath.runtime.forward import ForwardBackend


def compilepath(
    graph: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` takes `kernels`, `dense_kernels` and Inductor's own options."""
    return ForwardBackend(Settings.parse("auto", mode, options))(graph, inputs)


compilepath.compilepath_kernels = "auto"  # type: ignore[attr-defined]

# A backend is not called until tracing is over, so this is its only chance, even if the model is imported later.
frontend.install(import_libraries=True)
distributed.install()
