"""`python -m compilepath doctor`, and the demo on a broken stack."""

import json
import os
import sys
from dataclasses import replace

import pytest
import torch

from compilepath import doctor
from compilepath.__main__ import main
from compilepath.doctor import gpu_kernels, libraries, toolchain
from compilepath.doctor.diagnosis import Diagnosis, Level
from compilepath.doctor.stack import SoftwareStack, examine

VALID = SoftwareStack("2.13.0+cpu", fbgemm_packages={"fbgemm-gpu-cpu": "1.8.0"}, fbgemm="1.8.0", torchrec="1.8.0")
CUDA_BUILD = {"fbgemm_packages": {"fbgemm-gpu": "1.8.0"}, "fbgemm_for_cuda": True}
ON_GPU = {"torch_cuda": "13.0", "has_driver": True, "gpus": ("H100",), "triton": "3.7.0"}
BROKEN = {"import_errors": {"fbgemm_gpu": "OSError: no"}}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        CUDA_BUILD | ON_GPU,
        {"torch": "2.11.0", "fbgemm": "1.6.0", "torchrec": "1.6.1"},
        {"torch": "2.14.1+cu130", "torch_cuda": "13.0", "fbgemm": "1.9.0", "torchrec": "1.9.2"},
        {"fbgemm": "2026.3.1", "torchrec": "2026.3.1"},
        {"fbgemm": None, "fbgemm_packages": {}, "torchrec": None},
    ],
)
def test_a_sound_stack_raises_no_alarm(changes):
    assert {finding.level for finding in libraries.diagnose(replace(VALID, **changes))} == {Level.OK}


FAULTS = {
    "is no NVIDIA driver": (
        CUDA_BUILD | BROKEN,
        Level.PROBLEM,
        "uninstall --yes fbgemm-gpu\n",
        "fbgemm-gpu-cpu==1.8.*",
    ),
    "CPU alone (OSError": (CUDA_BUILD | BROKEN | {"has_driver": True}, Level.PROBLEM, "fbgemm-gpu-cpu==1.8.*"),
    "built for another torch": ({"torch": "2.11.0"} | BROKEN, Level.PROBLEM, "fbgemm-gpu-cpu==1.6.*"),
    "2.14.1 needs FBGEMM 1.9": (CUDA_BUILD | ON_GPU | {"torch": "2.14.1"}, Level.WARNING, "fbgemm-gpu==1.9.*"),
    "both installed": (
        {"fbgemm_packages": {"fbgemm-gpu-cpu": "1.8.0", "fbgemm-gpu": "1.9.0"}},
        Level.WARNING,
        "uninstall --yes fbgemm-gpu-cpu fbgemm-gpu\n",
    ),
    "TorchRec and the demo need it": ({"fbgemm": None}, Level.PROBLEM, "install 'fbgemm-gpu-cpu==1.8.*'"),
    "cannot use the GPU": (ON_GPU, Level.WARNING, "fbgemm-gpu==1.8.*"),
    "needs TorchRec 1.8": ({"torchrec": "1.9.2"}, Level.WARNING, "--no-deps 'torchrec==1.8.*'"),
    "tensordict": ({"import_errors": {"torchrec": "No module named tensordict"}}, Level.PROBLEM, "install tensordict"),
    "older than 2.11": ({"torch": "2.9.1"}, Level.PROBLEM, "torch==2.13.0"),
    "newer than any": ({"torch": "2.15.0a0+git1"}, Level.WARNING, "torch==2.13.0"),
    "driver, but torch": ({"has_driver": True}, Level.WARNING, "install torch==2.13.0\n"),
    "too old for CUDA 13.0": (ON_GPU | {"gpus": ()}, Level.WARNING, "nvidia-smi"),
    "needs Triton": (ON_GPU | {"triton": None}, Level.WARNING, "install triton"),
    'backend="compilepath"': ({"has_entry_point": False}, Level.WARNING, "--editable"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_named_with_the_command_that_mends_it(cause):
    changes, level, *commands = FAULTS[cause]
    (finding,) = (each for each in libraries.diagnose(replace(VALID, **changes)) if cause in each.text)
    assert finding.level is level
    assert all(command in "\n".join(finding.commands) + "\n" for command in commands)


def test_this_installation_is_sound(capsys):
    assert main(["doctor"]) == 0
    assert torch.__version__ in capsys.readouterr().out


def test_the_table_kernels_are_tried_on_each_model_of_gpu(monkeypatch, capsys):
    stack = replace(VALID, **CUDA_BUILD | ON_GPU | {"gpus": ("H100", "H100", "A100")})
    monkeypatch.setattr(doctor, "examine", lambda: stack)
    monkeypatch.setattr(gpu_kernels, "examine_device", lambda *gpu: Diagnosis(Level.PROBLEM, "Triton", str(gpu[1])))
    assert main(["doctor"]) == 1
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines() if "cuda:" in line] == [
        "cuda:0",
        "cuda:2",
    ]
    assert not list(gpu_kernels.diagnose(replace(stack, triton=None)))


@pytest.fixture
def install_fbgemm(tmp_path, monkeypatch):
    """Puts a package that fails as FBGEMM does ahead of the real one."""

    def install(code, version, variant):
        (tmp_path / "fbgemm_gpu" / "docs").mkdir(parents=True)
        (tmp_path / "fbgemm_gpu" / "__init__.py").write_text(code)
        description = json.dumps({"version": version, "variant": variant})
        (tmp_path / "fbgemm_gpu" / "docs" / "target.default.json.py").write_text(description)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.delitem(sys.modules, "fbgemm_gpu", raising=False)

    return install


def test_the_demo_explains_a_library_that_does_not_load(install_fbgemm, capsys):
    install_fbgemm("raise OSError('Could not load') from OSError('undefined symbol: _ZN3c10')", "1.2.0", "cpu")
    with pytest.raises(SystemExit, match="1"):
        main(["demo"])
    message = capsys.readouterr().err
    assert all(part in message for part in ("built for another torch", "undefined symbol", "pip install 'fbgemm-gpu"))


def test_a_library_that_kills_its_process_is_survived(install_fbgemm):
    install_fbgemm("import os; os._exit(139)", "1.8.0", "cuda")
    stack = examine()
    assert stack.fbgemm_for_cuda and "crashes" in stack.import_errors["fbgemm_gpu"]


def test_the_demo_asks_for_fbgemm(monkeypatch):
    monkeypatch.setattr(doctor, "examine", lambda: SoftwareStack("2.13.0"))
    (obstacle,) = doctor.obstacles_to_demo()
    assert "fbgemm-gpu-cpu==1.8.*" in str(obstacle)


def test_no_compiler(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(doctor, "examine", lambda: VALID)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    assert main(["doctor"]) == 1
    assert "apt-get install g++" in capsys.readouterr().out
    monkeypatch.setenv("CXX", "no-such-compiler")
    (finding,) = toolchain.diagnose()
    assert "no-such-compiler" in finding.text and "unset CXX" in finding.commands


@pytest.mark.parametrize(("lacks", "cause"), [("c++20", "C++20"), ("Python.h", "headers"), ("omp.h", "OpenMP")])
def test_a_compiler_that_lacks_something(lacks, cause, monkeypatch, tmp_path):
    compiler = tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\ncase "$* $(cat)" in *{lacks}*) exit 1;; esac\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    finding = next(toolchain.diagnose())
    assert finding.level is not Level.OK and cause in finding.text and "install" in finding.commands[0]
