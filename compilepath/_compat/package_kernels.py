"""Lets an operator be a C++ function that AOTInductor compiles into the package, so that serving needs nothing else."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from compilepath._compat.probe import require


class CppCall(NamedTuple):
    """`function(out, *tensors)` takes tensor handles. Inputs are contiguous, or null; `out` may have any strides."""

    source: str
    function: str
    tensors: Sequence[Any]
    size: Sequence[Any]
    dtype: torch.dtype


@functools.cache
def lower_to_cpp(operator: Any, describe: Callable[..., CppCall]) -> None:
    """`describe` gets the operator's arguments as Inductor holds them."""
    ir = require("torch._inductor.ir")
    extern: Any = require("torch._inductor.ir:ExternKernelOut")

    class Kernel(extern):
        call: CppCall

        def codegen(self, wrapper: Any) -> None:
            name = _define(wrapper, self.call)
            given = iter(self.inputs)
            handles = ["nullptr" if each is None else next(given).codegen_reference() for each in self.call.tensors]
            wrapper.writeline(f"{name}({self.codegen_reference()}, {', '.join(handles)});")

    def lower(*arguments: Any) -> Any:
        call = describe(*arguments)
        inputs = [extern.require_contiguous(extern.realize_input(t)) for t in call.tensors if t is not None]
        # A flexible layout lets a concatenation give the kernel its own buffer to write to.
        kernel = Kernel(ir.FlexibleLayout(inputs[0].get_device(), call.dtype, list(call.size)), inputs)
        kernel.call = call
        return ir.TensorBox.create(kernel)

    require("torch._inductor.lowering:register_lowering")(operator, type_promotion_kind=None)(lower)


def _define(wrapper: Any, call: CppCall) -> str:
    """Beside Inductor's own kernels, which unlike the wrapper are built with full optimisation."""
    defined = vars(wrapper).setdefault("compilepath_defined", set())
    name = f"compilepath_{hashlib.sha256(call.function.encode()).hexdigest()[:12]}"
    if name not in defined:
        parameters = [f"tensor{index}" for index in range(len(call.tensors) + 1)]
        signature = f'extern "C" void {name}({", ".join(f"AtenTensorHandle {each}" for each in parameters)})'
        prefix = "#include <torch/csrc/inductor/cpp_prefix.h>\n#include <torch/csrc/inductor/aoti_torch/c/shim.h>\n"
        source = "" if call.source in defined else prefix + call.source
        body = f"{source}\n{signature} {{ {call.function}({', '.join(parameters)}); }}"
        wrapper.define_kernel(name, body, gpu=False, cpp_definition=f"{signature};\n")
        defined.update((name, call.source))
    return name
