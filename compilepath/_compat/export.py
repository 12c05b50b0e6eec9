"""The private torch APIs that export uses. Each is looked up when needed, since Inductor is slow to import."""

import copy
import functools
import json
import mmap
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from compilepath._compat.frames import compile_lock
from compilepath._compat.inductor_fixes import with_fixes
from compilepath._compat.patches import swapped
from compilepath._compat.probe import require

TENSOR_REGISTRIES = ("_parameters", "_buffers")
_UNCHECKED_INDEX = require("torch:ops.aten._unsafe_index.Tensor")
_ASSERT = require("torch:ops.aten._assert_scalar.default")
_LARGEST_IN_MEMORY = 2**24  # bytes
_PREFIX = "invalid batch: "
# Swaps must be undone in the order they were made, so threads that export take turns.
turn = threading.RLock()


def version(tensor: Tensor) -> int:
    """Counts the changes made in place."""
    return tensor._version


def uncompiled(model: Any) -> Any:
    """The module behind `torch.compile`'s wrapper."""
    return model._orig_mod if isinstance(model, require("torch._dynamo.eval_frame:OptimizedModule")) else model


def edited_copy(program: ExportedProgram, edit: Callable[[torch.fx.Graph], None]) -> ExportedProgram:
    """It shares the weights."""
    twin, module = copy.copy(program), program.graph_module
    twin._graph_module = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    twin._graph_signature = copy.deepcopy(program.graph_signature)
    twin.graph_module.meta.update(module.meta)
    with twin.graph_module._set_replace_hook(twin.graph_signature.get_replace_hook()):
        edit(twin.graph)
    twin.graph_module.recompile()
    return twin


def drop_type_assertions(graph: torch.fx.Graph) -> None:
    """A trace adds one to each conversion. They have held, and would keep unused results alive."""
    for node in graph.find_nodes(op="call_function", target=require("torch:ops.aten._assert_tensor_metadata.default")):
        graph.erase_node(node)


def foreign_namespace(target: Any) -> bool:
    return isinstance(target, require("torch._ops:OpOverload")) and target.namespace not in ("aten", "prims")


@contextmanager
def sizes_from_zero() -> Iterator[None]:
    """By default a trace assumes that every size is at least two.

    Even when told not to, torch asks whether a size is one to see if it can skip a copy, and then rules that size
    out. The copy is right at any size, so such questions leave no guard. The model's own questions still do.
    """
    node, thread = require("torch.fx.experimental.sym_node:SymNode"), threading.get_ident()
    guard = require("torch.fx.experimental.sym_node:SymNode.guard_bool")

    # A property, so that no frame of ours is on the stack when torch notes which line made a guard.
    def guard_bool(self: Any) -> Any:
        ours = threading.get_ident() == thread and self.hint is not None
        if ours and _differs_only_at_one(self.expr, bool(self.hint)) and _asked_by_torch():
            return lambda file, line: self.hint
        return guard.__get__(self)

    config = require("torch.fx.experimental:_config")
    with turn, swapped(node, "guard_bool", property(guard_bool)), config.patch(backed_size_oblivious=True):
        yield


@functools.lru_cache(1024)
def _differs_only_at_one(test: Any, answer: bool) -> bool:
    # An equality pins a size, and a test with a remainder or a quotient in it may differ at other sizes too.
    if not test.is_Relational or test.atoms(sympy.Function) or isinstance(test, sympy.Eq if answer else sympy.Ne):
        return False
    opposite = sympy.false if answer else sympy.true
    return any(
        [test.xreplace({symbol: sympy.Integer(size)}) is opposite for size in (1, 2, 2**40)] == [True, False, False]
        for symbol in test.free_symbols
    )


def _asked_by_torch() -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") in ("torch", "torch.fx.experimental.sym_node"):  # SymBool.__bool__
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith("torch.")


def symbolic_sizes(inputs: Sequence[Any]) -> tuple[list[list[Any]], dict[Any, str]]:
    """The traced inputs' sizes in sympy, and the guards that those do not already imply, each with its line."""
    if not inputs:
        return [], {}
    env = inputs[0].fake_mode.shape_env
    guards = {env.replace(guard.expr): str(guard.sloc) for guard in env.guards}
    fixed: dict[Any, Any] = {}
    for test in guards:
        if isinstance(test, sympy.Eq) and len(test.free_symbols) == 1 and not test.atoms(sympy.Function):
            solutions = sympy.solve(test, dict=True)
            fixed |= solutions[0] if len(solutions) == 1 else {}
    sizes = [[sympy.sympify(size if type(size) is int else size.node.expr) for size in t.shape] for t in inputs]
    guards = {test.xreplace(fixed): line for test, line in guards.items()}
    return [[size.xreplace(fixed) for size in shape] for shape in sizes], {
        test: line for test, line in guards.items() if test.free_symbols
    }


def take_unchecked(values: Tensor, index: Tensor) -> Tensor:
    """In a package, the bounds check of a scalar gather costs more than the gather."""
    return _UNCHECKED_INDEX(values, [index])


def assume_size(number: Any) -> Any:
    require("torch:_check")(number >= 0)
    return number


def size_from(count: Tensor) -> Any:
    """A size that depends on the batch's contents."""
    return assume_size(count.item())


def assert_at_run_time(failed: Tensor, message: str) -> None:
    """Asserts on a number, not on the tensor: Inductor could move that check into a parallel loop, where it aborts."""
    valid = failed.long().item() == 0
    _ASSERT(valid, _PREFIX + message)
    require("torch:_check")(valid)  # the form that every later compiler must keep


def spread_messages(program: ExportedProgram) -> None:
    """torch puts assertions of its own before each of ours, on the same number, and those fail first."""
    for node in program.graph.nodes:
        assertions = _assertions_on(node)
        if message := _own_message(assertions):
            for assertion in assertions:
                assertion.update_arg(1, message)
    program.graph_module.recompile()


def _assertions_on(number: torch.fx.Node) -> list[torch.fx.Node]:
    return [node for test in number.users for node in test.users if node.target is _ASSERT]


def _own_message(nodes: Sequence[torch.fx.Node]) -> str | None:
    texts = (str(node.args[1]) for node in nodes if node.target is _ASSERT)
    return next((text for text in texts if text.startswith(_PREFIX)), None)


def where_fixed(inputs: Sequence[Any]) -> str:
    """The line that turned a leading size into a constant, as a clause, if the trace recorded one."""
    env = inputs[0].fake_mode.shape_env if inputs else None
    for symbol, place in getattr(env, "replacements_slocs", {}).items():
        sources = env.var_to_sources.get(symbol, ())  # type: ignore[union-attr]
        if env.replacements[symbol].is_number and any(getattr(s, "idx", None) == 0 for s in sources):  # type: ignore[union-attr]
            return f" {place}"
    return ""


@contextmanager
def weights_written_in_place() -> Iterator[None]:
    """`torch.export.save` would first copy each tensor into a `bytes`, and the packed tables are one tensor."""
    package = require("torch.export.pt2_archive:_package")
    to_bytes = require("torch.export.pt2_archive._package:_get_raw_tensor_bytes")
    write = require("torch.export.pt2_archive._package:PT2ArchiveWriter.write_bytes")

    def read(tensor: Tensor) -> Any:
        return (
            tensor.untyped_storage()
            if type(tensor.data) is Tensor and tensor.is_cpu and tensor.numel()
            else to_bytes(tensor)
        )

    def write_any(writer: Any, name: str, data: Any) -> None:
        if isinstance(data, torch.UntypedStorage):
            writer.archive_file.write_record(name, data, data.nbytes())
        else:
            write(writer, name, data)

    writer = package.PT2ArchiveWriter
    with turn, swapped(package, "_get_raw_tensor_bytes", read), swapped(writer, "write_bytes", write_any):
        yield


def compile_package(module: nn.Module, example: Sequence[Tensor], path: str, metadata: Mapping[str, str]) -> None:
    """Builds beside `path`. Inductor's cache would otherwise keep a copy of the tables from every call."""
    folder = os.path.dirname(path)
    options = {
        "aot_inductor.package": True,
        "aot_inductor.output_path": os.path.join(folder, "build"),
        "aot_inductor.metadata": dict(metadata),
        "aot_inductor.force_mmap_weights": True,  # otherwise the tables go through the assembler and the linker
        "cpp.dynamic_threads": True,  # the server's thread count, not this process's
        # Told of one thread, Inductor omits `omp single`, and every thread of the server then runs the serial steps.
        "cpp.threads": max(2, torch.get_num_threads()),
    }
    with (
        sizes_from_zero(),
        compile_lock,
        with_fixes(saves_tensors=False),
        torch.no_grad(),
        _keeping_messages(),
        _gathering_in_aten(),
        _weights_on_disk(folder),
    ):
        files = require("torch._inductor:aot_compile")(module, tuple(example), options=options)
    with _files_mapped():
        require("torch._inductor.package:package_aoti")(path, files)


def load_package(path: str) -> Any:
    require("torch._inductor.codecache")  # the loader uses it without importing it
    return require("torch._inductor:aoti_load_package")(path)


def _gathering_in_aten() -> AbstractContextManager[Any]:
    """Inductor's vectorised gather took 140 µs for DLRM's interactions at 256 samples, and ATen's 40 µs."""
    lowerings, gather = require("torch._inductor.lowering:lowerings"), torch.ops.aten.gather.default
    generated, called = lowerings[gather], require("torch._inductor.lowering:fallback_handler")(gather, False)

    def lower(values: Any, *args: Any, **kwargs: Any) -> Any:
        return (called if values.get_device().type == "cpu" else generated)(values, *args, **kwargs)

    return mock.patch.dict(lowerings, {gather: lower})


def _weights_on_disk(folder: str) -> AbstractContextManager[None]:
    """Inductor gathers all weights in a `bytearray` before it writes them. A mapped file can be paged out instead."""

    def buffer(*arguments: Any) -> Any:
        if len(arguments) != 1 or type(arguments[0]) is not int or arguments[0] < _LARGEST_IN_MEMORY:
            return bytearray(*arguments)
        with tempfile.TemporaryFile(dir=folder) as file:
            for start in range(0, arguments[0], _LARGEST_IN_MEMORY):  # a full disk must fail here, not as a signal
                file.write(bytes(min(_LARGEST_IN_MEMORY, arguments[0] - start)))
            file.flush()
            return mmap.mmap(file.fileno(), 0)

    return swapped(require("torch._inductor.codecache"), "bytearray", buffer)


def _files_mapped() -> AbstractContextManager[None]:
    """Archiving would otherwise hold two copies of the library, tables and all, in memory."""

    def write_file(writer: Any, name: str, file_path: str) -> None:
        size = os.path.getsize(file_path)
        data = torch.UntypedStorage.from_file(file_path, False, size) if size else b""
        writer.archive_file.write_record(name, data, size)

    return swapped(require("torch.export.pt2_archive._package:PT2ArchiveWriter"), "write_file", write_file)


def checking_inputs(
    inputs: Sequence[Mapping[str, Any]], conditions: Mapping[Any, str], sources: Mapping[Any, tuple[int, int]]
) -> AbstractContextManager[None]:
    """A stock package trusts its inputs' types, shapes and strides, and reads past the end of one that differs."""
    wrapper = require("torch._inductor.codegen.cpp_wrapper_cpu:CppWrapperCpu")
    bind_sizes = require("torch._inductor.codegen.cpp_wrapper_cpu:CppWrapperCpu.codegen_inputs")
    state, to_cpp = require("torch._inductor.virtualized:V"), require("torch._inductor.codegen.cpp_utils:cexpr")

    def codegen_inputs(self: Any) -> None:
        def check(condition: str, message: str) -> None:
            self.prefix.writeline(f"if (!({condition})) throw std::runtime_error({json.dumps(message)});")

        def check_value(getter: str, kind: str, name: str, expected: str, message: str) -> None:
            self.prefix.writeline(f"{{ {kind} found; AOTI_TORCH_ERROR_CODE_CHECK({getter}({name}, &found));")
            check(f"found == {expected}", message)
            self.prefix.writeline("}")

        graph = state.graph
        tensors = list(zip(graph.graph_inputs.items(), inputs, strict=True))
        for (name, value), described in tensors:
            message = f"{_PREFIX}{described['name']} must be {described['dtype']} of shape {described['shape']}"
            check_value("aoti_torch_get_dtype", "int32_t", name, self.codegen_dtype(value.get_dtype()), message)
            check_value("aoti_torch_get_dim", "int64_t", name, str(len(described["shape"])), message)
            device = f"aoti_torch_device_type_{value.get_device().type}()"
            check_value("aoti_torch_get_device_type", "int32_t", name, device, f"{message} on {value.get_device()}")
            check_value("aoti_torch_is_contiguous", "bool", name, "true", f"{message}, and contiguous")
        bind_sizes(self)
        for (name, value), described in tensors:
            message = f"{_PREFIX}{described['name']} must have shape {described['shape']}"
            for dim, (size, wanted) in enumerate(zip(value.get_size(), described["shape"])):
                expected = wanted if isinstance(wanted, int) else self.codegen_sizevar(size)
                check(f"{name}.sizes()[{dim}] == {expected}", message)
        names = list(graph.graph_inputs)
        sizes = {s: sympy.Symbol(f"{names[i]}.sizes()[{dim}]", integer=True) for s, (i, dim) in sources.items()}
        for test, spelled in conditions.items():
            check(to_cpp(test.xreplace(sizes)), f"{_PREFIX}the program holds only where {spelled}")

    return swapped(wrapper, "codegen_inputs", codegen_inputs)


@contextmanager
def _keeping_messages() -> Iterator[None]:
    """Inductor words a failed assertion as the expression it tested, "Expected u0 <= 0"."""
    lowering, assertion = require("torch._inductor.graph:GraphLowering"), require("torch._inductor.ir:AssertScalar")
    run, create = lowering.run_node, assertion.__init__
    message = None

    def run_node(self: Any, node: torch.fx.Node) -> Any:
        nonlocal message
        # The check is emitted at the assertion, or where the number is read.
        message = _own_message([node, *_assertions_on(node)])
        return run(self, node)

    def init(self: Any, scalar: Any, msg: str) -> None:
        create(self, scalar, f"no error ({message})" if message else msg)

    with swapped(lowering, "run_node", run_node), swapped(assertion, "__init__", init):
        yield
