"""Scalar expressions that say what one cell of a score matrix holds.

Equal expressions are one object, integer sums and products are kept as polynomials, and whatever its bounds decide is
folded as it is built. So to prove something about a cell, substitute what is known and look at the result.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from compilepath.dense.attention.bounds import ANY_BOOL, ANY_FLOAT, ANY_INT, Bounds, bounds_of, product

Terms = Mapping[tuple["Expr", ...], int]  # the coefficient of each product

KINDS = ("bool", "int", "float")  # in the order of promotion
_WIDEST = {"bool": ANY_BOOL, "int": ANY_INT, "float": ANY_FLOAT}
_RESULT_KINDS = {"less": "bool", "equal": "bool", "to_float": "float", "to_int": "int"}

_serials = itertools.count()
_interned: "WeakValueDictionary[Any, Expr]" = WeakValueDictionary()


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    op: str
    kind: str
    args: tuple["Expr", ...]
    value: Any  # a constant's number, a variable's name, a polynomial's terms, or what a load reads
    bounds: Bounds
    extent: "Expr | None"  # what a variable stays below
    serial: int = field(default_factory=_serials.__next__)

    def __add__(self, other: Any) -> "Expr":
        return apply("add", self, other)

    def __mul__(self, other: Any) -> "Expr":
        return apply("mul", self, other)

    def __truediv__(self, other: Any) -> "Expr":
        return apply("div", cast(self, "float"), other)

    def __neg__(self) -> "Expr":
        return self * -1

    def __sub__(self, other: Any) -> "Expr":
        return self + -other

    def equals(self, number: float) -> bool:
        return self.op == "constant" and self.value == number


def _intern(op: str, kind: str, args: tuple[Expr, ...], value: Any, bounds: Bounds, extent: Expr | None = None) -> Expr:
    if bounds.low == bounds.high and op != "constant":
        return cast(bounds.low, kind)
    key = (op, kind, args, value, bounds, extent)
    return _interned.get(key) or _interned.setdefault(key, Expr(*key))


def constant(number: Any) -> Expr:
    if isinstance(number, Expr):
        return number
    kind = "bool" if isinstance(number, bool) else "int" if isinstance(number, int) else "float"
    if kind == "float":
        with np.errstate(over="ignore"):
            number = float(np.float32(number))
    return _intern("constant", kind, (), number, Bounds(number, number) if number == number else ANY_FLOAT)


def variable(name: Any, kind: str = "float") -> Expr:
    return _intern("variable", kind, (), name, _WIDEST[kind])


def counter(name: Any, extent: Expr | None = None, low: int = 0) -> Expr:
    """An integer variable from `low` up."""
    high = ANY_INT.high if extent is None else max(extent.bounds.high - 1, 0)
    return _intern("variable", "int", (), name, Bounds(low, high), extent)


def load(source: Any, kind: str, address: Expr) -> Expr:
    return _intern("load", kind, (address,), source, _WIDEST[kind])


def cast(value: Any, kind: str) -> Expr:
    if not isinstance(value, Expr):
        return constant({"bool": bool, "int": int, "float": float}[kind](value))
    if value.kind == kind:
        return value
    if kind == "bool":
        return negation(apply("equal", value, 0))
    if value.kind == "bool":
        return where(value, cast(1, kind), cast(0, kind))
    return apply(f"to_{kind}", value)


def where(condition: Expr, chosen: Any, otherwise: Any) -> Expr:
    chosen, otherwise = _promoted(chosen, otherwise)
    if condition.op == "constant" or chosen is otherwise:
        return chosen if condition.value else otherwise
    bounds = bounds_of("where", chosen.kind, condition.bounds, chosen.bounds, otherwise.bounds)
    return _intern("where", chosen.kind, (condition, chosen, otherwise), None, bounds)


def negation(condition: Expr) -> Expr:
    return where(condition, False, True)


def less(left: Any, right: Any) -> Expr:
    return apply("less", left, right)


def apply(op: str, *arguments: Any) -> Expr:
    args = _promoted(*arguments)
    if args[0].kind == "bool":
        on_ints = apply(op, *(cast(each, "int") for each in args))
        return on_ints if op in _RESULT_KINDS else cast(on_ints, "bool")
    folded = (_fold_ints if args[0].kind == "int" else _fold_floats)(op, *args)
    kind = _RESULT_KINDS.get(op, args[0].kind)
    return folded or _intern(op, kind, args, None, bounds_of(op, kind, *(each.bounds for each in args)))


def _promoted(*arguments: Any) -> tuple[Expr, ...]:
    kind = max((constant(each).kind for each in arguments), key=KINDS.index)
    return tuple(cast(each, kind) for each in arguments)


def _fold_floats(op: str, first: Expr, second: Any = None) -> Expr | None:
    if (op in ("mul", "div") and second.equals(1)) or (op == "add" and second.equals(0)):
        return first
    if (op == "mul" and first.equals(1)) or (op == "add" and first.equals(0)):
        return second
    if op in ("less", "equal") and ANY_FLOAT not in (first.bounds, second.bounds):
        if first.bounds.high < second.bounds.low or second.bounds.high < first.bounds.low:
            return constant(op == "less" and first.bounds.high < second.bounds.low)
        if first.op == second.op == "constant":
            return constant(op == "equal")
    return None


def _fold_ints(op: str, first: Expr, second: Any = None) -> Expr | None:
    if op == "add":
        return polynomial([*terms(first).items(), *terms(second).items()])
    if op == "mul":
        return polynomial((a + b, x * y) for a, x in terms(first).items() for b, y in terms(second).items())
    if op == "abs":
        return first if is_at_least_zero(first) else -first if is_at_least_zero(-first) else None
    if op in ("min", "max"):
        for smaller, larger in ((first, second), (second, first)):
            if is_at_least_zero(larger - smaller):
                return smaller if op == "min" else larger
    if op == "less" and (is_at_least_zero(second - first - 1) or is_at_least_zero(first - second)):
        return constant(is_at_least_zero(second - first - 1))
    if op == "equal" and (first is second or less(first, second).equals(1) or less(second, first).equals(1)):
        return constant(first is second)
    return None


def terms(integer: Expr) -> Terms:
    if integer.op == "polynomial":
        return dict(integer.value)
    return {(): integer.value} if integer.op == "constant" else {(integer,): 1}


def polynomial(summands: Iterable[tuple[tuple[Expr, ...], int]]) -> Expr:
    sums: Counter[tuple[Expr, ...]] = Counter()
    for factors, coefficient in summands:
        sums[tuple(sorted(factors, key=_serial))] += coefficient
    kept = sorted((term for term in sums.items() if term[1]), key=lambda term: list(map(_serial, term[0])))
    if len(kept) == 1 and len(kept[0][0]) == 1 and kept[0][1] == 1:
        return kept[0][0][0]
    ranges = [functools.reduce(product, (each.bounds for each in factors), Bounds(c, c)) for factors, c in kept]
    bounds = Bounds(sum(each.low for each in ranges), sum(each.high for each in ranges))
    atoms = dict.fromkeys(each for factors, _ in kept for each in factors)
    return _intern("polynomial", "int", tuple(atoms), tuple(kept), bounds)


def _serial(expr: Expr) -> int:
    return expr.serial


def is_at_least_zero(integer: Expr) -> bool:
    """False means only that it could not be shown."""
    if integer.bounds.low >= 0 or integer.bounds.high < 0:
        return integer.bounds.low >= 0
    for factors, coefficient in terms(integer).items():
        if len(factors) == 1 and factors[0].op in ("min", "max"):
            rest = integer - factors[0] * coefficient
            cases = (is_at_least_zero(rest + each * coefficient) for each in factors[0].args)
            return all(cases) if (factors[0].op == "min") == (coefficient > 0) else any(cases)
    falling = {each for factors, c in terms(integer).items() for each in factors if c < 0}
    from_the_end = {each: each.extent - 1 - counter(("slack", each)) for each in falling if each.extent}
    return _with_atoms(integer, from_the_end).bounds.low >= 0


def is_index(integer: Expr, size: Expr) -> bool:
    return is_at_least_zero(integer) and is_at_least_zero(size - 1 - integer)


def _with_atoms(integer: Expr, new: Mapping[Expr, Expr]) -> Expr:
    total = constant(0)
    for factors, coefficient in terms(integer).items():
        total += functools.reduce(Expr.__mul__, (new.get(each, each) for each in factors), constant(coefficient))
    return total


def in_order(*roots: Expr) -> list[Expr]:
    """The expressions and all their parts, each after its arguments."""
    seen: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in seen:
            for each in expr.args:
                visit(each)
            seen[expr] = None

    for root in roots:
        visit(root)
    return list(seen)


def substitute(root: Expr, facts: Mapping[Expr, Expr]) -> Expr:
    new = dict(facts)
    for expr in in_order(root):
        args = [new[each] for each in expr.args]
        if expr in new or not args:
            new.setdefault(expr, expr)
        elif expr.op == "polynomial":
            new[expr] = _with_atoms(expr, new)
        elif expr.op == "load":
            new[expr] = load(expr.value, expr.kind, *args)
        else:
            new[expr] = where(*args) if expr.op == "where" else apply(expr.op, *args)
    return new[root]
