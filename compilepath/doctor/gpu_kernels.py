"""Runs the check that a step makes when it first uses a table kernel on a GPU."""

from collections.abc import Iterator

import torch

from compilepath.doctor.diagnosis import Diagnosis, Level, pip
from compilepath.doctor.stack import SoftwareStack
from compilepath.kernels.storage import INT4, Storage
from compilepath.kernels.variant import Action, Decay, Options, Pooling, Variant

# Every kernel, action, type and option occurs at least once. A step checks the very variants that it uses.
_VARIANTS = (
    Variant(Action.POOL, torch.float32, 64, Pooling.MEAN, torch.int64, weighted=False, variable=True),
    Variant(Action.WEIGHT_GRADIENT, torch.float32, 64, Pooling.SUM, torch.int64, weighted=True, variable=True),
    Variant(Action.SGD, torch.float16, 64, Pooling.SUM, torch.int32, weighted=False, variable=False, flat=True),
    Variant(Action.ADAGRAD, torch.bfloat16, 64, Pooling.MEAN, torch.int64, False, False, long_keys=True),
    Variant(Action.ROWWISE_ADAGRAD, torch.float32, 64, Pooling.SUM, torch.int64, True, True, masked=True),
    Variant(Action.SPARSE_ADAM, torch.float32, 64, Pooling.SUM, torch.int64, False, False, scaled=True),
    Variant(Action.POOL, torch.float32, 64, Pooling.SUM, torch.int32, False, False, storage=Storage(INT4, 48)),
    Variant(Action.PARTIAL_ROWWISE_ADAM, torch.float16, 64, Pooling.SUM, torch.int64, False, False)._replace(
        output_type=torch.float32, state_type=torch.float32, options=Options(stochastic=True, decay=Decay.DECOUPLED)
    ),
    Variant(Action.SQUARED_NORM, torch.float32, 64, Pooling.SUM, torch.int64, weighted=False, variable=False),
)


def diagnose(stack: SoftwareStack) -> Iterator[Diagnosis]:
    """GPUs of one model run the same code, so the first of each is tried."""
    if stack.triton is not None:
        for name in dict.fromkeys(stack.gpus):
            yield examine_device(name, torch.device("cuda", stack.gpus.index(name)))


def examine_device(name: str, device: torch.device) -> Diagnosis:
    try:
        mismatches = _mismatches(device)
    except (ImportError, RuntimeError) as error:  # a Triton that does not load, or a GPU that is full or lost
        cause = str(error).partition("\n")[0]
        return Diagnosis(
            Level.PROBLEM, "Triton", f"the table kernels could not be tried on {name}: {cause}", ("nvidia-smi",)
        )
    if not mismatches:
        return Diagnosis(Level.OK, "Triton", f"the table kernels agree with torch's operators on {name}")
    others = f", and {len(mismatches) - 1} more fail" if len(mismatches) > 1 else ""
    text = f"on {name}, {mismatches[0]}{others}. Training would be slow. Get the Triton that torch asks for:"
    return Diagnosis(Level.PROBLEM, "Triton", text, (pip("install", f"torch=={torch.__version__.partition('+')[0]}"),))


def _mismatches(device: torch.device) -> list[str]:
    from compilepath.embedding.launch.triton import checked, trial, tuning
    from compilepath.kernels.triton.tiles import Build, untuned

    of_check = trial.CheckVariant(torch.int64, variable=True, aligned=True, padded=True)
    mismatches = {checked.describe(of_check): trial.mismatch_of_check(of_check, device)}
    for variant in _VARIANTS:
        build = Build(variant, tuning.stored_tile(variant, device) or untuned(variant).tile)
        mismatches[checked.describe(variant)] = trial.mismatch_of(build, device)
    return [f"{kernel} {mismatch}" for kernel, mismatch in mismatches.items() if mismatch]
