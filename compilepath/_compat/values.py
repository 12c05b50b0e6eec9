"""Lets Dynamo trace values at which it would break the graph."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from compilepath._compat.patches import swapped
from compilepath._compat.probe import require
from compilepath._compat.respelled import RESPELLED
from compilepath._compat.shapes import fixing_small_sizes_on_failure
from compilepath._compat.stand_ins import tracing_stand_ins

_dynamo_config = require("torch._dynamo:config")
_fakes = require("torch._subclasses:fake_tensor")
_builder = require("torch._dynamo.variables:builder")
_builtins = require("torch._dynamo.variables:builtin")
_is_sparse = require("torch._dynamo.variables.builder:is_sparse_any")
_always_static = require("torch._dynamo.variables.builder:tensor_always_has_static_shape")
_fake_value = require("torch._dynamo.variables.builder:get_fake_value")
_OperatorFailed = require("torch._dynamo.exc:TorchRuntimeError")
_wrap_tensor = require("torch._dynamo.variables.builder:VariableBuilder.wrap_tensor")
_AttrSource = require("torch._dynamo.source:AttrSource")
_install_guard = require("torch._dynamo.guards:install_guard")
_Guards = require("torch._dynamo.guards:GuardBuilder")
_Array = require("torch._dynamo.variables.tensor:NumpyNdarrayVariable")
_call_on_array = require("torch._dynamo.variables.tensor:NumpyNdarrayVariable.call_method")
_constant = require("torch._dynamo.variables:ConstantVariable.create")
require("torch._subclasses.fake_tensor:CONSTANT_NUMEL_LIMIT")
require("torch._dynamo.variables.builder:handle_traced_output")

_LONGEST_CONSTANT = 64
# A fake sparse tensor has no entries, so nothing may depend on their number.
_SAFE_ATTRIBUTES = ("to", "mm", "matmul", "shape", "size", "device", "dtype", "is_sparse")


@contextmanager
def ordinary_values() -> Iterator[None]:
    """Recurrent modules, fixed sparse matrices, and a few numbers that pass through NumPy. Under the compile lock."""
    with (
        # Dynamo would draw the numbers of `numpy.random` from torch's generator, so they would not be eager's.
        _dynamo_config.patch(allow_rnn=True, use_numpy_random_stream=True),
        swapped(_fakes, "CONSTANT_NUMEL_LIMIT", _LONGEST_CONSTANT),
        swapped(_Array, "call_method", _call_folding_items),
        tracing_stand_ins(),
        swapped(_builder, "is_sparse_any", _is_refused_as_sparse),
        swapped(_builder, "get_fake_value", _fake_result),
        swapped(_builder.VariableBuilder, "wrap_tensor", _wrap_with_guards),
        swapped(_builtins, "is_sparse_any", _is_refused_as_sparse),
        swapped(_builder, "tensor_always_has_static_shape", _has_static_shape),
    ):
        yield


def _call_folding_items(array: Any, translator: Any, name: str, args: Any, kwargs: Any) -> Any:
    known = getattr(array.as_proxy().node.meta.get("example_value"), "constant", None)
    if name == "item" and not args and known is not None and known.numel() == 1:
        return _constant(known.item())
    return _call_on_array(array, translator, name, args, kwargs)


def _wrap_with_guards(builder: Any, tensor: Tensor) -> Any:
    """The usual guard on a tensor always fails for a sparse one."""
    variable = _wrap_tensor(builder, tensor)
    if _is_sparse(tensor):
        guards = builder.tx.output.guards
        guards.remove_guards_with_source(builder.source)
        guards.inner -= [each for each in guards if each.originating_source == builder.source]  # torch 2.11 keeps them
        _install_guard(builder.source.make_guard(_Guards.TYPE_MATCH))
        for name in ("layout", "shape", "dtype", "device", "requires_grad"):
            _install_guard(_AttrSource(builder.source, name).make_guard(_Guards.EQUALS_MATCH))
    return variable


def _fake_result(node: fx.Node, translator: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo asks this of each node as it adds it. `torch.sparse.mm` has no fake kernel."""
    if node.op in ("call_function", "call_method") and node.target in RESPELLED and "out" not in node.kwargs:
        node.op, node.target = "call_function", RESPELLED[node.target]
    if node.target in (torch.sparse.mm, torch.spmm) and len(node.all_input_nodes) == len(node.args) == 2:
        matrix, dense = (each.meta["example_value"] for each in node.all_input_nodes)
        if _is_sparse(matrix) and not _is_sparse(dense):
            with translator.fake_mode:
                return torch.mm(dense.new_empty(matrix.shape), dense)
    with fixing_small_sizes_on_failure(_OperatorFailed):  # a size of 1 broadcasts only as a constant
        return _fake_value(node, translator, *args, **kwargs)


def _has_static_shape(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    return (True, None) if _is_sparse(tensor) else _always_static(tensor, *args, **kwargs)


def _is_refused_as_sparse(tensor: Any) -> bool:
    """Dynamo asks this both to refuse a tensor and to describe one, and only the caller tells which."""
    if not _is_sparse(tensor):
        return False
    caller = sys._getframe(1)
    if caller.f_code.co_name == "wrap_tensor":
        is_fixed_matrix = tensor.dim() == tensor.sparse_dim() == 2 and not tensor.requires_grad
        return (
            not is_fixed_matrix
            or type(tensor) is not Tensor
            or tensor.layout not in (torch.sparse_coo, torch.sparse_csr)
        )
    if caller.f_code.co_name == "handle_traced_output":
        node = caller.f_locals["proxy"].node
        is_unchanged = node.target == "to" and node.args[0].meta["example_value"] is tensor
        return node.op != "placeholder" and not is_unchanged
    return "getattr" not in caller.f_code.co_name or caller.f_locals.get("name") not in _SAFE_ATTRIBUTES


def parts_of(matrix: Tensor) -> list[Tensor]:
    """The dense tensors that hold a sparse one, whether or not its entries are in order."""
    if matrix.layout == torch.sparse_coo:
        return [matrix._indices(), matrix._values()]
    return [matrix.crow_indices(), matrix.col_indices(), matrix.values()]
