"""Computes only the real rows of a padded tensor, by moving the unpadding back through the operations that made it.

It passes whatever treats each position by itself, and attention. It ends at the padding, or at an operation that it
does not know, whose result is then computed padded and gathered.
"""

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import functional

from compilepath.compiler.nodes import example, users_line
from compilepath.compiler.rewrites.attention import views
from compilepath.compiler.rewrites.attention.cells import Cells
from compilepath.compiler.rewrites.attention.editor import Editor
from compilepath.compiler.rewrites.attention.histories import Pad, pad_at
from compilepath.compiler.rewrites.attention.layouts import Layout, Layouts
from compilepath.compiler.rewrites.attention.scores import Side, read_attention
from compilepath.compiler.rewrites.attention.values import Obstacle, Value
from compilepath.dense.attention.expression import counter
from compilepath.dense.attention.ops import jagged_attention
from compilepath.embedding.ops.jagged import exclusive_sums
from compilepath.embedding.ops.padding import checked_offsets, row_places, take_rows

aten = torch.ops.aten

_ALSO_POINTWISE = ("to_copy", "detach", "masked_fill", "gelu", "silu", "leaky_relu", "elu", "softplus", "rsub")
_ALONG_DIMS = ("sum", "mean", "amax", "var", "linalg_vector_norm", "softmax", "flip")
_KERNEL_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class Places(NamedTuple):
    """As `row_places` gives them."""

    samples: fx.Node
    positions: fx.Node
    is_real: fx.Node


class Rows:
    """A value's rows are a node of [rows, *shape], where the shape lacks the factors for samples and positions.

    They are in the order of the values of `pad`. A row that the padded form does not hold has anything finite.
    """

    def __init__(self, editor: Editor, cells: Cells, pad: Pad, in_triton: bool) -> None:
        self._editor, self._call, self._cells, self._pad, self._in_triton = editor, editor.call, cells, pad, in_triton
        self.layouts, self._length = Layouts(cells.sizes), cells.length_in(pad, cells.sample)
        self.count = example(pad.values).size(0)
        self.samples, self.padded_length = example(pad.node).shape[:2]
        self.offsets = self._offsets_of(pad)
        self.places = self.places_in(self.offsets, self.count)
        self.products: list[Value] = []  # the score matrices that these rows do without
        self.dropouts: list[Value] = []  # whose numbers they draw instead
        self._found: dict[tuple[Value, Layout], fx.Node] = {}
        self._noises: dict[Value, fx.Node] = {}

    def places_in(self, offsets: fx.Node, count: Any) -> Places:
        found = self._call(row_places, offsets, count, self.padded_length)
        return Places(*(self._call(operator.getitem, found, part) for part in range(len(Places._fields))))

    def rows_at(self, places: Places, offsets: fx.Node) -> fx.Node:
        return self._call(operator.add, self._call(aten.index.Tensor, offsets, [places.samples]), places.positions)

    def only_real(self, rows: fx.Node) -> fx.Node:
        is_real = self._call(torch.reshape, self.places.is_real, [self.count] + [1] * (example(rows).dim() - 1))
        return self._call(torch.where, is_real, rows, 0)

    def shares_rows(self, bounds: Value, has_offsets: bool, count: Any) -> bool:
        """For histories of the same lengths: whether each also starts where it does here."""
        cells, own = self._cells, self._cells.values.read(self._pad.bounds, self._pad.node)
        is_alike = cells.first_row(bounds, has_offsets) is cells.first_row(own, self._pad.has_offsets)
        return is_alike and cells.sizes.of(count) is cells.sizes.of(self.count)

    def _offsets_of(self, pad: Pad) -> fx.Node:
        bounds = self._cells.values.read(pad.bounds, pad.node)
        offsets = bounds if pad.has_offsets else self._call(exclusive_sums, bounds)
        return self._call(checked_offsets, offsets, example(pad.values).size(0), users_line(pad.node))

    def of(self, value: Value, layout: Layout) -> fx.Node:
        if (value, layout) not in self._found:
            shape = [self.count, *self.layouts.row_shape(value, layout)]
            rows = self._computed(value, layout) if value.fake.is_floating_point() else None
            if rows is None:
                value.node.meta.setdefault("obstacle", f"{value} reads its padded result")
                rows = self._gathered(self._editor.node_for(value), self.layouts.sizes.shape(value), layout)
            self._found[value, layout] = self._editor.cast(self._call(torch.reshape, rows, shape), value.fake.dtype)
        return self._found[value, layout]

    def _computed(self, value: Value, layout: Layout) -> fx.Node | None:
        """The result need not have its final shape."""
        if not value.name:
            return self._unpadded(value, layout)
        if views.is_reshape(value):
            before = self.layouts.before_reshape(value, layout)
            return before and self.of(value.input, before)
        if value.name in views.PERMUTATIONS:
            order = views.permutation(value)
            rows = self.of(value.input, self.layouts.moved(layout, order.__getitem__, value.input))
            return self._call(torch.permute, rows, [0, *(dim + 1 for dim in order)])
        if value.name == "expand":
            rows = self._operand(value.input, value, layout)
            return self._call(aten.expand.default, rows, [self.count, *self.layouts.row_shape(value, layout)])
        if value.name == "dropout":
            return self._dropout(value, layout)
        if value.name in _ALSO_POINTWISE or torch.Tag.pointwise in value.op.tags:
            given = {name: self._operand(each, value, layout) for name, each in value.given.items()}
            return self._editor.repeat(value, given) if value.inputs[0].fake.device == value.fake.device else None
        if value.name == "bmm":
            return self._attention(value, layout)
        if value.name in ("mm", "addmm"):
            return self._linear(value, layout)
        return self._along_other_dims(value, layout)

    def _unpadded(self, value: Value, layout: Layout) -> fx.Node | None:
        cells, pad = self._cells, pad_at(value.node)
        if not pad or value.copy_before or layout != self.layouts.leading(value):
            return None
        if cells.length_in(pad, cells.sample) is not self._length:
            return None
        values = cells.values.read(pad.values, pad.node, looks_inside=False)
        if self.shares_rows(cells.values.read(pad.bounds, pad.node), pad.has_offsets, values.fake.size(0)):
            return self.only_real(self._editor.node_for(values))
        return self._call(take_rows, values, self.rows_at(self.places, self._offsets_of(pad)), self.places.is_real)

    def _gathered(self, padded: fx.Node, shape: Any, layout: Layout) -> fx.Node:
        samples_first, (before, between, after) = self.layouts.other_factors(shape, layout)
        order = 1 if samples_first else -1
        outer, inner = (self.samples, self.padded_length)[::order]
        major, minor = (self.places.samples, self.places.positions)[::order]
        factored = self._call(torch.reshape, padded, [before, outer, between, inner, after])
        by_cell = self._call(torch.permute, factored, [1, 3, 0, 2, 4])
        flat = self._call(torch.reshape, by_cell, [outer * inner, before * between * after])
        index = self._call(operator.add, self._call(operator.mul, major, inner), minor)
        return self._call(take_rows, flat, index, self.places.is_real)

    def _operand(self, operand: Any, result: Value, layout: Layout) -> Any:
        """Something that broadcasts with the result's rows as the operand did with the result."""
        if not isinstance(operand, Value):
            return operand
        sizes, missing = self.layouts.sizes, result.fake.dim() - operand.fake.dim()
        own, whole = (*map(sizes.of, [1] * missing), *sizes.shape(operand)), sizes.shape(result)
        if all(own[dim].equals(1) for dim in layout.dims):
            return operand
        shape = tuple(whole[dim] if dim in layout.dims else size for dim, size in enumerate(own))
        if not missing and shape == own:
            return self.of(operand, layout)
        expanded = [size if dim in layout.dims else -1 for dim, size in enumerate(result.fake.shape)]
        unsqueezed = self._call(torch.reshape, operand, [1] * missing + list(operand.fake.shape))
        rows = self._gathered(self._call(aten.expand.default, unsqueezed, expanded), shape, layout)
        return self._call(torch.reshape, rows, [self.count, *self.layouts.without_rows(shape, layout)])

    def _dropout(self, value: Value, layout: Layout) -> fx.Node:
        """The numbers are drawn where they were, for the padded shape, so they are eager's."""
        editor, node = self._editor, value.node
        if value not in self._noises:
            ones = editor.call_before(node, torch.fill, editor.empty_like(example(node.args[0]), node), 1)
            self._noises[value] = editor.call_before(node, node.target, ones, *node.args[1:], **node.kwargs)  # type: ignore[arg-type]
            self.dropouts.append(value)
        rows = self.of(value.input, layout)
        noise = self._gathered(self._noises[value], self.layouts.sizes.shape(value), layout)
        return self._call(operator.mul, rows, self._call(torch.reshape, noise, list(example(rows).shape)))

    def _linear(self, value: Value, layout: Layout) -> fx.Node | None:
        *bias, x, matrix = value.inputs
        is_plain = value.given.get("alpha", 1) == value.given.get("beta", 1) == 1
        if layout.dims != {0} or not is_plain or any(each.fake.dim() != 1 for each in bias):
            return None
        weight = matrix.input if matrix.name == "t" else self._call(torch.t, matrix)
        return self._call(functional.linear, self.of(x, layout), weight, *bias)

    def _along_other_dims(self, value: Value, layout: Layout) -> fx.Node | None:
        """Operations along dimensions that hold neither samples nor positions."""
        given = dict(value.given)
        if value.name == "native_layer_norm":
            if value.part or max(layout.dims) >= value.fake.dim() - len(given["normalized_shape"]):
                return None
            return self._editor.repeat(value, given | {"input": self.of(value.input, layout)})
        dims_name = "dims" if value.name == "flip" else "dim"
        if value.name not in (*views.RUNS, *_ALONG_DIMS, "cat", "stack") or given.get(dims_name) in (None, []):
            return None
        source, is_list = value.inputs[0], isinstance(given[dims_name], list)
        rank = max(source.fake.dim(), value.fake.dim())
        dims = [dim % rank for dim in (given[dims_name] if is_list else [given[dims_name]])]
        others = [dim for dim in range(rank) if dim not in dims]
        sizes = self.layouts.sizes
        if value.name == "slice" and sizes.shape(value) == sizes.shape(source):
            return self.of(source, layout)
        if value.fake.dim() < rank:
            before = self.layouts.moved(layout, others.__getitem__, source)
        elif layout.dims & {*dims} or len({each.fake.dim() for each in value.inputs}) > 1:
            return None
        else:
            before = self.layouts.moved(layout, others.index, source) if value.name == "stack" else layout
        rows = [self.of(each, before) for each in value.inputs]
        given[next(iter(given))] = rows if value.name in ("cat", "stack") else rows[0]
        given[dims_name] = [dim + 1 for dim in dims] if is_list else dims[0] + 1
        return self._editor.repeat(value, given)

    def _attention(self, value: Value, layout: Layout) -> fx.Node | None:
        cells, sizes, position_dim = self._cells, self.layouts.sizes, layout.position.dim
        if sizes.shape(value.input)[2] is not sizes.padded_length or position_dim == 0 or layout.sample.dim != 0:
            return None
        heads, *matrix = self.layouts.row_shape(value, layout)
        try:
            head = counter("head", sizes.of(heads))
            if matrix[position_dim - 1] != 1:
                raise Obstacle("its heads share their keys in one product")
            if value.fake.dtype not in _KERNEL_TYPES:
                raise Obstacle(f"there is no jagged kernel for {value.fake.dtype}")
            group = self.layouts.batch_index(layout, cells.sample, head)
            attention = read_attention(Side(value, position_dim), group, cells, self._length)
            if sizes.shape(attention.product)[0] is not sizes.shape(value)[0]:
                raise Obstacle("its two products have different numbers of heads")
        except Obstacle as obstacle:
            value.node.meta["obstacle"] = str(obstacle)
            return None
        by_head = functools.partial(self._by_head, layout, heads)
        text, operands, symbols = attention.program
        self.products.append(attention.product)
        sides = map(by_head, (attention.query, attention.key, attention.value))
        return self._call(
            jagged_attention, *sides, self.offsets, self.padded_length, text, operands, symbols, self._in_triton
        )

    def _by_head(self, layout: Layout, heads: int, side: Side) -> fx.Node:
        rows = self.of(side.value, layout._replace(position=layout.position._replace(dim=side.position_dim)))
        return self._call(torch.reshape, rows, [self.count, heads, example(rows).shape[2:].numel()])
