"""Checks and finishes a traced program."""

import torch
from torch.export import ExportedProgram

from compilepath._compat.export import foreign_namespace
from compilepath.adapters.export.errors import ExportError


def refuse_foreign_operators(program: ExportedProgram) -> None:
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if foreign_namespace(node.target):
            raise ExportError(
                f"the model calls {node.target}, which a process with only torch lacks. "
                f"Write that step with torch operators.\n{node.meta.get('stack_trace') or ''}".rstrip()
            )


def own_constants(program: ExportedProgram) -> None:
    """Tensors that are neither parameters nor buffers still share memory with the model."""
    for name, value in program.constants.items():
        if isinstance(value, torch.Tensor):
            program.constants[name] = value.detach().clone()
