"""Lets an operator be a C++ function that AOTInductor compiles into the package, so that serving needs nothing else."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

from compilepath._compat.probe import require

_PREFIX = "#include <torch/csrc/inductor/cpp_prefix.h>\n#include <torch/csrc/inductor/aoti_torch/c/shim.h>\n"


class CppKernel(NamedTuple):
    """`body` has the handles `tensor0`, `tensor1` and so on, each contiguous or null, and `out`, with any strides."""

    sources: tuple[str, ...]  # what it needs; each is included once in a package
    body: str

    @property
    def name(self) -> str:
        return f"compilepath_{hashlib.sha256(self.body.encode()).hexdigest()[:12]}"


@functools.cache
def lower_to_cpp(operator: Any, kernel_named: Callable[[str], CppKernel]) -> None:
    """The operator takes something unused, a kernel's name, its tensors, and the size and type of its result."""
    ir = require("torch._inductor.ir")
    extern: Any = require("torch._inductor.ir:ExternKernelOut")

    class KernelCall(extern):
        def codegen(self, wrapper: Any) -> None:
            _define(wrapper, self.ours, len(self.present))
            given = iter(self.inputs)
            handles = [next(given).codegen_reference() if present else "nullptr" for present in self.present]
            wrapper.writeline(f"{self.ours.name}({self.codegen_reference()}, {', '.join(handles)});")

    def lower(unused: None, name: str, tensors: list[Any], size: list[Any], dtype: Any) -> Any:
        inputs = [extern.require_contiguous(extern.realize_input(each)) for each in tensors if each is not None]
        # A flexible layout lets a concatenation give the kernel its own buffer to write to.
        call = KernelCall(ir.FlexibleLayout(inputs[0].get_device(), dtype, list(size)), inputs)
        call.ours, call.present = kernel_named(name), [each is not None for each in tensors]
        return ir.TensorBox.create(call)

    require("torch._inductor.lowering:register_lowering")(operator, type_promotion_kind=None)(lower)


def _define(wrapper: Any, kernel: CppKernel, tensors: int) -> None:
    """Beside Inductor's own kernels, which unlike the wrapper are built with full optimisation."""
    defined = vars(wrapper).setdefault("compilepath_defined", set())
    if kernel.name not in defined:
        parameters = ["out", *(f"tensor{index}" for index in range(tensors))]
        signature = f'extern "C" void {kernel.name}({", ".join(f"AtenTensorHandle {each}" for each in parameters)})'
        sources = "".join(source for source in (_PREFIX, *kernel.sources) if source not in defined)
        code = f"{sources}\n{signature} {{\n{kernel.body}\n}}"
        wrapper.define_kernel(kernel.name, code, gpu=False, cpp_definition=f"{signature};\n")
        defined.update((kernel.name, _PREFIX, *kernel.sources))
