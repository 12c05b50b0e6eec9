"""Reads the weights of an attention: one product of queries and keys, pointwise operations, and perhaps a softmax."""

from typing import NamedTuple

from compilepath.compiler.rewrites.attention import proof
from compilepath.compiler.rewrites.attention.cells import Cells
from compilepath.compiler.rewrites.attention.sizes import Index
from compilepath.compiler.rewrites.attention.values import Obstacle, Value
from compilepath.dense.attention import program
from compilepath.dense.attention.expression import Expr, constant, counter, in_order, substitute, variable

_PROBABILITY = variable("probability")
_PRODUCTS = ("bmm", "baddbmm")


class Side(NamedTuple):
    """A factor of a batched product, and which of its last two dimensions runs over positions."""

    value: Value
    position_dim: int

    def at(self, cells: Cells, group: Expr, position: Expr) -> Expr:
        channel = counter("channel", cells.sizes.shape(self.value)[3 - self.position_dim])
        return cells.at(
            self.value, (group, position, channel) if self.position_dim == 1 else (group, channel, position)
        )


class Attention(NamedTuple):
    query: Side
    key: Side
    value: Side
    product: Value  # of the queries and keys
    program: program.Written


def read_attention(result: Side, group: Expr, cells: Cells, length: Expr) -> Attention:
    """`result` is the product of weights and values, and `group` its batch index for a sample and a head."""
    left, right = result.value.inputs
    scores = _Scores(group)
    if result.position_dim == 1:
        weight, value = cells.intercepted_by(scores).at(left, (group, cells.query, cells.key)), Side(right, 1)
    else:
        weight, value = cells.intercepted_by(scores).at(right, (group, cells.key, cells.query)), Side(left, 2)
    computed = scores.logit or weight
    _refuse_padded_matrices([weight, computed], cells, has_product=program.SCORE in in_order(computed))
    assert scores.product and scores.sides
    places, (query, key) = proof.Places(cells, length), scores.sides
    if scores.logit:
        is_causal = _prove_softmax(scores.logit, weight, places)
    else:
        is_causal = proof.is_zero(weight, places.later_key)
        has_zero_keys = proof.is_zero(key.at(cells, group, cells.key), places.padded_key)
        facts = {**places.padded_key, **({program.SCORE: constant(0.0)} if has_zero_keys else {})}
        if not proof.is_zero(weight * value.at(cells, group, cells.key), facts):
            raise Obstacle(
                "padded keys may add to the result: neither their weights nor their values are known to be zero"
            )
    written = program.write(computed, lambda each: each.is_learned, bool(scores.logit), scores.is_safe, is_causal)
    return Attention(query, key, value, scores.product, written)


def _prove_softmax(logit: Expr, weight: Expr, places: proof.Places) -> bool:
    """Returns whether it is causal."""
    if not proof.softmax_ignores(logit, places.padded_key, places):
        raise Obstacle(
            "padded keys may take part in its softmax: no causal mask, or mask from the same lengths, hides them"
        )
    is_causal = proof.softmax_ignores(logit, places.later_key, places)
    real = [places.real_earlier_key] if is_causal else [places.real_earlier_key, places.real_later_key]
    if any(substitute(weight, facts) is not _PROBABILITY for facts in real):
        raise Obstacle("its weights are changed after the softmax")
    return is_causal


def _refuse_padded_matrices(roots: list[Expr], cells: Cells, has_product: bool) -> None:
    """A mask of that size is only read. A gradient of that size would cost what the rewrite saves."""
    for cell in in_order(*roots):
        if cell.op == "load" and {cells.query, cells.key} <= {*in_order(cell)}:
            source, shape = cell.value, cells.sizes.shape(cell.value)
            is_padded = cells.sizes.samples in in_order(*shape) or cells.sample in in_order(cell)
            if source.name == "dropout":
                raise Obstacle("dropout draws a number for every cell of the padded scores")
            if not has_product or (source.is_learned and is_padded and not _is_gather(cell)):
                raise Obstacle(source.node.meta.get("obstacle", f"{source} needs the whole padded score matrix"))
    if not has_product:
        raise Obstacle("its weights do not come from one product of queries and keys")


def _is_gather(cell: Expr) -> bool:
    return any(each.op == "load" for each in in_order(*cell.args))


class _Scores:
    """Stops `Cells` at the product and at the softmax."""

    def __init__(self, group: Expr) -> None:
        self._group = group
        self.product: Value | None = None
        self.sides: tuple[Side, Side] | None = None
        self.logit: Expr | None = None
        self.is_safe = False

    def __call__(self, cells: Cells, value: Value, index: Index) -> Expr | None:
        if value.name in _PRODUCTS:
            return self._at_product(cells, value, index)
        if value.name in ("softmax", "safe_softmax"):
            return self._at_softmax(cells, value, index)
        if value.name == "nan_to_num" and not value.given["nan"] and cells.at(value.input, index) is _PROBABILITY:
            self.is_safe = True
            return _PROBABILITY
        return None

    def _at_product(self, cells: Cells, value: Value, index: Index) -> Expr | None:
        length, (left, right) = cells.sizes.padded_length, value.inputs[-2:]
        is_square = cells.sizes.shape(value)[1:] == (length, length) and {*index[1:]} == {cells.query, cells.key}
        sides = (Side(left, 1), Side(right, 2))[:: 1 if index[1] is cells.query else -1]
        if (
            not is_square
            or index[0] is not self._group
            or (self.product and (self.product, self.sides) != (value, sides))
        ):
            return None
        self.product, self.sides = value, sides  # type: ignore[assignment]
        if value.name == "bmm":
            return program.SCORE
        added, alpha, beta = (cells.broadcast(value.given[name], index) for name in ("self", "alpha", "beta"))
        return program.SCORE * alpha + (0 if beta.equals(0) else added * beta)

    def _at_softmax(self, cells: Cells, value: Value, index: Index) -> Expr | None:
        dim = value.given["dim"] % max(len(index), 1)
        if index[dim : dim + 1] != (cells.key,) or cells.key in in_order(*index[:dim], *index[dim + 1 :]):
            return None
        logit = cells.at(value.input, index)
        if self.logit or cells.sizes.shape(value)[dim] is not cells.sizes.padded_length:
            return None
        self.logit, self.is_safe = logit, value.name == "safe_softmax"
        return _PROBABILITY
