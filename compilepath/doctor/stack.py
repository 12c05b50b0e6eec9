"""Finds out which libraries are installed, whether they load, and what GPU they see."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import torch

# In a process of its own, because a library built for another torch may crash rather than raise.
_TRY_IMPORTS = """
import importlib, sys
for name in sys.argv[1:]:
    print("importing", name, flush=True)
    try:
        importlib.import_module(name)
    except Exception as error:
        while error.__cause__:
            error = error.__cause__
        print("failed", type(error).__name__ + ":", *str(error).split(), flush=True)
        sys.exit(1)
"""
_DEEPEST = {"torchrec": "torchrec.models"}  # which needs packages that `import torchrec` does not


@dataclass(frozen=True)
class SoftwareStack:
    torch: str
    torch_cuda: str | None = None  # the CUDA release that torch was built for
    fbgemm_packages: dict[str, str] = field(default_factory=dict)  # versions by name; they all share one folder
    fbgemm: str | None = None  # the version in that folder
    fbgemm_for_cuda: bool = False
    torchrec: str | None = None
    triton: str | None = None
    import_errors: dict[str, str] = field(default_factory=dict)  # by module
    has_driver: bool = False
    gpus: tuple[str, ...] = ()  # those that torch can use
    has_entry_point: bool = True


def examine() -> SoftwareStack:
    present = [name for name in ("fbgemm_gpu", "torchrec") if importlib.util.find_spec(name)]
    versions = {re.sub(r"[-_.]+", "-", each.name or "").lower(): each.version for each in metadata.distributions()}
    packages = {name: versions[name] for name in versions if name.startswith("fbgemm-gpu") and "genai" not in name}
    fbgemm, for_cuda = _fbgemm_build(packages) if "fbgemm_gpu" in present else (None, False)
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return SoftwareStack(
        torch=str(torch.__version__),
        torch_cuda=torch.version.cuda,
        fbgemm_packages=packages,
        fbgemm=fbgemm,
        fbgemm_for_cuda=for_cuda,
        torchrec=versions.get("torchrec", "(unknown version)") if "torchrec" in present else None,
        triton=versions.get("triton", "(unknown version)") if importlib.util.find_spec("triton") else None,
        import_errors=_import_errors([_DEEPEST.get(name, name) for name in present]),
        has_driver=bool(gpus) or _has_driver(),
        gpus=tuple(torch.cuda.get_device_name(index) for index in gpus),
        has_entry_point=bool(metadata.entry_points(group="torch_dynamo_backends", name="compilepath")),
    )


def _fbgemm_build(packages: dict[str, str]) -> tuple[str, bool]:
    """A package's name is only a last resort: PyTorch's own index calls the CPU build `fbgemm-gpu` too."""
    spec = importlib.util.find_spec("fbgemm_gpu")
    folder = Path(spec.origin).parent if spec and spec.origin else Path()
    try:
        build = json.loads((folder / "docs" / "target.default.json.py").read_text())
        return build["version"], build["variant"] == "cuda"
    except (OSError, ValueError, KeyError):
        name, version = next(iter(packages.items()), ("cpu", "(unknown version)"))
        return version, "cpu" not in name + version


def _import_errors(modules: list[str]) -> dict[str, str]:
    """Stops at the first failure, as each module needs the one before."""
    if not modules:
        return {}
    result = subprocess.run([sys.executable, "-c", _TRY_IMPORTS, *modules], capture_output=True, text=True)
    if result.returncode == 0:
        return {}
    module = (re.findall(r"^importing (\w+)", result.stdout, re.MULTILINE) or modules[:1])[-1]
    error = re.search(r"^failed (.*)$", result.stdout, re.MULTILINE)
    return {module: error[1] if error else f"importing it crashes Python (status {result.returncode})"}


def _has_driver() -> bool:
    tool = shutil.which("nvidia-smi")
    return tool is not None and subprocess.run([tool, "-L"], capture_output=True).returncode == 0
