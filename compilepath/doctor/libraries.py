"""Judges whether torch, FBGEMM, TorchRec and the GPU fit one another."""

import re
from collections.abc import Iterator

from compilepath.doctor.diagnosis import Diagnosis, Level, pip
from compilepath.doctor.stack import SoftwareStack

OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 14)
_RECOMMENDED_TORCH = "torch==2.13.0"
_TORCHREC_NEEDS = ("tensordict", "torchmetrics", "tqdm", "pyre-extensions", "iopath")


def diagnose(stack: SoftwareStack, needs_fbgemm: bool = False) -> Iterator[Diagnosis]:
    yield _torch(stack)
    yield _fbgemm(stack, needs_fbgemm or stack.torchrec is not None)
    yield _torchrec(stack)
    yield _gpu(stack)
    if not stack.has_entry_point:
        text = 'compilepath is not installed, so torch cannot find backend="compilepath". In the checkout:'
        yield Diagnosis(Level.WARNING, "backend", text, (pip("install", "--editable", "."),))


def _release(version: str) -> tuple[int, int] | None:
    """None for a nightly build, which is numbered by date, or one from source."""
    match = re.match(r"(\d{1,2})\.(\d+)\.", version)
    return (int(match[1]), int(match[2])) if match else None


def _partner(stack: SoftwareStack) -> tuple[int, int]:
    """The release of FBGEMM and TorchRec that goes with this torch: 1.6 with 2.11, and in step from there."""
    return 1, max(_release(stack.torch) or NEWEST_TORCH, OLDEST_TORCH)[1] - 5


def _matching(package: str, stack: SoftwareStack) -> str:
    return "{}=={}.{}.*".format(package, *_partner(stack))


def _is_mismatched(version: str, stack: SoftwareStack) -> bool:
    return _release(version) not in (None, _partner(stack))


def _torch(stack: SoftwareStack) -> Diagnosis:
    text = f"{stack.torch}, built for {f'CUDA {stack.torch_cuda}' if stack.torch_cuda else 'the CPU'}"
    release, fix = _release(stack.torch) or NEWEST_TORCH, (pip("install", _RECOMMENDED_TORCH),)
    if release < OLDEST_TORCH:
        return Diagnosis(Level.PROBLEM, "torch", "{}, is older than {}.{}".format(text, *OLDEST_TORCH), fix)
    if release > NEWEST_TORCH:
        return Diagnosis(Level.WARNING, "torch", f"{text}, is newer than any release compilepath was run on", fix)
    return Diagnosis(Level.OK, "torch", text)


def _fbgemm(stack: SoftwareStack, needed: bool) -> Diagnosis:
    on_gpu = stack.has_driver and stack.torch_cuda is not None
    install = pip("install", _matching("fbgemm-gpu" if on_gpu else "fbgemm-gpu-cpu", stack))
    # The builds overwrite one another's files, so all must go before one is installed.
    fix = (pip("uninstall", "--yes", *stack.fbgemm_packages), install) if stack.fbgemm_packages else (install,)
    if stack.fbgemm is None:
        if needed:
            return Diagnosis(Level.PROBLEM, "FBGEMM", "is not installed, and TorchRec and the demo need it", fix)
        return Diagnosis(Level.OK, "FBGEMM", "is not installed; torch.nn's tables work without it. To add it:", fix)

    error, causes = stack.import_errors.get("fbgemm_gpu"), []
    if stack.fbgemm_for_cuda and error and not on_gpu:
        causes.append("torch is built for the CPU alone" if stack.has_driver else "there is no NVIDIA driver")
    if _is_mismatched(stack.fbgemm, stack):
        causes.append("it was built for another torch: {} needs FBGEMM {}.{}".format(stack.torch, *_partner(stack)))
    if len(stack.fbgemm_packages) > 1:
        causes.append(f"{' and '.join(stack.fbgemm_packages)} are both installed, over each other")
    text = f"{stack.fbgemm}, the {'CUDA' if stack.fbgemm_for_cuda else 'CPU'} build"
    if error:
        because = f", because {', and '.join(causes)}" if causes else ""
        return Diagnosis(Level.PROBLEM, "FBGEMM", f"{text}, does not load{because} ({error})", fix)
    if stack.gpus and not stack.fbgemm_for_cuda:
        causes.append("it cannot use the GPU")
    if causes:
        return Diagnosis(Level.WARNING, "FBGEMM", f"{text}, loads, but {', and '.join(causes)}", fix)
    return Diagnosis(Level.OK, "FBGEMM", text)


def _torchrec(stack: SoftwareStack) -> Diagnosis:
    # With its dependencies, TorchRec would bring the newest CUDA build of FBGEMM.
    fix = (pip("install", "--no-deps", _matching("torchrec", stack)), pip("install", *_TORCHREC_NEEDS))
    if stack.torchrec is None:
        return Diagnosis(Level.OK, "TorchRec", "is not installed, and is optional. To add it:", fix)
    error = stack.import_errors.get("torchrec")
    if _is_mismatched(stack.torchrec, stack):
        text = "{} goes with another torch: {} needs TorchRec {}.{}".format(
            stack.torchrec, stack.torch, *_partner(stack)
        )
        return Diagnosis(Level.PROBLEM if error else Level.WARNING, "TorchRec", text, fix)
    if stack.fbgemm is None or "fbgemm_gpu" in stack.import_errors:
        return Diagnosis(Level.WARNING, "TorchRec", f"{stack.torchrec} cannot load until FBGEMM does")
    if error:
        return Diagnosis(Level.PROBLEM, "TorchRec", f"{stack.torchrec} does not load ({error})", fix)
    return Diagnosis(Level.OK, "TorchRec", stack.torchrec)


def _gpu(stack: SoftwareStack) -> Diagnosis:
    if not stack.has_driver:
        return Diagnosis(Level.OK, "GPU", "no NVIDIA driver; training runs on the CPU")
    if stack.torch_cuda is None:
        fix = (pip("uninstall", "--yes", "torch"), pip("install", f"torch=={stack.torch.partition('+')[0]}"))
        return Diagnosis(Level.WARNING, "GPU", "there is an NVIDIA driver, but torch is built for the CPU alone", fix)
    if not stack.gpus:
        text = f"torch sees none: the driver is too old for CUDA {stack.torch_cuda}, or CUDA_VISIBLE_DEVICES hides them"
        return Diagnosis(Level.WARNING, "GPU", text, ("nvidia-smi",))
    names = ", ".join(stack.gpus)
    if stack.triton is None:
        return Diagnosis(Level.WARNING, "GPU", f"{names}: training there needs Triton", (pip("install", "triton"),))
    return Diagnosis(Level.OK, "GPU", f"{names}, with Triton {stack.triton}")
