"""Builds a kernel on first use and keeps it in a cache that processes share."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from compilepath.errors import KernelBuildError, warn_slow

code_log = logging.getLogger("compilepath.code")

_TEMPLATES = Path(__file__).parent
_DIGEST_BYTES = 32
_FLAGS = ("-O3", "-std=c++17", "-shared", "-fPIC", "-fno-math-errno", "-fno-exceptions", "-fno-strict-aliasing")
INSTALL_HINT = (
    "Install one: `apt-get install g++` (Debian, Ubuntu), `dnf install gcc-c++` (Fedora), "
    "`conda install -c conda-forge gxx`, or `xcode-select --install` (macOS). CXX names another compiler."
)
# Matches the warnings about this machine. Each comes once in a process, so whoever hushes others must let it through.
SETUP_WARNINGS = "compilepath: .* (is not writable|has no OpenMP), so"
# `functools.cache` lets two threads each make a private folder, and the one it drops is deleted under its compiler.
_building = threading.RLock()


def find_compiler() -> str:
    """The one that Inductor uses. Accepting any other would only put off the failure."""
    name = os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    if path := shutil.which(name):
        return path
    raise KernelBuildError(f"compilepath needs a C++ compiler and found no {name}. {INSTALL_HINT}")


def cache_folder() -> Path:
    if chosen := os.environ.get("COMPILEPATH_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "compilepath"


def render(templates: Sequence[str | Path], constants: Mapping[str, int | str]) -> str:
    defines = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    return defines + "\n".join((_TEMPLATES / name).read_text() for name in ("common.h", *templates))


def load(source: str) -> ctypes.CDLL:
    code_log.debug("C++ kernel:\n%s", source)
    with _building:
        path = _built(source)
    try:
        return ctypes.CDLL(str(path.absolute()))
    except OSError as error:
        raise KernelBuildError(
            f"a kernel was built but does not load: {error}. If that folder is mounted noexec, "
            "set COMPILEPATH_CACHE_DIR to one that is not."
        ) from error


def entry_point(library: ctypes.CDLL, name: str, arguments: int) -> Callable[..., int]:
    """Every kernel takes integers and addresses alone, and returns a status."""
    function = getattr(library, name)
    function.argtypes = [ctypes.c_int64] * arguments
    function.restype = ctypes.c_int64
    return function


def _built(source: str) -> Path:
    compiler = find_compiler()
    flags, target = _toolchain(compiler)
    key = hashlib.sha256("\0".join([source, target, *flags]).encode()).digest()
    path = cache_folder() / f"{key.hex()[:32]}.so"
    if not _is_whole(path, key):  # asked first, so that a filled cache may be read-only
        path = _usable_cache() / path.name
        if not _is_whole(path, key):
            _build(compiler, flags, source, path, key)
    return path


@functools.cache
def _toolchain(compiler: str) -> tuple[tuple[str, ...], str]:
    """The flags that work, and the compiler's macros under them.

    The macros name the compiler's version and this CPU's instructions, so unlike machines can share a cache.
    """
    native = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    for extra in ((native, "-fopenmp"), ("-fopenmp",), (native,), ()):
        probe = subprocess.run([compiler, *extra, "-x", "c++", "-dM", "-E", os.devnull], capture_output=True, text=True)
        if probe.returncode == 0:
            if "-fopenmp" not in extra:
                warn_slow(f"{compiler} has no OpenMP, so table kernels run on one thread.", always=True)
            return (*_FLAGS, *extra), sys.platform + "\n".join(sorted(probe.stdout.splitlines()))
    raise KernelBuildError(f"{compiler} is not a working C++ compiler: {probe.stderr.strip()}\n{INSTALL_HINT}")


def _usable_cache() -> Path:
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except OSError:
        pass
    return Path(_private_folder(folder).name)


@functools.cache
def _private_folder(instead_of: Path) -> "tempfile.TemporaryDirectory[str]":
    message = f"{instead_of} is not writable, so every run builds its kernels again. Set COMPILEPATH_CACHE_DIR."
    warn_slow(message, always=True)
    return tempfile.TemporaryDirectory(prefix="compilepath-")


def _is_whole(path: Path, key: bytes) -> bool:
    # Loading a truncated library kills the process, so each one ends in a digest of its key and contents.
    try:
        contents = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(key + contents[:-_DIGEST_BYTES]).digest() == contents[-_DIGEST_BYTES:]


def _build(compiler: str, flags: tuple[str, ...], source: str, path: Path, key: bytes) -> None:
    # Built aside and renamed: processes that race each install a whole file, and none waits on a lock.
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        built = Path(scratch) / path.name
        command = [compiler, *flags, "-x", "c++", "-", "-o", str(built)]
        result = subprocess.run(command, input=source, capture_output=True, text=True)
        if result.returncode:
            raise KernelBuildError(f"{' '.join(command)} failed:\n{result.stderr}")
        digest = hashlib.sha256(key + built.read_bytes()).digest()
        with built.open("ab") as library:
            library.write(digest)
        if not _is_whole(path, key):  # on NFS, replacing a library kills the hosts that have loaded it
            os.replace(built, path)
