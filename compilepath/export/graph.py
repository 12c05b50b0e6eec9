"""Checks and finishes a traced program."""

import torch
from torch.export import ExportedProgram

from compilepath._compat.export import foreign_namespace
from compilepath.errors import ExportError

# Elements. A larger weight is more likely a table used as an output layer, and too big to copy.
_LARGEST_TRANSPOSED = 2**22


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


def transpose_linear_weights(module: torch.fx.GraphModule) -> None:
    """Stores them column by column, which made MKL's products 3 to 5% faster at 256 samples."""
    for node in module.graph.find_nodes(op="get_attr"):
        path, _, name = str(node.target).rpartition(".")
        owner = module.get_submodule(path)
        weight = getattr(owner, name)
        only_linear = all(user.target is torch.ops.aten.linear.default and user.args[1] is node for user in node.users)
        if (
            only_linear
            and isinstance(weight, torch.nn.Parameter)
            and weight.is_cpu
            and weight.dim() == 2
            and weight.numel() <= _LARGEST_TRANSPOSED
        ):
            setattr(owner, name, torch.nn.Parameter(weight.t().contiguous().t(), requires_grad=False))
