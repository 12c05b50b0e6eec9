"""Makes a bad batch change nothing."""

import functools
import operator

import torch
from torch import fx

from compilepath.compiler.nodes import FLAG, call, calls_to, value
from compilepath.kernels.library import CHECKS

aten = torch.ops.aten


def guard_writes(graph: fx.Graph) -> None:
    """Every write to an input waits for the batch checks, and is masked by them.

    Otherwise Inductor may advance BatchNorm's statistics, say, before a later check raises.
    """
    checks = calls_to(graph, *CHECKS)
    writes = [node for node in calls_to(graph, aten.copy_.default) if node.all_input_nodes[0].op == "placeholder"]
    if not checks or not writes:
        return
    with graph.inserting_before(writes[0]):
        flags = [call(graph, operator.getitem, check, FLAG) for check in checks]
        valid = functools.reduce(functools.partial(call, graph, aten.logical_and.default), flags)
    for write in writes:
        old, new = write.args[:2]
        if not _is_custom_mutation(new):
            with graph.inserting_before(write):
                write.update_arg(1, call(graph, aten.where.self, _beside(graph, valid, old), new, old))


def _beside(graph: fx.Graph, flag: fx.Node, tensor: object) -> fx.Node:
    """For state on the host, this waits for the GPU. A flag on the host serves any device as it is."""
    if value(flag).is_cpu or value(flag).device == value(tensor).device:
        return flag
    return call(graph, torch.ops.prims.device_put.default, flag, value(tensor).device)


def _is_custom_mutation(node: object) -> bool:
    """Whether an operator declared this write. It then runs in place, and masking it would force a copy."""
    if not isinstance(node, fx.Node) or node.target is not operator.getitem:
        return False
    producer = node.all_input_nodes[0]
    return getattr(producer.target, "__name__", "").startswith("auto_functionalized") and (
        getattr(producer.args[0], "namespace", None) == "compilepath"
    )
