"""The options that every entry point shares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from compilepath._compat import compiler
from compilepath._compat.distributed import all_reduce
from compilepath.compiler.passes import passes
from compilepath.embedding.launch.select import check_choice
from compilepath.kernels.cpp.build import find_compiler

_DEFAULTS = {"fallback_random": True}  # dropout then draws the numbers that eager draws
_STEP_DEFAULTS = {
    "inplace_buffers": False,  # with it, an update stores each new value twice: over its gradient, and in place
    "size_asserts": False,  # guards and the plan have checked every input
    "alignment_asserts": False,
}
# The dense all-reduce then starts while the tables' gradients travel, and is awaited after the tables' update.
_OVERLAP = {"reorder_for_compute_comm_overlap": True, "reorder_for_compute_comm_overlap_passes": ["sink_waits"]}


@dataclass(frozen=True)
class Settings:
    kernels: str = "auto"
    inductor: dict[str, Any] = field(default_factory=dict, hash=False)
    dense_kernels: bool = True

    @classmethod
    def parse(cls, kernels: str, mode: str | None, options: dict[str, Any] | None) -> "Settings":
        find_compiler()  # Inductor would miss it too, but deep in a compilation and with no advice
        options = dict(options or {})
        kernels = check_choice(options.pop("kernels", kernels))
        dense_kernels = options.pop("dense_kernels", True)
        if not isinstance(dense_kernels, bool):
            raise TypeError(f"the option dense_kernels must be True or False, not {dense_kernels!r}")
        return cls(kernels, {**_DEFAULTS, **compiler.inductor_options(mode, options)}, dense_kernels)

    @property
    def replays(self) -> bool:
        return bool(self.inductor.get("triton.cudagraphs"))

    def without_inductors_replay(self) -> "Settings":
        """A whole step is recorded by `replay`, as Inductor would record it again for every number of ids."""
        return replace(self, inductor={**self.inductor, "triton.cudagraphs": False})

    def compile(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return compiler.run_inductor(graph, inputs, self.inductor, passes(self.dense_kernels))

    def compile_step(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """For a graph that holds the updates."""
        wanted = _STEP_DEFAULTS | (_OVERLAP if any(node.target is all_reduce for node in graph.graph.nodes) else {})
        defaults = {name: value for name, value in wanted.items() if compiler.has_option(name)}
        return compiler.run_inductor(
            graph, inputs, {**defaults, **self.without_inductors_replay().inductor}, passes(self.dense_kernels)
        )

    def compile_forward(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """Leaves the backward pass to compiled autograd."""
        return compiler.run_inductor_on_forward(
            graph, inputs, self.without_inductors_replay().inductor, passes(self.dense_kernels)
        )
