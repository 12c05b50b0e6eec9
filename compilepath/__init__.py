"""A `torch.compile` plugin that trains recommendation models in one graph."""

from compilepath import testing
from compilepath.errors import InvalidBatchError, SlowPathWarning
from compilepath.explain import explain
from compilepath.export import export
from compilepath.pipeline import CompiledAutogradPipeline
from compilepath.step import compile_step
from compilepath.wrapper import compile

__all__ = [
    "CompiledAutogradPipeline",
    "InvalidBatchError",
    "SlowPathWarning",
    "compile",
    "compile_step",
    "explain",
    "export",
    "testing",
]
