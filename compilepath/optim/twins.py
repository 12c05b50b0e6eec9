"""Copies of an optimizer for its `step` to run on, with stand-ins for some parameters. Nothing real must change."""

import enum
import numbers
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from compilepath import batches
from compilepath._compat.modules import OPTIMIZER_HOOKS_SUFFIX
from compilepath.optim.symbolic import DESCRIPTIVE, Symbolic, Term, Untraceable
from compilepath.snapshot import RandomState

SWAPPED = ("state", "param_groups", "params")
_IMMUTABLE = (type(None), str, bytes, numbers.Number, enum.Enum, range, type, torch.dtype, torch.device)


class Delegates(Untraceable):
    """Other code does the optimizer's work, and may need autograd's own backward pass."""


def require_own_work(optimizer: Optimizer) -> None:
    holders = (vars(optimizer), *optimizer.param_groups)
    held = [value for holder in holders for key, value in holder.items() if key not in SWAPPED]
    if not all(isinstance(each, Tensor) for each in batches.find(held, (Optimizer, nn.Module), 2)):
        raise Delegates("it holds a module or another optimizer")


def new_twin(
    optimizer: Optimizer, with_gradient: Collection[int], others: Literal["dropped", "kept", "replaced"]
) -> Any:
    """Stand-ins replace the parameters `with_gradient`, by id."""
    copied = _Copier({id(each) for group in optimizer.param_groups for each in group["params"]})
    twin: Any = object.__new__(type(optimizer))
    hooks = {name: each for name, each in vars(optimizer).items() if name.endswith(OPTIMIZER_HOOKS_SUFFIX)}
    vars(twin).update(copied.entries(vars(optimizer), (*SWAPPED, "step", *hooks)), **hooks)
    twin.state, twin.param_groups = defaultdict(dict), []
    twin.state.update(copied({key: each for key, each in optimizer.state.items() if isinstance(key, str)}))
    states = [state for key, state in optimizer.state.items() if isinstance(key, Tensor)]
    wide = {name for state in states for name, each in state.items() if isinstance(each, Tensor) and each.dim()}

    def replaced(parameter: Tensor) -> Symbolic:
        stand_in = Symbolic(parameter, Term("parameter"))
        stand_in.grad = Symbolic(parameter, Term("grad")) if id(parameter) in with_gradient else None
        if state := optimizer.state.get(parameter):
            symbolic = {name: Symbolic(parameter, Term(("state", name))) for name in wide & state.keys()}
            if any(getattr(state[name], "shape", None) != parameter.shape for name in symbolic):
                raise Untraceable("its state has another shape than its parameter")
            twin.state[stand_in] = copied.entries(state, wide) | symbolic
        return stand_in

    for group in optimizer.param_groups:
        parameters: list[Any] = []
        for each in group["params"]:
            if id(each) in with_gradient or others == "replaced":
                parameters.append(replaced(each))
            elif others == "kept":
                parameters.append(each)
                twin.state.update({each: optimizer.state[each]} if each in optimizer.state else {})
        one_by_one = {"foreach": False} if "foreach" in group else {}
        twin.param_groups.append(copied.entries(group, ("params",)) | one_by_one | {"params": parameters})
    return twin


def adopt(optimizer: Optimizer, twin: Any) -> None:
    """Keeps what a step did to the twin, other than to its stand-ins' tensors."""
    for real, own in zip((vars(optimizer), *optimizer.param_groups), (vars(twin), *twin.param_groups)):
        _keep({key: value for key, value in own.items() if key not in (*SWAPPED, "foreach")}, real)
    for key, state in twin.state.items():
        if not isinstance(key, Symbolic):
            optimizer.state[key] = state
        elif plain := {name: value for name, value in state.items() if not isinstance(value, Symbolic)}:
            _keep(plain, optimizer.state[key.parameter])


def _keep(values: dict[Any, Any], real: dict[Any, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, Tensor) and isinstance(real.get(key), Tensor):
            real[key].copy_(value)  # others may hold it
        else:
            real[key] = value


class _Copier:
    """Refuses what a twin's step could change in the original, or would tell its stand-ins from parameters by."""

    def __init__(self, parameters: set[int]) -> None:
        self._parameters = parameters

    def entries(self, values: dict[Any, Any], skipped: Collection[str]) -> dict[Any, Any]:
        return {key: self(each) for key, each in values.items() if key not in skipped}

    def __call__(self, value: Any) -> Any:
        if type(value) is int and value in self._parameters:
            raise Untraceable("it knows parameters by their id()")
        if type(value) is float or isinstance(value, _IMMUTABLE):
            return value
        if isinstance(value, Tensor):
            if value.dim():
                raise Untraceable("it holds tensors outside its state")
            return value.clone()
        if type(value) is dict:
            return {self(key): self(each) for key, each in value.items()}
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(map(self, value))
        if isinstance(value, FunctionType) and not value.__closure__:
            return value
        if isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, ModuleType | None):
            return value
        raise Untraceable(f"it holds a {type(value).__name__}, which its step may change")


class _NoRealTensors(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ != "__get__" and function.__name__ not in DESCRIPTIVE:
            operands = [each for one in args for each in (one if isinstance(one, list | tuple) else (one,))]
            if any(isinstance(each, Tensor) and each.dim() for each in operands):
                raise Untraceable("it uses other tensors than its parameters, their gradients and their state")
        return function(*args, **(kwargs or {}))


@contextmanager
def without_effects() -> Iterator[None]:
    """For a step that is not torch's own, and so may reach beyond its twin."""
    before = RandomState()
    try:
        with _NoRealTensors():
            yield
    finally:
        if has_drawn := not before.is_current():
            before.restore()
    if has_drawn:
        raise Untraceable("it draws random numbers")
