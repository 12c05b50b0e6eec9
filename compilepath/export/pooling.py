"""Replaces a program's pooling with a kernel that is compiled into the package.

In ATen, bags are pooled feature after feature, and then copied to lie side by side. The kernel skips that copy, and
writes into a concatenation that follows.
"""

import operator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from compilepath._compat.export import UNCHECKED_INDEX
from compilepath._compat.package_kernels import CppCall, lower_to_cpp
from compilepath.frontend.export import PACKED
from compilepath.kernels.library import define

aten = torch.ops.aten
_SOURCE = Path(__file__).with_name("pool.cpp")


def only_in_packages(*arguments: Any) -> Tensor:
    raise NotImplementedError("this operator is compiled into packages, and has no other kernel")


_BAGS = "Tensor row_counts, Tensor ids, Tensor starts"
pool_packed = define(
    f"pool_packed(Tensor table, Tensor first_rows, {_BAGS}, Tensor? weights, SymInt samples, bool mean) -> Tensor",
    only_in_packages,
    lambda table, first_rows, *rest: table.new_empty(rest[-2], first_rows.size(0) * table.size(1)),
)
any_outside = define(
    f"any_outside({_BAGS}) -> Tensor", only_in_packages, lambda ids, *rest: ids.new_empty((), dtype=torch.bool)
)


def _pool_call(*arguments: Any) -> CppCall:
    *tensors, samples, mean = arguments
    features, width = int(tensors[1].get_size()[0]), int(tensors[0].get_size()[1])
    function = f"compilepath::pool<{width}, {int(tensors[-1] is not None)}, {int(mean)}>"
    return CppCall(_SOURCE.read_text(), function, tensors, [samples, features * width], torch.float32)


def _check_call(*tensors: Any) -> CppCall:
    return CppCall(_SOURCE.read_text(), "compilepath::any_outside", tensors, [], torch.bool)


def fuse_pooling(module: fx.GraphModule) -> None:
    """Finds what `PackedTables.pool` traces for a fixed batch of float32 tables on the CPU."""
    for node in module.graph.find_nodes(op="call_function", target=aten.reshape.default):
        by_feature = _source(node, aten.transpose.int, aten.view.default)
        bags = _source(by_feature, aten.slice.Tensor)
        divided = _source(bags, aten.div.Tensor)
        lookup = _source(divided or bags, operator.getitem, aten.embedding_bag.default)
        if lookup and str(lookup.args[0].target).rpartition(".")[0].endswith(PACKED):
            features, samples, _ = by_feature.args[1]
            _fuse(node, lookup, features, samples, mean=divided is not None)
    module.recompile()


def _fuse(result: fx.Node, lookup: Any, features: int, samples: Any, mean: bool) -> None:
    table, rows, starts = lookup.args[:3]
    options = dict(zip(("scale", "mode", "sparse", "weights"), lookup.args[3:]))  # a trace leaves defaults out
    mode, weights = options.get("mode", 0), options.get("weights")
    if mode != 0 or table.meta["val"].dtype != torch.float32 or not table.meta["val"].is_cpu:
        return
    lower_to_cpp(pool_packed, _pool_call)
    lower_to_cpp(any_outside, _check_call)
    masked, first_row = rows.args
    ids, outside, _ = masked.args
    row_count = outside.args[1].args[1]
    graph = result.graph

    def per_feature(per_id: Any) -> fx.Node:
        if isinstance(per_id, int):
            return graph.call_function(aten.new_full.default, (ids, [features], per_id))
        assert per_id.target is UNCHECKED_INDEX
        return per_id.args[0]

    with graph.inserting_before(result):
        bags = (per_feature(row_count), ids, starts)
        pooled = graph.call_function(pool_packed, (table, per_feature(first_row), *bags, weights, samples, mean))
        found = graph.call_function(any_outside, bags)
    pooled.meta.update(result.meta)
    result.replace_all_uses_with(pooled)
    (check,) = (user for user in outside.users if user is not masked)
    found.meta.update(check.meta)
    check.replace_all_uses_with(found)


def _source(node: Any, *targets: Any) -> Any:
    """Follows first arguments through these operators, past conversions that change nothing."""
    for target in targets:
        node = node and node.args[0]
        while node and node.target is aten.to.dtype and node.meta["val"].dtype == node.args[0].meta["val"].dtype:
            node = node.args[0]
        if node is None or node.target is not target:
            return None
    return node
