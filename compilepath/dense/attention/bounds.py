"""Interval arithmetic for the operations of a score program."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Bounds(NamedTuple):
    low: float
    high: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)


ANY_FLOAT = Bounds(-math.inf, math.inf)  # these bounds alone allow NaN
ANY_INT = Bounds(-(2**63), 2**63 - 1)
ANY_BOOL = Bounds(0, 1)

_RISING: dict[str, Callable[..., float]] = {
    "min": min,
    "max": max,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "erf": math.erf,
    "tanh": math.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "floor": np.floor,
    "to_float": float,
    "detach": lambda x: x,
}


def product(left: Bounds, right: Bounds) -> Bounds:
    return _spanning([a * b for a in left for b in right])


def bounds_of(op: str, kind: str, *arguments: Bounds) -> Bounds:
    if kind == "bool":
        return ANY_BOOL
    if op == "where":
        return _spanning([*arguments[1], *arguments[2]])
    if ANY_FLOAT in arguments:
        return ANY_FLOAT if kind == "float" else ANY_INT
    with np.errstate(all="ignore"):
        found = _exact(op, *arguments)
        return Bounds(*(float(np.float32(each)) for each in found)) if kind == "float" else found


def _exact(op: str, first: Bounds, second: Bounds = ANY_FLOAT) -> Bounds:
    if op in _RISING:
        given = (first, second) if op in ("min", "max") else (first,)
        return _spanning([_RISING[op](*ends) for ends in zip(*given)])
    if op == "abs":
        return Bounds(max(first.low, -first.high, 0), max(-first.low, first.high))
    if op == "add":
        return _spanning([a + b for a in first for b in second])
    if op == "mul":
        may_be_nan = any(_holds_zero(a) and not b.is_finite for a, b in ((first, second), (second, first)))
        return ANY_FLOAT if may_be_nan else product(first, second)
    if op == "div":
        return ANY_FLOAT if _holds_zero(second) else _spanning([a / b for a in first for b in second])
    if op == "floor_divide":
        return _spanning([a // b for a in first for b in second]) if second.low > 0 else ANY_INT
    if op == "to_int":
        return Bounds(*map(int, first)) if ANY_INT.low < first.low <= first.high < ANY_INT.high else ANY_INT
    if op == "remainder":
        return Bounds(0, second.high - 1) if second.low > 0 else ANY_INT
    raise AssertionError(f"no bounds for {op}")


def _holds_zero(bounds: Bounds) -> bool:
    return bounds.low <= 0 <= bounds.high


def _spanning(ends: list[float]) -> Bounds:
    return ANY_FLOAT if any(end != end for end in ends) else Bounds(min(ends), max(ends))
