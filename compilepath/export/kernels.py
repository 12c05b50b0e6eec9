"""Compiles the CPU kernels of training into a package.

A trace holds an operator's ATen form and, as a `cpp_call` on its result, the kernel that computes the same. The bare
program drops the call, and a package the ATen form.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from compilepath._compat.export import drop_type_assertions
from compilepath._compat.package_kernels import CppKernel, lower_to_cpp
from compilepath.dense import launch as dense
from compilepath.embedding.batch import Bags
from compilepath.export.scope import current
from compilepath.export.structure import converted
from compilepath.export.tables import PackedFeature, PackedTables
from compilepath.export.trimming import trim
from compilepath.kernels.cpp import build
from compilepath.kernels.library import define
from compilepath.kernels.variant import Action, Pooling, Variant

aten = torch.ops.aten
_KERNELS: dict[str, CppKernel] = {}


def _only_in_packages(*arguments: Any) -> Tensor:
    raise NotImplementedError("this operator is compiled into packages, and has no other kernel")


cpp_call = define(
    "cpp_call(Tensor? in_aten, str kernel, Tensor?[] tensors, SymInt[] size, ScalarType dtype) -> Tensor",
    _only_in_packages,
    lambda in_aten, kernel, tensors, size, dtype: tensors[0].new_empty(size, dtype=dtype),
)


def _kernel(sources: Iterable[str], body: str) -> str:
    kernel = CppKernel((_glue(), *sources), f"using namespace compilepath;\n{body}")
    _KERNELS[kernel.name] = kernel
    return kernel.name


@functools.cache
def _glue() -> str:
    return Path(__file__).with_name("kernels.cpp").read_text()


def _in_namespace(name: str, source: str) -> str:
    """The templates share a file with Inductor's kernels, so their names, macros and options must not leak."""
    source = source.replace("#define EXPORT", "#define EXPORT static //")
    includes = re.findall(r"^#include <(?!imm).*", source, re.MULTILINE)
    macros = sorted(set(re.findall(r"^#define (\w+)", source, re.MULTILINE)))
    options = ("#pragma GCC push_options", '#pragma GCC optimize("fp-contract=fast")')
    ending = ("#pragma GCC pop_options", *(f"#undef {macro}" for macro in macros))
    return "\n".join([*includes, *options, f"namespace {name} {{\n{source}\n}}", *ending, ""])


def _listed(numbers: Iterable[int]) -> str:
    return "{" + ", ".join(str(int(number)) for number in numbers) + "}"


def for_id_check(in_aten: Tensor, ids: Tensor, first_ids: Tensor, limits: Sequence[int]) -> Tensor:
    if not ids.is_cpu:
        return in_aten
    kernel = _kernel((), f"any_outside(out, tensor0, tensor1, {_listed(limits)});")
    return cpp_call(in_aten, kernel, [ids, first_ids], [], torch.bool)


def for_pool(in_aten: Tensor, tables: PackedTables, features: Sequence[PackedFeature], bags: Bags) -> Tensor:
    """Pools straight into the columns of the result, which may be part of a concatenation that follows."""
    weights = list(tables.parameters())
    sum_in_float32 = all(each.output_type or each.storage.dtype == torch.float32 for each in tables.groups)
    if not (sum_in_float32 and all(weight.is_cpu for weight in weights)):
        return in_aten
    described: dict[Variant, list[int]] = {}
    groups, column = {}, 0
    for extent, (group, first_row, _, dim, mean) in enumerate(features):
        kind = (Pooling(mean), torch.int64, bags.weights is not None, bags.inverse is not None)
        _, storage, output_type, _ = tables.groups[group]
        variant = Variant(Action.POOL, storage.value_type, dim, *kind, storage=storage, output_type=output_type)
        described.setdefault(variant, []).extend((extent, first_row * storage.row_bytes, column, mean))
        groups[variant], column = group, column + dim
    optional = ((bags.weights, torch.float32), (bags.inverse, torch.int64))
    tensors = [*bags[:3], *(each if each is None else converted(each, dtype) for each, dtype in optional)]
    sources, calls = [], []
    for variant, numbers in described.items():
        name = "compilepath_pool_" + "_".join(map(str, variant.constants().values()))
        sources.append(_in_namespace(name, build.render(("rows.h", "storage.h", "forward.cpp"), variant.constants())))
        calls.append(f"pool_group({name}::pool, bags, rows, tensor{6 + groups[variant]}, {_listed(numbers)});")
    body = "const Bags bags = {tensor0, tensor1, tensor2, tensor3, tensor4};\n"
    body += f"pool(out, tensor5, [&](Rows rows) {{ {' '.join(calls)} }});"
    inputs = [*tensors, current.get().failed, *weights]
    return cpp_call(in_aten, _kernel(sources, body), inputs, list(in_aten.shape), torch.float32)


def use_aten(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=cpp_call):
        node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
    for node in graph.find_nodes(op="call_function", target=aten.detach_.default):  # it keeps unused constants alive
        node.target = aten.detach.default
    graph.eliminate_dead_code()
    trim(graph)


def use_kernels(graph: fx.Graph, dense_kernels: bool) -> None:
    lower_to_cpp(cpp_call, _KERNELS.__getitem__)
    for node in graph.find_nodes(op="call_function", target=cpp_call):
        node.update_arg(0, None)
    drop_type_assertions(graph)
    if dense_kernels and dense.is_served():
        for node in graph.find_nodes(op="call_function", target=aten.linear.default):
            _use_linear_kernel(node)


def _use_linear_kernel(node: Any) -> None:
    x, weight = node.args[:2]
    bias: Any = node.args[2] if len(node.args) > 2 else None
    if not (_is_served(node, 2) and _is_served(x, 2) and _is_served(weight, 2) and (not bias or _is_served(bias, 1))):
        return
    shape = weight.meta["val"].shape
    if not dense.serves_weight(shape) or (bias and bias.meta["val"].shape != shape[:1]):
        return
    after = node.next
    relu = list(node.users) == [after] and after.target in (aten.relu.default, aten.relu_.default)
    body = f"linear(compilepath_dense::forward, out, tensor0, tensor1, tensor2, {int(relu)});"
    kernel = _kernel([_in_namespace("compilepath_dense", dense.source())], body)
    with node.graph.inserting_before(node):
        size = [node.graph.call_function(aten.sym_size.int, (x, 0)), shape[0]]
    node.target, node.args = cpp_call, (None, kernel, [x, weight, bias], size, torch.float32)
    if relu:
        after.replace_all_uses_with(node)
        node.graph.erase_node(after)


def _is_served(node: fx.Node, dims: int) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.dtype == torch.float32 and value.is_cpu and value.dim() == dims
