"""Tries the C++ compiler on what our kernels and Inductor's need."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Iterator

from compilepath.doctor.diagnosis import Diagnosis, Level
from compilepath.errors import KernelBuildError, SlowPathWarning
from compilepath.kernels.cpp import build

_PYTHON = "python{}.{}".format(*sys.version_info)
_INSTALLERS = {
    "apt-get": {"compiler": "g++", "openmp": "libomp-dev", "python": f"{_PYTHON}-dev"},
    "dnf": {"compiler": "gcc-c++", "openmp": "libomp-devel", "python": f"{_PYTHON}-devel"},
}


def diagnose() -> Iterator[Diagnosis]:
    try:
        compiler = build.find_compiler()
    except KernelBuildError:
        yield _missing_compiler()
        return
    finding = _compiler(compiler)
    yield finding
    if finding.level is not Level.PROBLEM:
        yield _cache()


def _install(what: str) -> tuple[str, ...]:
    if sys.platform == "darwin":
        return ("brew install libomp" if what == "openmp" else "xcode-select --install",)
    installer = next(filter(shutil.which, _INSTALLERS), "apt-get")
    return (f"sudo {installer} install {_INSTALLERS[installer][what]}",)


def _missing_compiler() -> Diagnosis:
    chosen = os.environ.get("CXX")
    if chosen:
        fix = ("unset CXX", *(() if shutil.which("g++") else _install("compiler")))
        return Diagnosis(Level.PROBLEM, "C++", f"no compiler: CXX is {chosen!r}, which is not a program", fix)
    if other := shutil.which("c++") or shutil.which("clang++"):
        fix = (f"export CXX={shlex.quote(other)}",)
        return Diagnosis(Level.PROBLEM, "C++", "no g++, and another compiler is used only if CXX names it", fix)
    return Diagnosis(Level.PROBLEM, "C++", "no compiler is installed", _install("compiler"))


def _compiler(compiler: str) -> Diagnosis:
    def complaint(header: str, *flags: str) -> str | None:
        command = [compiler, *flags, "-E", "-x", "c++", "-", "-o", os.devnull]
        try:
            result = subprocess.run(command, input=f"#include <{header}>\n", capture_output=True, text=True)
        except OSError as error:
            return str(error)
        return (result.stderr.strip().splitlines() or ["it failed"])[0] if result.returncode else None

    if error := complaint("cstdint", "-std=c++20"):
        text = f"{compiler} does not compile C++20, as g++ does from release 10 ({error})"
        return Diagnosis(Level.PROBLEM, "C++", text, (*_install("compiler"), "unset CXX"))
    folders = (sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix"))
    if complaint("Python.h", *(f"-I{folder}" for folder in folders)):
        return Diagnosis(
            Level.PROBLEM, "C++", "Python's headers are missing, and Inductor needs them", _install("python")
        )
    if complaint("omp.h", "-fopenmp"):
        level = Level.WARNING if sys.platform == "darwin" else Level.PROBLEM
        return Diagnosis(
            level, "C++", f"{compiler} has no OpenMP, which Inductor needs for threads", _install("openmp")
        )
    version = subprocess.run([compiler, "--version"], capture_output=True, text=True).stdout.partition("\n")[0]
    return Diagnosis(Level.OK, "C++", f"{version}, with OpenMP and Python's headers")


def _cache() -> Diagnosis:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SlowPathWarning)
        try:
            build.load('extern "C" long ready() { return 1; }')
        except KernelBuildError as error:
            return Diagnosis(Level.PROBLEM, "kernels", str(error))
    if caught:
        return Diagnosis(Level.WARNING, "kernels", " ".join(str(each.message) for each in caught))
    return Diagnosis(Level.OK, "kernels", f"build, load and are kept in {build.cache_folder()}")
