"""Stands in for a parameter, its gradient or its state, and notes the arithmetic that an optimizer does with it."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

DESCRIPTIVE = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "layout", "is_sparse", "is_complex"}
DESCRIPTIVE |= {"is_floating_point", "is_cuda", "is_cpu", "requires_grad"}


class Untraceable(Exception):
    """The message says what the optimizer did."""


class Term(NamedTuple):
    """One operation on terms and floats, or with a name in place of the operation, an input."""

    operation: Any
    operands: tuple[Any, ...] = ()


def filled(like: Any, number: Any) -> Any:
    return torch.ones_like(like) * number


class Symbolic:
    """Its elements are all treated alike. An operation in place gives it a new term."""

    grad: "Symbolic | None" = None
    fill: float | None = None  # if it began as a constant, as new state does

    def __init__(self, parameter: Tensor, term: Term) -> None:
        self.parameter, self.term, self.first_term = parameter, term, term

    @property
    def data(self) -> "Symbolic":
        return self

    @data.setter
    def data(self, other: "Symbolic") -> None:
        self.term = self._operand(other)

    def __getattr__(self, name: str) -> Any:
        if name in DESCRIPTIVE:
            return getattr(self.parameter, name)
        if not hasattr(Tensor, name):
            return getattr(self.parameter, name)  # the user's own note on it
        if not callable(getattr(Tensor, name)):
            raise Untraceable(f"it reads a tensor's {name}")
        return lambda *args, **kwargs: _call(name, self, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in DESCRIPTIVE:
            return function(args[0].parameter, *args[1:])
        return _call(function.__name__, *args, **(kwargs or {}))

    def __bool__(self) -> bool:
        raise Untraceable("it branches on a tensor's contents")

    def __setitem__(self, mask: Any, value: Any) -> None:
        if not isinstance(mask, Symbolic):
            raise Untraceable("it writes to part of a tensor")
        self.term = self.apply(torch.where, mask, value, self).term

    def apply(self, operation: Any, *operands: Any) -> "Symbolic":
        return Symbolic(self.parameter, Term(operation, tuple(map(self._operand, operands))))

    def _operand(self, value: Any) -> Any:
        if isinstance(value, Symbolic) and value.parameter is self.parameter:
            return value.term
        if isinstance(value, Symbolic) or (isinstance(value, Tensor) and value.dim()):
            raise Untraceable("it mixes a parameter with other tensors than its own gradient and state")
        return float(value)


def _call(name: str, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    operation = _OPERATIONS.get(name.strip("_"))
    if operation is None:
        raise Untraceable(f"it calls {name}, which is not among the operations on single elements")
    result = operation(*args, **kwargs)
    target = args[0] if name.endswith("_") and not name.startswith("_") else out
    if target is None:
        return result
    if not isinstance(target, Symbolic):
        raise Untraceable("it writes to a tensor that has not the shape of its parameter")
    target.data = result
    return target


def _primitive(operation: Any) -> Callable[..., Symbolic]:
    return lambda *operands: next(each for each in operands if isinstance(each, Symbolic)).apply(operation, *operands)


_add, _sub, _mul, _div, _maximum, _sqrt = map(
    _primitive, (operator.add, operator.sub, operator.mul, operator.truediv, torch.maximum, torch.sqrt)
)


def _minimum(first: Any, second: Any) -> Symbolic:
    return -_maximum(-first, -second)  # type: ignore[operator]


def _clamp(tensor: Symbolic, min: Any = None, max: Any = None) -> Symbolic:
    tensor = tensor if min is None else _maximum(tensor, min)
    return tensor if max is None else _minimum(tensor, max)


def _power(base: Any, exponent: Any) -> Symbolic:
    is_square = isinstance(exponent, int | float) and exponent == 2
    return _mul(base, base) if is_square else _primitive(torch.pow)(base, exponent)


def _constant(like: Symbolic, fill_value: Any, memory_format: Any = None, **options: Any) -> Symbolic:
    constant = _converted(like, **options).apply(filled, Symbolic(like.parameter, Term("parameter")), fill_value)
    constant.fill = float(fill_value)
    return constant


def _converted(tensor: Symbolic, *args: Any, **kwargs: Any) -> Symbolic:
    if any(each not in (tensor.dtype, tensor.device) for each in (*args, *kwargs.values())):
        raise Untraceable("it converts a tensor to another type or device")
    return tensor


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=None: _add(a, b if alpha is None else b * alpha),
    "sub": lambda a, b, alpha=None: _sub(a, b if alpha is None else b * alpha),
    "mul": _mul,
    "div": _div,
    "truediv": _div,
    "addcmul": lambda a, b, c, value=1: a + value * b * c,
    "addcdiv": lambda a, b, c, value=1: a + value * b / c,
    "lerp": lambda start, end, weight: start + (end - start) * weight,
    "neg": lambda a: a * -1,
    "abs": lambda a: _maximum(a, -a),
    "square": lambda a: a * a,
    "sqrt": _sqrt,
    "rsqrt": lambda a: _div(1, _sqrt(a)),
    "reciprocal": lambda a: 1 / a,
    "pow": _power,
    "maximum": _maximum,
    "minimum": _minimum,
    "max": lambda a, b: _maximum(a, b.data),  # with a number in place of a tensor, it would reduce
    "min": lambda a, b: _minimum(a, b.data),
    "clamp": _clamp,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    **{name: _primitive(getattr(torch, name)) for name in ("sign", "where", "gt", "ge", "lt", "le", "eq", "exp")},
    "copy": lambda target, source: source,
    "clone": lambda a, memory_format=None: Symbolic(a.parameter, a.term),
    "detach": lambda a: a,
    "to": _converted,
    "float": lambda a: _converted(a, torch.float32),
    "zero": lambda a: _constant(a, 0),
    "zeros_like": lambda a, **options: _constant(a, 0, **options),
    "ones_like": lambda a, **options: _constant(a, 1, **options),
    "full_like": _constant,
}


def _define_operators() -> None:
    for name in ("add", "sub", "mul", "truediv", "pow"):
        setattr(Symbolic, f"__{name}__", lambda a, b, name=name: _call(name, a, b))
        setattr(Symbolic, f"__r{name}__", lambda a, b, name=name: _call(name, b, a))
        setattr(Symbolic, f"__i{name}__", lambda a, b, name=name: _call(f"{name}_", a, b))
    for name in ("neg", "abs", "gt", "ge", "lt", "le"):
        setattr(Symbolic, f"__{name}__", lambda *operands, name=name: _call(name, *operands))
    Symbolic.__eq__ = lambda a, b: _call("eq", a, b)  # type: ignore[method-assign, assignment]
    Symbolic.__ne__ = lambda a, b: _call("ne", a, b)  # type: ignore[method-assign, assignment]


_define_operators()
