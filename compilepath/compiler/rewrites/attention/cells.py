"""Says what one element of a tensor holds, as an expression in its index, by following the operations that made it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from compilepath.compiler.rewrites.attention import views
from compilepath.compiler.rewrites.attention.histories import Pad, fbgemm_name, pad_at, summed_lengths
from compilepath.compiler.rewrites.attention.pointwise import RULES, Unreadable
from compilepath.compiler.rewrites.attention.sizes import Index, Sizes, divide, flatten, unflatten
from compilepath.compiler.rewrites.attention.triangles import Triangle, triangle_in
from compilepath.compiler.rewrites.attention.values import Value, Values
from compilepath.dense.attention.expression import (
    Expr,
    apply,
    cast,
    constant,
    counter,
    in_order,
    is_at_least_zero,
    is_index,
    less,
    load,
    negation,
    where,
)

Intercept = Callable[["Cells", Value, Index], Expr | None]

_FILLS = {"zeros": 0, "ones": 1, "zeros_like": 0, "ones_like": 1, "new_zeros": 0, "new_ones": 1, "zero": 0}
_FILLS_WITH_ARGUMENT = ("full", "full_like", "new_full", "scalar_tensor")
_COMPUTED_TYPES = (torch.bool, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32)


def kind_of(value: Value) -> str:
    return "float" if value.fake.is_floating_point() else "bool" if value.fake.dtype == torch.bool else "int"


class Cells:
    def __init__(self, values: Values, sizes: Sizes, triangles: dict[Value, Triangle | None] | None = None) -> None:
        self.values, self.sizes = values, sizes
        self.triangles = {} if triangles is None else triangles
        self.sample = counter("sample", sizes.samples)
        self.query, self.key = counter("query", sizes.padded_length), counter("key", sizes.padded_length)
        self._intercept: Intercept = lambda *_: None
        self._found: dict[tuple[Value, Index], Expr] = {}

    def intercepted_by(self, intercept: Intercept) -> "Cells":
        cells = Cells(self.values, self.sizes, self.triangles)
        cells._intercept = intercept
        return cells

    def at(self, value: Value, index: Index) -> Expr:
        if (value, index) not in self._found:
            try:
                found = self._intercept(self, value, index) or self._computed(value, index)
            except Unreadable:
                found = load(value, kind_of(value), flatten(index, self.sizes.shape(value)))
            self._found[value, index] = cast(found, kind_of(value))
        return self._found[value, index]

    def broadcast(self, argument: Any, index: Index) -> Any:
        """For any argument of a pointwise operator."""
        if isinstance(argument, Value):
            shape = self.sizes.shape(argument)
            own = index[len(index) - len(shape) :]
            return self.at(argument, tuple(constant(0) if size.equals(1) else i for i, size in zip(own, shape)))
        if isinstance(argument, torch.SymFloat | torch.SymBool | complex):
            raise Unreadable
        if isinstance(argument, torch.SymInt):
            return self.sizes.of(argument)
        return constant(argument) if isinstance(argument, int | float) else argument

    def length_in(self, pad: Pad, sample: Expr) -> Expr:
        bounds = self.values.read(pad.bounds, pad.node)
        return self.length_from(bounds, sample) if pad.has_offsets else self._unclamped(self.at(bounds, (sample,)))

    def length_from(self, offsets: Value, sample: Expr) -> Expr:
        if lengths := self._lengths_behind(offsets):
            return self._unclamped(self.at(lengths, (sample,)))
        return self.at(offsets, (sample + 1,)) - self.at(offsets, (sample,))

    def first_row(self, bounds: Value, has_offsets: bool) -> Expr:
        return self.at(bounds, (constant(0),)) if has_offsets and not self._lengths_behind(bounds) else constant(0)

    def _lengths_behind(self, offsets: Value) -> Value | None:
        source: Any = offsets.node.args[0] if offsets.node.args else None
        if fbgemm_name(offsets.node) == "asynchronous_complete_cumsum" and isinstance(source, fx.Node):
            return None if offsets.copy_before else self.values.read(source, offsets.node)
        return summed_lengths(offsets)

    def _unclamped(self, length: Expr) -> Expr:
        """Every position is below the padded length anyway."""
        others = [each for each in length.args if each is not self.sizes.padded_length]
        return others[0] if length.op == "min" and len(others) == 1 else length

    def _computed(self, value: Value, index: Index) -> Expr:
        if not value.name:
            return self._known_from_outside(value, index)
        if views.is_reshape(value):
            flat = flatten(index, self.sizes.shape(value))
            return self.at(value.input, unflatten(flat, self.sizes.shape(value.input)))
        if value.name in views.PERMUTATIONS:
            order = views.permutation(value)
            return self.at(value.input, tuple(index[order.index(dim)] for dim in range(len(index))))
        if value.name in views.RUNS:
            return self._run(value, index)
        if value.fake.dtype not in _COMPUTED_TYPES:
            raise Unreadable
        if value.name in _FILLS:
            return constant(_FILLS[value.name])
        if value.name in _FILLS_WITH_ARGUMENT:
            return self.broadcast(value.given.get("fill_value", value.given.get("s")), ())
        if value.name in ("expand", "to_copy") and value.input.fake.device == value.fake.device:
            return self._wrapped(value, cast(self.broadcast(value.input, index), kind_of(value)))
        if value.name in RULES and not any(
            each.fake.dtype == torch.float64 and each.fake.dim() for each in value.inputs
        ):
            return self._wrapped(
                value, RULES[value.name](*(self.broadcast(each, index) for each in value.given.values()))
            )
        if value.name in _INDEXED:
            return _INDEXED[value.name](self, value, index)
        raise Unreadable

    def _known_from_outside(self, value: Value, index: Index) -> Expr:
        if (pad := pad_at(value.node)) and not value.copy_before:
            stored = load(value, kind_of(value), flatten(index, self.sizes.shape(value)))
            return where(less(index[1], self.length_in(pad, index[0])), stored, cast(pad.padding, stored.kind))
        if value not in self.triangles:
            self.triangles[value] = triangle_in(value)
        if triangle := self.triangles[value]:
            (below, on, above), (row, column) = triangle.numbers, index[-2:]
            return where(less(row, column), above, where(less(column, row), below, on))
        raise Unreadable

    def _wrapped(self, value: Value, exact: Expr) -> Expr:
        """Integers are computed in 64 bits. Per-item data, such as timestamps, may overflow the model's 32."""
        if value.fake.dtype != torch.int32 or exact.kind != "int" or is_index(exact + 2**31, constant(2**32)):
            return exact
        loads = [each for each in in_order(exact) if each.op == "load"]
        return (
            apply("remainder", exact + 2**31, 2**32) - 2**31 if {self.query, self.key} & {*in_order(*loads)} else exact
        )

    def _run(self, value: Value, index: Index) -> Expr:
        run = views.run_of(value)
        start, size = self.sizes.of(run.start), self.sizes.shape(value.input)[run.dim]
        if not is_at_least_zero(start):
            start = self._from_the_end(start, size, clamps=not run.drops_dim)
        own = start if run.drops_dim else start + index[run.dim] * self.sizes.of(run.step)
        return self.at(value.input, (*index[: run.dim], own, *index[run.dim + (not run.drops_dim) :]))

    def _from_the_end(self, start: Expr, size: Expr, clamps: bool = False) -> Expr:
        return where(less(start, 0), apply("max", start + size, 0) if clamps else start + size, start)

    def _gathered(self, index: Expr, size: Expr, wraps: bool = False) -> Expr:
        """An index that may be out of range is left to the model's own operator, which checks it."""
        if index.kind != "int" or not (is_index(index + size, size * 2) if wraps else is_index(index, size)):
            raise Unreadable
        return self._from_the_end(index, size)

    def _arange(self, value: Value, index: Index) -> Expr:
        start, step = (
            self.broadcast(value.given.get(name, default), ()) for name, default in (("start", 0), ("step", 1))
        )
        if "float" in (start.kind, step.kind):
            raise Unreadable
        return start + index[0] * step

    def _eye(self, value: Value, index: Index) -> Expr:
        return apply("equal", *index)

    def _triangle(self, value: Value, index: Index) -> Expr:
        distance, diagonal = index[-1] - index[-2], self.sizes.of(value.given["diagonal"])
        is_dropped = less(diagonal, distance) if value.name == "tril" else less(distance, diagonal)
        return where(negation(is_dropped), self.at(value.input, index), cast(0, kind_of(value)))

    def _flip(self, value: Value, index: Index) -> Expr:
        dims, shape = [dim % len(index) for dim in value.given["dims"]], self.sizes.shape(value)
        return self.at(value.input, tuple(shape[dim] - 1 - i if dim in dims else i for dim, i in enumerate(index)))

    def _repeat(self, value: Value, index: Index) -> Expr:
        shape = self.sizes.shape(value.input)
        return self.at(
            value.input, tuple(divide(i, size)[1] for i, size in zip(index[len(index) - len(shape) :], shape))
        )

    def _constant_pad(self, value: Value, index: Index) -> Expr:
        inner, shape, is_inside = list(index), self.sizes.shape(value.input), constant(True)
        for dim, before in enumerate(value.given["pad"][::2], 1):
            inner[-dim] -= self.sizes.of(before)
            is_inside = where(less(inner[-dim], 0), False, where(less(inner[-dim], shape[-dim]), is_inside, False))
        padding = cast(self.broadcast(value.given["value"], ()), kind_of(value))
        return where(is_inside, self.at(value.input, tuple(inner)), padding)

    def _cat(self, value: Value, index: Index) -> Expr:
        dim = value.given["dim"] % len(index)
        position, parts = index[dim], []
        for part in (each for each in value.inputs if each.fake.dim() == len(index)):
            size = self.sizes.shape(part)[dim]
            parts.append((less(position, size), self.at(part, (*index[:dim], position, *index[dim + 1 :]))))
            position -= size
        found = parts.pop()[1]
        for is_in_part, cell in reversed(parts):
            found = where(is_in_part, cell, found)
        return found

    def _embedding(self, value: Value, index: Index) -> Expr:
        given, table = value.given, value.input
        if given["sparse"] or given["scale_grad_by_freq"]:
            raise Unreadable
        row = self._gathered(self.at(given["indices"], index[:-1]), self.sizes.shape(table)[0])
        cell = self.at(table, (row, index[-1]))
        return where(apply("equal", row, given["padding_idx"]), apply("detach", cell), cell)

    def _along_dim(self, value: Value, index: Index) -> Expr:
        chosen, shape = value.given["index"], self.sizes.shape(value.input)
        if not index or not chosen.fake.dim():
            raise Unreadable
        dim = value.given["dim"] % len(index)
        own = self._gathered(self.at(chosen, index if value.name == "gather" else (index[dim],)), shape[dim])
        return self.at(value.input, (*index[:dim], own, *index[dim + 1 :]))

    def _index(self, value: Value, index: Index) -> Expr:
        indices, shape = value.given["indices"], self.sizes.shape(value.input)
        dims = [dim for dim, each in enumerate(indices) if each is not None]
        first, end = dims[0], dims[0] + len(index) - len(shape) + len(dims)
        if dims[-1] - first >= len(dims) or any(
            indices[dim].fake.dtype not in (torch.int32, torch.int64) for dim in dims
        ):
            raise Unreadable
        own = (self._gathered(self.broadcast(indices[dim], index[first:end]), shape[dim], wraps=True) for dim in dims)
        return self.at(value.input, (*index[:first], *own, *index[end:]))

    def _bucketize(self, value: Value, index: Index) -> Expr:
        """Counts the boundaries below, which is what a search finds among sorted ones."""
        (count,) = self.sizes.shape(value.given["boundaries"])
        if not (count.op == "constant" and count.value <= 32) or torch.float64 in (
            each.fake.dtype for each in value.inputs
        ):
            raise Unreadable
        x = self.broadcast(value.given["self"], index)
        boundaries = (self.at(value.given["boundaries"], (constant(each),)) for each in range(count.value))
        is_above = (less(x, each) if value.given["right"] else RULES["le"](x, each) for each in boundaries)
        return count - sum((cast(each, "int") for each in is_above), constant(0))


_INDEXED: dict[str, Callable[[Cells, Value, Index], Expr]] = {
    "arange": Cells._arange,
    "eye": Cells._eye,
    "tril": Cells._triangle,
    "triu": Cells._triangle,
    "flip": Cells._flip,
    "repeat": Cells._repeat,
    "constant_pad_nd": Cells._constant_pad,
    "cat": Cells._cat,
    "embedding": Cells._embedding,
    "index_select": Cells._along_dim,
    "gather": Cells._along_dim,
    "index": Cells._index,
    "bucketize": Cells._bucketize,
}
