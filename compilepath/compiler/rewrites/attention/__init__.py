"""Finds pad, attend, unpad, and computes it on the real items alone where padding provably does not reach the result.

`unpadding` finds where padded rows are dropped. `rows` moves that point back through the graph, which `values` shows it
as ATen operations. At an attention, `scores` has `cells` express one weight, and `proof` examines that in the padding.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import fx

from compilepath._compat import recording
from compilepath._compat.compiler import is_plain_fake
from compilepath.compiler.nodes import example, users_line
from compilepath.compiler.rewrites.attention.histories import Pad, fbgemm_name, pad_at
from compilepath.compiler.rewrites.attention.replace import try_replacing
from compilepath.compiler.rewrites.attention.unpadding import unpadding_at
from compilepath.embedding.indices import operation_name

_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")
_FUSED = ("scaled_dot_product_attention", "multi_head_attention_forward")
_NOT_UNPADDED = "its padded rows are not dropped by `dense_to_jagged`, or by a mask from the lengths that padded it"


class PaddedAttention(NamedTuple):
    line: str  # as `users_line` gives it
    obstacle: str


def attend_jagged(graph: fx.Graph, kernels: str) -> None:
    all_scores = list(_padded_scores(graph))
    for node in reversed(_padded_from(*all_scores)):  # the last unpadding may reach back through every layer
        if not recording.is_erased(node) and (unpadding := unpadding_at(node)):
            for pad in {pad.bounds: pad for pad in _pads_before(node)}.values():
                if try_replacing(node, unpadding, pad, kernels):
                    break
    for scores in all_scores:
        if not recording.is_erased(scores):
            found = (node.meta["obstacle"] for node in _padded_from(scores) if "obstacle" in node.meta)
            scores.meta["padded_attention"] = PaddedAttention(users_line(scores), next(found, _NOT_UNPADDED))


def padded_attentions(module: fx.GraphModule) -> list[PaddedAttention]:
    """Those that `attend_jagged` has left as they were."""
    nodes = (node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes)
    return [node.meta["padded_attention"] for node in nodes if "padded_attention" in node.meta]


def _padded_scores(graph: fx.Graph) -> Iterator[fx.Node]:
    """The nodes that make a score matrix from a padded tensor."""
    pads = [node for node in graph.nodes if pad_at(node) and _is_served(node)]
    lengths = {str(example(pad).size(1)) for pad in pads}
    for node in _padded_from(*pads):
        name = operation_name(node.target) if node.op.startswith("call") else ""
        sizes = list(map(str, example(node).shape)) if name in _PRODUCTS else []
        if name in _FUSED or sum(size in lengths for size in sizes) >= 2:
            yield node


def _is_served(pad: fx.Node) -> bool:
    padded = example(pad)
    return is_plain_fake(padded) and padded.device.type in ("cpu", "cuda") and str(padded.size(1)) not in ("0", "1")


def _padded_from(*roots: fx.Node) -> list[fx.Node]:
    """The roots and what is computed from them, as far as `dense_to_jagged`, in the graph's order."""
    found, waiting = set(roots), list(roots)
    while waiting:
        if fbgemm_name(node := waiting.pop()) != "dense_to_jagged":
            waiting += node.users.keys() - found
            found.update(node.users)
    return sorted(found)


def _pads_before(node: fx.Node) -> list[Pad]:
    """The nearest along each path, in the graph's order."""
    seen, waiting = set[fx.Node](), list(node.all_input_nodes)
    while waiting:
        if (each := waiting.pop()) not in seen:
            seen.add(each)
            if not pad_at(each) and fbgemm_name(each) != "dense_to_jagged":
                waiting += each.all_input_nodes
    return [pad for pad in map(pad_at, sorted(seen)) if pad and _is_served(pad.node)]
