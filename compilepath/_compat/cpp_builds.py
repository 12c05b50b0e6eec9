"""Shortens the builds of Inductor's C++ kernels, which are most of a first step on a CPU."""

import functools
import platform
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from compilepath._compat.probe import require

if TYPE_CHECKING:
    _AsyncCompile = Any
else:
    _AsyncCompile = require("torch._inductor.async_compile:AsyncCompile")

_Bindings = require("torch._inductor.codecache:CppPythonBindingsCodeCache")
_compile_threads = require("torch._inductor.async_compile:get_compile_threads")
_pick_instructions = require("torch._inductor.cpu_vec_isa:pick_vec_isa")
_config = require("torch._inductor:config")
require("torch._inductor.codecache:CppPythonBindingsCodeCache.call_entry_function")

_PREFIX = "#include <torch/csrc/inductor/cpp_prefix.h>\n"
_SIGNATURE = re.compile(rf'\s*{re.escape(_PREFIX)}extern "C"\s+void\s+kernel\(')


def without_needless_probes() -> dict[str, Any]:
    """Inductor's settings. Any C++17 compiler has AVX2 and AVX-512, whose trial builds take 3 s each."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return {"cpp.vec_isa_ok": True} if is_x86 and _config.cpp.vec_isa_ok is None else {}


@functools.cache
def start_precompiling_header() -> None:
    """With an empty cache that takes 8 s, in which Inductor can generate its code."""
    if _compile_threads() > 1:
        _pick_instructions()  # two threads must not do this at once
        _AsyncCompile.submit(lambda: _Bindings.load_pybinding([], _PREFIX + 'extern "C" void kernel() {}'))


class _Kernel(NamedTuple):
    argument_types: Sequence[str]
    rest: str  # its source, from its first parameter on


class JoinedCompile(_AsyncCompile):  # type: ignore[misc]
    """Builds a graph's kernels as one library for each thread. Most of a small library's time goes to its headers."""

    def cpp_pybinding(self, argument_types: Sequence[str], source: str) -> Any:
        if signature := _SIGNATURE.match(source):
            return _Kernel(argument_types, source[signature.end() :])
        return super().cpp_pybinding(argument_types, source)  # it has helpers, whose names could clash

    def wait(self, scope: dict[str, Any]) -> None:
        """`scope` holds the generated module's globals."""
        names = [name for name, each in scope.items() if isinstance(each, _Kernel)]
        names.sort(key=lambda name: len(scope[name].rest))  # so that the libraries take equally long
        shares = [names[first :: _compile_threads()] for first in range(min(_compile_threads(), len(names)))]
        builds = [_start_build([scope[name] for name in share]) for share in shares]
        for share, build in zip(shares, builds):
            scope.update((name, _bound(build(), index)) for index, name in enumerate(share))
        super().wait(scope)


def _start_build(kernels: Sequence[_Kernel]) -> Callable[[], Callable[..., None]]:
    """The library's one function takes a kernel's index and the tuple of its arguments."""
    source, cases = _PREFIX, ""
    for index, (types, rest) in enumerate(kernels):
        source += f'extern "C" void kernel_{index}({rest}\n'
        parsed = (f"parse_arg<{each.replace('const ', '')}>(own, {at})" for at, each in enumerate(types))
        cases += f"case {index}: kernel_{index}({', '.join(parsed)}); break;\n"
    # Inductor formats this text once more.
    call = "PyObject* own = PyTuple_GET_ITEM(args, 1); switch (parse_arg<int64_t>(args, 0)) {{" + cases + "}}"
    bindings: Any = type("Bindings", (_Bindings,), {"call_entry_function": call + " Py_RETURN_NONE;"})
    submit = _AsyncCompile.submit if _compile_threads() > 1 else None  # one thread would wait for its own file lock
    return bindings.load_pybinding_async(["int64_t", "PyObject*"], source, submit_fn=submit)


def _bound(library: Callable[..., None], index: int) -> Callable[..., None]:
    return lambda *arguments: library(index, arguments)
