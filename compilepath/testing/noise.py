"""Tells a fault from rounding, by how far eager's own results move when its weights move by a few roundings."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# A difference may be this many times the largest that eager has shown.
_MARGIN = 4
# Without tolerances from the user, a tensor's error must also be small beside what training did to it.
_SHARE_OF_UPDATE = 0.01
_NEGLIGIBLE = 1e-7
_DEFAULT_RTOL, _DEFAULT_ATOL = 1e-3, 1e-4


class TrainingRun(NamedTuple):
    """By name. What training creates, such as a loss or an optimizer's state, has no entry in `before`."""

    before: Mapping[str, Any]
    after: Mapping[str, Any]

    def change(self, name: str) -> Tensor:
        before, after = self.before.get(name), _numbers(self.after[name])
        return after - _numbers(before) if is_inexact(before) and before.shape == after.shape else after


def is_inexact(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_floating_point()


def _numbers(tensor: Any) -> Tensor:
    return tensor.detach().to_dense().to("cpu", torch.float64)


class Precision(TorchFunctionMode):
    """Finds the coarsest type that a model computes in, which under autocast is not that of its weights."""

    epsilon = 0.0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if is_inexact(result):
            self.epsilon = max(self.epsilon, torch.finfo(result.dtype).eps)
        return result


def jitter(parameters: Iterable[Tensor], epsilon: float, seed: int) -> None:
    """Enough to change every later rounding, and in float32 to flip the ReLUs that another order of sums could."""
    size, generator = max(epsilon / 2, min(8 * epsilon, 1e-6)), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in filter(is_inexact, parameters):
            noise = torch.randn(parameter.shape, generator=generator, device="cpu").to(parameter.device)
            parameter.add_(parameter * noise * size)


class _Noise(NamedTuple):
    """How far each element of a tensor moved in the two runs that moved it most."""

    largest: Tensor
    second: Tensor

    def with_run(self, moved: Tensor) -> "_Noise":
        return _Noise(self.largest.maximum(moved), self.second.maximum(self.largest.minimum(moved)))

    def unexplained(self, errors: Tensor) -> Tensor:
        """What is left of the errors, largest first.

        An element's own noise comes off first. But some noise strikes anywhere, as when a ReLU flips. So what moved in
        one run alone excuses an error in any element, as does the largest noise in two more.
        """
        errors = errors - _MARGIN * self.largest
        errors = errors[errors > 0].sort(descending=True).values
        strays = self.largest[self.largest > _MARGIN * self.second].sort(descending=True).values
        excuses = torch.cat([self.largest.max().repeat(2), strays, torch.zeros_like(errors)])
        return (errors - _MARGIN * excuses[: len(errors)]).clamp(min=0)


class Judge:
    """Compares floating-point results with `expected`. It allows for the noise in the jittered runs it has seen."""

    def __init__(self, expected: TrainingRun, rtol: float | None, atol: float | None) -> None:
        self._expected, self._judges_updates = expected, rtol is None and atol is None
        self.rtol, self.atol = _DEFAULT_RTOL if rtol is None else rtol, _DEFAULT_ATOL if atol is None else atol
        self._noise: dict[str, _Noise] = {}

    def observe(self, jittered: TrainingRun, names: Iterable[str]) -> None:
        for name in names:
            if self.can_compare(name, jittered):
                moved = (jittered.change(name) - self._expected.change(name)).abs().nan_to_num(0, 0).flatten()
                self._noise[name] = self._noise_of(name, moved).with_run(moved)

    def _noise_of(self, name: str, like: Tensor) -> _Noise:
        return self._noise.get(name) or _Noise(torch.zeros_like(like), torch.zeros_like(like))

    def can_compare(self, name: str, run: TrainingRun) -> bool:
        ours, theirs = run.after.get(name), self._expected.after.get(name)
        return is_inexact(ours) and is_inexact(theirs) and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)

    def difference(self, name: str, actual: TrainingRun) -> str:
        """Empty if rounding explains it."""
        ours, theirs = (_numbers(run.after[name]).flatten() for run in (actual, self._expected))
        finite = ours.isfinite() & theirs.isfinite()
        if not torch.allclose(ours[~finite], theirs[~finite], equal_nan=True):
            return "They have NaN or infinity in different places."
        if not finite.any():
            return ""
        errors, values = (ours - theirs)[finite].abs(), theirs[finite].abs()
        noise = _Noise(*(each[finite] for each in self._noise_of(name, theirs)))
        # Half-precision results differ by their last bit wherever the order of a sum does.
        rounding = 2 * torch.finfo(actual.after[name].dtype).eps
        if noise.unexplained(errors - self.atol - max(self.rtol, rounding) * values).any():
            return f"They are up to {errors.max():.3g} apart, and eager's own runs {noise.largest.max():.3g}."
        update = self._expected.change(name).flatten()[finite].nan_to_num(0, 0, 0).norm()
        error = noise.unexplained(errors - _NEGLIGIBLE - rounding * values).norm()
        if self._judges_updates and error > _SHARE_OF_UPDATE * update:
            return (
                f"They are {errors.norm():.3g} apart in norm, where training changes it by {update:.3g} "
                f"and eager's own rounding by {noise.largest.norm():.3g}."
            )
        return ""
