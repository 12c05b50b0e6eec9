"""Gives a model's float32 dense layers to our CPU kernels."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import functional

from compilepath._compat.compiler import is_plain_fake, was_written
from compilepath.compiler.nodes import arguments_of, become, calls_to, example
from compilepath.dense.gru import gru_layer
from compilepath.dense.launch import is_served, serves_weight
from compilepath.dense.ops import layers, pair_products
from compilepath.frontend.nn.recurrent import recurrent_layer

_RELUS = (torch.relu, torch.relu_, functional.relu, "relu", "relu_")
_PRODUCTS = (torch.bmm, torch.matmul, operator.matmul, "bmm", "matmul")


class _Layer(NamedTuple):
    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    nodes: list[fx.Node]  # the linear layer, and its ReLU if it has one


def fuse_layers(graph: fx.Graph) -> None:
    """Each run of linear layers and ReLUs becomes one operator."""
    runs: list[list[_Layer]] = []
    for layer in filter(None, map(_layer_at, calls_to(graph, functional.linear))):
        if runs and runs[-1][-1].nodes[-1] is layer.x and _only_reader(layer.x) is layer.nodes[0]:
            runs[-1].append(layer)
        else:
            runs.append([layer])
    for run in reversed(runs):  # a later run may read an earlier one's last node
        nodes = [node for layer in run for node in layer.nodes]
        parts = [[each.weight for each in run], [each.bias for each in run], [len(each.nodes) - 1 for each in run]]
        become(nodes[-1], layers, run[0].x, *parts)
        for node in reversed(nodes[:-1]):
            graph.erase_node(node)


def _layer_at(node: fx.Node) -> _Layer | None:
    given: Any = dict(zip(("input", "weight", "bias"), node.args), **node.kwargs)
    x, weight, bias = given["input"], given["weight"], given.get("bias")
    if not _are_served(node, x, weight, *([bias] if bias else [])):
        return None
    shape = example(weight).shape
    if not serves_weight(shape):
        return None
    if bias and (example(bias).dim() != 1 or not isinstance(size := example(bias).size(0), int) or size != shape[0]):
        return None
    after = _only_reader(node)
    return _Layer(x, weight, bias, [node, after] if after and after.target in _RELUS else [node])


def _only_reader(node: fx.Node) -> fx.Node | None:
    """It must come next, too: then nothing is written, and no mode changes, between the two."""
    return node.next if list(node.users) == [node.next] else None


def fuse_gru_layers(graph: fx.Graph) -> None:
    for node in calls_to(graph, recurrent_layer):
        layer = arguments_of(node)
        weights = (each.shape for each in map(example, layer["given"]) if each.dim() == 2)
        is_padded_gru = layer["mode"] == "GRU" and layer["batch_sizes"] is None
        if is_padded_gru and _are_served(*layer["given"]) and all(map(serves_weight, weights)):
            become(node, gru_layer, layer["given"], layer["bias"])


def fuse_pair_products(graph: fx.Graph) -> None:
    """`bmm(x, x.mT)[:, first, second]` becomes one operator, whose backward pass is one product instead of two."""
    for node in calls_to(graph, operator.getitem):
        product: Any = node.args[0]
        index: Any = node.args[1]
        if getattr(product, "target", None) not in _PRODUCTS or len(product.args) != 2 or len(product.users) != 1:
            continue
        x, transposed = product.args
        if not (_are_served(node, product, x) and example(x).dim() == 3 and _is_transpose(transposed, x)):
            continue
        tensors = [example(each) for each in (x, product, node)]
        unchanged = len({each.requires_grad for each in tensors}) == 1 and not any(map(was_written, tensors[:2]))
        if unchanged and isinstance(index, tuple) and index[0] == slice(None) and _are_pairs(index[1:]):
            become(node, pair_products, x, *index[1:])
            graph.erase_node(product)


def _is_transpose(node: Any, x: fx.Node) -> bool:
    if not node.args or node.args[0] is not x or node.kwargs or example(node).requires_grad != example(x).requires_grad:
        return False
    rest = node.args[1:]
    if node.target in (torch.transpose, "transpose"):
        return all(isinstance(dim, int) for dim in rest) and {dim % 3 for dim in rest} == {1, 2}
    if node.target in (torch.permute, "permute"):
        return tuple(rest[0] if len(rest) == 1 else rest) == (0, 2, 1)
    return node.target is torch.ops.aten.mT or (node.target is getattr and rest == ("mT",))


def _are_pairs(indices: tuple[Any, ...]) -> bool:
    values = [example(each) for each in indices if isinstance(each, fx.Node)]
    if len(indices) != 2 or len(values) != 2 or not all(map(is_plain_fake, values)):
        return False
    sizes = [each.size(0) for each in values if each.dtype == torch.int64 and each.dim() == 1 and each.is_cpu]
    return len(sizes) == 2 and all(isinstance(size, int) for size in sizes) and sizes[0] == sizes[1]


def _are_served(*nodes: fx.Node) -> bool:
    """At a lower matmul precision, torch may use hardware that these kernels do not."""
    return (
        all(
            is_plain_fake(each) and each.dtype == torch.float32 and each.is_cpu and each.layout == torch.strided
            for each in map(example, nodes)
        )
        and torch.backends.mkldnn.matmul.fp32_precision != "bf16"  # type: ignore[attr-defined]
        and is_served()
    )
