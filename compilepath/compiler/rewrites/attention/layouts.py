"""Where a padded tensor has its samples and its positions. Either may share a dimension with other factors."""

from collections.abc import Callable
from typing import NamedTuple

from compilepath.compiler.rewrites.attention.sizes import Index, Sizes, divide, quotient, volume
from compilepath.compiler.rewrites.attention.values import Obstacle, Value
from compilepath.dense.attention.expression import Expr


class Axis(NamedTuple):
    dim: int
    step: Expr  # along that dimension, from one sample or position to the next

    def stride(self, shape: Index) -> Expr:
        return self.step * volume(shape[self.dim + 1 :])


class Layout(NamedTuple):
    sample: Axis
    position: Axis

    @property
    def dims(self) -> set[int]:
        return {self.sample.dim, self.position.dim}


class Layouts:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes

    def leading(self, value: Value) -> Layout | None:
        """For a tensor of [samples, positions, ...], or with those two flattened."""
        sizes, shape, one = self.sizes, self.sizes.shape(value), self.sizes.of(1)
        if shape[:2] == (sizes.samples, sizes.padded_length):
            return Layout(Axis(0, one), Axis(1, one))
        is_flat = shape[:1] == (sizes.samples * sizes.padded_length,)
        return Layout(Axis(0, sizes.padded_length), Axis(0, one)) if is_flat else None

    def moved(self, layout: Layout, new_dim: Callable[[int], int], value: Value) -> Layout:
        """The layout of `value`, which has the same dimensions in other places."""
        position = layout.position._replace(dim=new_dim(layout.position.dim))
        return Layout(self._lone_sample(value) or layout.sample._replace(dim=new_dim(layout.sample.dim)), position)

    def before_reshape(self, value: Value, layout: Layout) -> Layout | None:
        """None if the samples or the positions were spread over several dimensions."""
        after, before = self.sizes.shape(value), self.sizes.shape(value.input)
        sample = self._lone_sample(value.input) or _locate(layout.sample.stride(after), self.sizes.samples, before)
        position = _locate(layout.position.stride(after), self.sizes.padded_length, before)
        return Layout(sample, position) if sample and position else None

    def _lone_sample(self, value: Value) -> Axis | None:
        """A batch of one fits anywhere, so it is always put outermost."""
        return Axis(0, self.sizes.shape(value)[0]) if self.sizes.samples.equals(1) else None

    def row_shape(self, value: Value, layout: Layout) -> list[int]:
        return self.without_rows(self.sizes.shape(value), layout)

    def without_rows(self, shape: Index, layout: Layout) -> list[int]:
        factors = [self.sizes.of(1)] * len(shape)
        factors[layout.sample.dim] *= self.sizes.samples
        factors[layout.position.dim] *= self.sizes.padded_length
        return list(map(_fixed_quotient, shape, factors))

    def other_factors(self, shape: Index, layout: Layout) -> tuple[bool, list[int]]:
        """Whether the samples are outside the positions, and the sizes before, between and after the two."""
        axes = [
            (layout.sample.stride(shape), self.sizes.samples),
            (layout.position.stride(shape), self.sizes.padded_length),
        ]
        samples_first = self.sizes.samples.equals(1) or quotient(axes[0][0], volume(axes[1])) is not None
        outer, inner = axes if samples_first else axes[::-1]
        if self.sizes.samples.equals(1):
            outer = (volume(shape), outer[1])
        pairs = [(volume(shape), volume(outer)), (outer[0], volume(inner)), (inner[0], self.sizes.of(1))]
        return samples_first, [_fixed_quotient(*pair) for pair in pairs]

    def batch_index(self, layout: Layout, sample: Expr, head: Expr) -> Expr:
        """In the first dimension of a batched product."""
        step = layout.sample.step
        outer, inner = divide(head, step)
        return (outer * self.sizes.samples + sample) * step + inner


def _locate(stride: Expr, extent: Expr, shape: Index) -> Axis | None:
    for dim, size in enumerate(shape):
        step = quotient(stride, volume(shape[dim + 1 :]))
        if step and quotient(size, step * extent):
            return Axis(dim, step)
    return None


def _fixed_quotient(whole: Expr, part: Expr) -> int:
    found = quotient(whole, part)
    if found is None or found.op != "constant":
        raise Obstacle("a size other than the samples and the padded length changes between calls")
    return found.value
