"""Shows that padding does not reach a result, by putting what is known of a cell's place into its expression."""

import math
from collections.abc import Mapping

from compilepath.compiler.rewrites.attention.cells import Cells
from compilepath.compiler.rewrites.attention.values import Obstacle
from compilepath.dense.attention.bounds import ANY_FLOAT, Bounds, bounds_of
from compilepath.dense.attention.expression import Expr, counter, in_order, substitute, terms

Facts = Mapping[Expr, Expr]

_FINITE = 1e9  # stands for any finite score, bias or value
_ORDINARY = 1e3  # a mask of -1e4 or -1e9 works only on scores and biases below some such size
_UNDERFLOW = 104  # exp(-104) is zero in float32


class Places:
    """Where a cell can lie. Each is described with `gap`s, which stand for any number from 0 up."""

    def __init__(self, cells: Cells, length: Expr) -> None:
        query, key, gap, other_gap = cells.query, cells.key, counter(("gap", 0)), counter(("gap", 1))
        self._length = length
        self.padded_query = {query: length + gap}
        self.padded_key = {key: query + 1 + gap + other_gap, **self._with_length(query + 1 + gap)}
        self.later_key = {key: query + 1 + other_gap, **self._with_length(query + 1 + gap)}
        self.diagonal = {key: query, **self._with_length(query + 1 + gap)}
        self.real_earlier_key = {key: query - other_gap, **self._with_length(query + 1 + gap)}
        self.real_later_key = {query: key - 1 - other_gap, **self._with_length(key + 1 + gap)}

    def _with_length(self, known: Expr) -> Facts:
        """The length is a difference of two offsets, or one thing. Either way, one of its parts can be solved for."""
        for factors, coefficient in terms(self._length).items():
            if len(factors) == 1 and coefficient == 1:
                return {factors[0]: known - (self._length - factors[0])}
        raise Obstacle("the histories' lengths are not read from a tensor")


def is_zero(cell: Expr, facts: Facts) -> bool:
    return bounds_if_finite(cell, facts) == (0, 0)


def bounds_if_finite(cell: Expr, facts: Facts) -> Bounds:
    return _bounds(substitute(cell, facts), Bounds(-_FINITE, _FINITE), Bounds(-_FINITE, _FINITE))


def softmax_ignores(logit: Expr, facts: Facts, places: Places) -> bool:
    if bounds_if_finite(logit, facts).high == -math.inf:
        return True
    # A finite mask needs a key in the same row that no mask can reach. Data that is not learned could be another mask.
    ordinary = Bounds(-_ORDINARY, _ORDINARY)
    masked, own = (_bounds(substitute(logit, each), ordinary, ANY_FLOAT) for each in (facts, places.diagonal))
    return masked.high + _UNDERFLOW < own.low


def _bounds(root: Expr, learned: Bounds, data: Bounds) -> Bounds:
    """Assumes a range for each float that is read. No comparison is decided by that assumption."""
    found: dict[Expr, Bounds] = {}
    for expr in in_order(root):
        if expr.kind != "float" or expr.op == "constant":
            found[expr] = expr.bounds
        elif expr.op in ("variable", "load"):
            found[expr] = data if expr.op == "load" and not expr.value.is_learned else learned
        else:
            found[expr] = bounds_of(expr.op, expr.kind, *(found[each] for each in expr.args))
    return found[root]
