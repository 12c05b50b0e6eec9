"""Compiles the CPU's kernels for linear layers and pairwise products into a package."""

import functools
import re
from pathlib import Path
from typing import Any

import torch
from torch import fx

from compilepath._compat.package_kernels import CppCall, lower_to_cpp
from compilepath.dense import launch as dense
from compilepath.export.pooling import only_in_packages
from compilepath.kernels.library import define

aten = torch.ops.aten

packaged_linear = define(
    "packaged_linear(Tensor x, Tensor weight, Tensor? bias, bool relu) -> Tensor",
    only_in_packages,
    lambda x, weight, *rest: x.new_empty(x.size(0), weight.size(0)),
)
packaged_pairs = define(
    "packaged_pairs(Tensor vectors, Tensor first, Tensor second) -> Tensor",
    only_in_packages,
    lambda vectors, first, second: vectors.new_empty(vectors.size(0), first.size(0)),
)


@functools.cache
def _source() -> str:
    """The templates share a file with Inductor's kernels, so their names, macros and options must not leak."""
    body = dense.source().replace("#define EXPORT", "#define EXPORT static //")
    body += Path(__file__).with_name("dense.cpp").read_text()
    includes = [*re.findall(r"^#include .*", body, re.MULTILINE), "#include <omp.h>", "#include <stdexcept>"]
    macros = sorted(set(re.findall(r"^#define (\w+)", body, re.MULTILINE)))
    return "\n".join(
        [
            *includes,
            *("#pragma GCC push_options", '#pragma GCC optimize("fp-contract=fast")'),
            f"namespace compilepath_dense {{\n{body}\n}}",
            "#pragma GCC pop_options",
            *(f"#undef {name}" for name in macros),
            "",
        ]
    )


def _linear_call(x: Any, weight: Any, bias: Any, relu: bool) -> CppCall:
    size = [x.get_size()[0], weight.get_size()[0]]
    return CppCall(_source(), f"compilepath_dense::linear<{int(relu)}>", [x, weight, bias], size, torch.float32)


def _pairs_call(vectors: Any, first: Any, second: Any) -> CppCall:
    size = [vectors.get_size()[0], first.get_size()[0]]
    return CppCall(_source(), "compilepath_dense::pairs", [vectors, first, second], size, torch.float32)


def fuse_dense(module: fx.GraphModule) -> None:
    if not dense.is_served():
        return
    lower_to_cpp(packaged_linear, _linear_call)
    lower_to_cpp(packaged_pairs, _pairs_call)
    for node in module.graph.find_nodes(op="call_function", target=aten.linear.default):
        _fuse_linear(node)
    for node in module.graph.find_nodes(op="call_function", target=aten.gather.default):
        _fuse_pairs(node)
    module.recompile()


def _fuse_linear(node: Any) -> None:
    given: Any = (*node.args, None)
    x, weight, bias = given[:3]
    if not (_is_served(node, 2) and _is_served(x, 2) and _is_served(weight, 2) and (not bias or _is_served(bias, 1))):
        return
    shape = weight.meta["val"].shape
    if not dense.serves_weight(shape) or (bias and bias.meta["val"].shape != shape[:1]):
        return
    after = node.next
    relu = list(node.users) == [after] and after.target in (aten.relu.default, aten.relu_.default)
    node.target, node.args = packaged_linear, (x, weight, bias, relu)
    if relu:
        after.replace_all_uses_with(node)
        node.graph.erase_node(after)


def _fuse_pairs(node: Any) -> None:
    """Finds what the export's indexing traces for `bmm(x, x.transpose(1, 2))[:, first, second]`."""
    flattened, dim, expanded = node.args[:3]
    if flattened.target is not aten.flatten.using_ints or expanded.target is not aten.expand.default:
        return
    product, cells = flattened.args[0], expanded.args[0]
    if product.target is not aten.bmm.default or len(product.users) + len(flattened.users) != 2:
        return
    x, transposed = product.args
    if (
        transposed.target is not aten.transpose.int
        or transposed.args[0] is not x
        or {d % 3 for d in transposed.args[1:]} != {1, 2}
    ):
        return
    count, every_sample = x.meta["val"].size(1), str(node.meta["val"].size(0)) == str(x.meta["val"].size(0))
    by_cell = dim == 1 and flattened.args[1:] == (1,) and cells.meta["val"].dim() == 1 and isinstance(count, int)
    if not (by_cell and every_sample and node.meta["val"].size(1) == cells.meta["val"].size(0) and _is_served(x, 3)):
        return
    graph = node.graph
    with graph.inserting_before(product):
        kept = graph.call_function(aten.clone.default, (x,))  # something may write to it before the gather
    with graph.inserting_before(node):
        first = graph.call_function(aten.div.Tensor_mode, (cells, count), {"rounding_mode": "floor"})
        second = graph.call_function(aten.remainder.Scalar, (cells, count))
    node.target, node.args, node.kwargs = packaged_pairs, (kept, first, second), {}
    graph.erase_node(flattened)
    graph.erase_node(product)


def _is_served(node: fx.Node, dims: int) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.is_cpu and value.dim() == dims
