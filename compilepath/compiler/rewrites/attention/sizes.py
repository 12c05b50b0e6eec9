"""Sizes and indices as polynomials, so that views can be followed with no guard on a size."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx

from compilepath._compat.compiler import is_assertion
from compilepath._compat.recording import formula_of
from compilepath.compiler.nodes import example
from compilepath.compiler.rewrites.attention.values import Value
from compilepath.dense.attention.expression import Expr, apply, constant, counter, is_index, polynomial, terms

Index = tuple[Expr, ...]


class Sizes:
    def __init__(self, padded: fx.Node) -> None:
        """Its first two sizes may be sums, such as the number of offsets less one. Each then becomes one variable."""
        samples, padded_length = example(padded).shape[:2]
        self._equal = _asserted_equal(padded.graph)
        self._shifted: dict[Any, Expr] = {}
        for size in (samples, padded_length):
            if isinstance(size, torch.SymInt):
                formula = formula_of(size).xreplace(self._equal)
                shift, symbol = formula.as_coeff_Add()
                if symbol.is_Symbol:
                    self._shifted.setdefault(symbol, counter(formula, low=1) - int(shift))  # or there is no cell
        self.samples, self.padded_length = self.of(samples), self.of(padded_length)

    def of(self, size: Any) -> Expr:
        formula = formula_of(size) if isinstance(size, torch.SymInt) else sympy.sympify(size)
        formula = formula.xreplace(self._equal)
        if formula.is_Integer:
            return constant(int(formula))
        if formula.is_Add:
            return sum(map(self.of, formula.args), constant(0))
        if formula.is_Mul and all(each.is_integer for each in formula.args):
            return volume(list(map(self.of, formula.args)))
        if formula.is_Pow and formula.exp.is_Integer and formula.exp > 0:
            return volume([self.of(formula.base)] * int(formula.exp))
        if formula.func.__name__ == "FloorDiv" and (whole := quotient(*map(self.of, formula.args))):
            return whole
        return self._shifted.get(formula) or counter(formula)

    def shape(self, value: Value) -> Index:
        return tuple(map(self.of, value.fake.shape))


def _asserted_equal(graph: fx.Graph) -> dict[Any, Any]:
    """Each tensor that is padded to its longest history has a symbol of its own, which only assertions relate."""
    equal: dict[Any, Any] = {}
    for condition in (example(node.args[0]) for node in filter(is_assertion, graph.nodes) if node.args):
        formula = formula_of(condition) if isinstance(condition, torch.SymBool) else None
        if isinstance(formula, sympy.Eq) and all(side.is_Symbol for side in formula.args):
            kept, other = sorted((equal.get(side, side) for side in formula.args), key=str)
            equal = {symbol: kept if same == other else same for symbol, same in equal.items()} | {other: kept}
    return equal


def volume(sizes: Sequence[Expr]) -> Expr:
    return math.prod(sizes, start=constant(1))  # type: ignore[arg-type, return-value]


def flatten(index: Index, shape: Index) -> Expr:
    return sum((each * volume(shape[dim + 1 :]) for dim, each in enumerate(index)), constant(0))


def unflatten(flat: Expr, shape: Index) -> Index:
    index: list[Expr] = []
    for size in reversed(shape[1:]):
        flat, last = divide(flat, size)
        index.insert(0, last)
    return (flat, *index) if shape else ()


def quotient(whole: Expr, part: Expr) -> Expr | None:
    """None unless the division is exact."""
    found = _multiples(whole, part, math.trunc)
    return found if found * part is whole else None


def divide(flat: Expr, size: Expr) -> tuple[Expr, Expr]:
    """Rounding to the nearest multiple finds the diagonals of a matrix that is made by repeating and reshaping."""
    for rounded in (math.trunc, round, math.floor):
        found = _multiples(flat, size, rounded)
        if is_index(flat - found * size, size):
            return found, flat - found * size
    positive = apply("max", size, 1)
    return apply("floor_divide", flat, positive), apply("remainder", flat, positive)


def _multiples(whole: Expr, part: Expr, rounded: Any) -> Expr:
    if len(terms(part)) != 1 or part.equals(0):
        return constant(int(whole is part))
    ((divisors, scale),) = terms(part).items()
    return polynomial(
        (tuple((Counter(factors) - Counter(divisors)).elements()), rounded(coefficient / scale))
        for factors, coefficient in terms(whole).items()
        if not Counter(divisors) - Counter(factors)
    )
