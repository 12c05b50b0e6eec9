"""ATen's pointwise operators as scalar expressions. Each rule takes the operator's arguments in their order."""

import math
from collections.abc import Callable
from typing import Any

from compilepath.dense.attention.expression import Expr, apply, cast, constant, less, negation, where


class Unreadable(Exception):
    """No expression says what this tensor holds, so it must be computed and then read."""


def _of_float(op: str) -> Callable[[Expr], Expr]:
    return lambda x: apply(op, cast(x, "float"))


_exp, _log, _sqrt, _sigmoid, _tanh = map(_of_float, ("exp", "log", "sqrt", "sigmoid", "tanh"))


def _floor(x: Expr) -> Expr:
    return apply("floor", x) if x.kind == "float" else x


def _at_most(a: Expr, b: Expr) -> Expr:
    is_exact = "float" not in (a.kind, b.kind)
    return negation(less(b, a)) if is_exact else where(less(a, b), True, apply("equal", a, b))


def _clamp(x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    x = x if low is None else apply("max", x, low)
    return x if high is None else apply("min", x, high)


def _extreme(op: str) -> Callable[[Expr, Expr], Expr]:
    """Autograd shares the gradient of a tie."""
    return lambda a, b: (
        apply(op, a, b) * 0.5 + apply(op, b, a) * 0.5 if "float" in (a.kind, b.kind) else apply(op, a, b)
    )


def _by_positive(op: str, a: Expr, b: Expr) -> Expr:
    if (a.kind, b.kind) != ("int", "int") or b.bounds.low < 1:
        raise Unreadable
    return apply(op, a, b)


def _divide(a: Expr, b: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode == "trunc" and a.bounds.low < 0:
        raise Unreadable
    return _by_positive("floor_divide", a, b) if rounding_mode else a / b


def _power(x: Expr, exponent: Expr) -> Expr:
    if x.op == "constant" and x.value > 0 and "float" in (x.kind, exponent.kind):
        return _exp(exponent * math.log(x.value))
    if exponent.op != "constant" or exponent.value not in (0.5, 1, 2, 3, 4):
        raise Unreadable
    return _sqrt(x) if exponent.value == 0.5 else math.prod([x] * int(exponent.value), start=constant(1))  # type: ignore[arg-type, return-value]


def _log1p(x: Expr) -> Expr:
    x = cast(x, "float")
    near_zero = _clamp(x, constant(-0.01), constant(0.01))
    return where(less(apply("abs", x), 0.01), near_zero * ((near_zero / 3 - 0.5) * near_zero + 1), _log(x + 1))


def _gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        return x * _sigmoid((x + x * x * x * 0.044715) * (2 * math.sqrt(2 / math.pi)))
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)


def _elu(x: Expr, alpha: Expr, scale: Expr, input_scale: Expr) -> Expr:
    return where(less(0, x), x, (_exp(apply("min", x, 0) * input_scale) - 1) * alpha) * scale


def _softplus(x: Expr, beta: Expr, threshold: Expr) -> Expr:
    return where(less(threshold, x * beta), x, _log1p(_exp(apply("min", x * beta, threshold))) / beta)


def _logical(rule: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *arguments: rule(*(cast(each, "bool") for each in arguments))


def _bitwise(rule: Callable[..., Expr]) -> Callable[..., Expr]:
    def on_bools(*arguments: Expr) -> Expr:
        if any(each.kind != "bool" for each in arguments):
            raise Unreadable
        return rule(*arguments)

    return on_bools


_LOGIC: dict[str, Callable[..., Expr]] = {
    "and": lambda a, b: b if b.equals(0) else where(a, b, False),
    "or": lambda a, b: b if b.equals(1) else where(a, True, b),
    "xor": lambda a, b: where(a, negation(b), b),
    "not": negation,
}

RULES: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha: a + (b if alpha.equals(1) else b * alpha),
    "sub": lambda a, b, alpha: a - b * alpha,
    "rsub": lambda a, b, alpha: b - a * alpha,
    "mul": lambda a, b: a * b,
    "div": _divide,
    "floor_divide": lambda a, b: _by_positive("floor_divide", a, b),
    "remainder": lambda a, b: _by_positive("remainder", a, b),
    "neg": lambda x: -x,
    "abs": lambda x: apply("abs", x),
    "sign": lambda x: where(less(0, x), 1, where(less(x, 0), -1, 0)),
    "reciprocal": lambda x: constant(1.0) / x,
    "pow": _power,
    "sqrt": _sqrt,
    "rsqrt": lambda x: constant(1.0) / _sqrt(x),
    "exp": _exp,
    "log": _log,
    "log1p": _log1p,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "minimum": _extreme("min"),
    "maximum": _extreme("max"),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "relu": lambda x: apply("max", 0, x),
    "leaky_relu": lambda x, slope: where(less(0, x), x, x * slope),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "tanh": _tanh,
    "gelu": _gelu,
    "elu": _elu,
    "softplus": _softplus,
    "lt": less,
    "gt": lambda a, b: less(b, a),
    "le": _at_most,
    "ge": lambda a, b: _at_most(b, a),
    "eq": lambda a, b: apply("equal", a, b),
    "ne": lambda a, b: negation(apply("equal", a, b)),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, cast(value, x.kind), x),
    "fill": lambda x, value: value,
    "detach": lambda x: apply("detach", x) if x.kind == "float" else x,
    **{f"logical_{name}": _logical(rule) for name, rule in _LOGIC.items()},
    **{f"bitwise_{name}": _bitwise(rule) for name, rule in _LOGIC.items()},
}
