"""The ways in which a model drops or blanks the padded rows of a result, each with its jagged replacement."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from compilepath._compat.compiler import was_written
from compilepath.compiler.nodes import example, users_line
from compilepath.compiler.rewrites.attention import proof
from compilepath.compiler.rewrites.attention.cells import Cells
from compilepath.compiler.rewrites.attention.editor import Editor
from compilepath.compiler.rewrites.attention.histories import Pad, fbgemm_name, named_arguments
from compilepath.compiler.rewrites.attention.layouts import Layouts
from compilepath.compiler.rewrites.attention.rows import Rows
from compilepath.compiler.rewrites.attention.values import Obstacle, Value, storages, writes_first_argument
from compilepath.dense.attention.expression import counter, substitute
from compilepath.embedding.indices import operation_name
from compilepath.embedding.ops.jagged import read_size
from compilepath.embedding.ops.padding import checked_offsets, padded_places, take_rows

_BLANKING = ("mul", "imul", "masked_fill", "where")
_FLATTENING = ("squeeze", "flatten", "view", "reshape", "getitem")


class Context(NamedTuple):
    node: fx.Node  # that unpads
    pad: Pad
    cells: Cells
    editor: Editor
    rows: Callable[[], Rows]  # its first call adds nodes


# Returns the node that replaces `context.node`, or None if that does not unpad the histories of `context.pad`.
Unpadding = Callable[[Context], fx.Node | None]


def unpadding_at(node: fx.Node) -> Unpadding | None:
    name = operation_name(node.target) if node.op.startswith("call") else ""
    if fbgemm_name(node) == "dense_to_jagged":
        return _by_offsets
    if not isinstance(example(node), Tensor) or not example(node).is_floating_point():
        return None
    if name in ("getitem", "index_select") and _selecting_mask(node):
        return _by_selection
    return _by_blanking if name in _BLANKING else None


def _by_offsets(context: Context) -> fx.Node | None:
    node, pad, cells, editor, _ = context
    given = named_arguments(node, ("dense", "x_offsets", "total_L"))
    dense, offsets = cells.values.read(given["dense"], node), cells.values.read(given["x_offsets"][0], node)
    layout = Layouts(cells.sizes).leading(dense)
    if len(given["x_offsets"]) != 1 or not layout or layout.dims != {0, 1}:
        return None
    if cells.length_from(offsets, cells.sample) is not cells.length_in(pad, cells.sample):
        raise Obstacle("it is not known to be unpadded with the offsets that padded it")
    rows, (count, *row_shape) = context.rows(), example(node)[0].shape
    result = editor.call(torch.reshape, rows.of(dense, layout), [rows.count, *row_shape])
    if rows.shares_rows(offsets, True, count):
        return rows.only_real(result)
    if given.get("total_L") is None:
        checked = editor.call(checked_offsets, offsets, rows.count, users_line(node))
        total = editor.call_in_place_of(node, count, read_size, editor.call(operator.getitem, checked, -1), "items")
    else:
        total = given["total_L"]
        checked = editor.call(checked_offsets, offsets, total, users_line(node))
    places = rows.places_in(checked, total)
    return editor.call(take_rows, result, rows.rows_at(places, rows.offsets), places.is_real)


def _subscripts(node: fx.Node) -> list[Any]:
    """The tensors that index the first dimensions, if the others are left whole."""
    if operation_name(node.target) == "index_select":
        return list(node.args[2:]) if node.args[1:2] == (0,) else []
    items = list(node.args[1]) if isinstance(node.args[1], tuple) else [node.args[1]]
    while items and items[-1] in (..., slice(None)):
        items.pop()
    return items if all(isinstance(example(each), Tensor) for each in items) else []


def _selecting_mask(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The mask of `x[mask]`, or of an index that `nonzero` made from one, with the node that reads it."""
    items = _subscripts(node)
    if len(items) == 1 and example(items[0]).dtype == torch.bool:
        return items[0], node
    sources = {_nonzero_behind(each, part, len(items)) for part, each in enumerate(items)}
    source: Any = sources.pop() if len(sources) == 1 else None
    return source and (source.args[0], source)


def _nonzero_behind(index: Any, part: int, parts: int) -> fx.Node | None:
    """The call, if the index is all that it found along dimension `part` of `parts`."""
    if index.op == "placeholder" or operation_name(index.target) not in _FLATTENING or example(index).dim() != 1:
        return None
    source = index.args[0]
    is_search = operation_name(source.target) in ("nonzero", "where") and len(source.args) == 1
    if not is_search or example(source.args[0]).dim() != parts or example(source.args[0]).dtype != torch.bool:
        return None
    if index.target is operator.getitem:
        is_whole = index.args[1] == (part if isinstance(example(source), tuple) else (slice(None), part))
    else:
        is_whole = parts == 1
    return source if is_whole and not was_written(example(index)) else None


def _by_selection(context: Context) -> fx.Node | None:
    node, _, cells, editor, _ = context
    mask, dense = cells.values.read(*_selecting_mask(node)), cells.values.read(node.args[0], node)  # type: ignore[misc, arg-type]
    layouts = Layouts(cells.sizes)
    layout = layouts.leading(dense)
    if not layout or layouts.leading(mask) != layout or mask.fake.dim() != len(layout.dims):
        return None
    if not _in_padding(mask, context).equals(0):
        raise Obstacle("the mask that unpads it is not known to come from the lengths that padded it")
    rows = context.rows()
    result = editor.call(torch.reshape, rows.of(dense, layout), [rows.count, *example(node).shape[1:]])
    numbers = editor.call(torch.reshape, _padded_places(rows, editor)[0], list(mask.fake.shape))
    items = _subscripts(node)
    index = items[0] if len(items) == 1 else tuple(items)
    fake = example(numbers).new_empty(example(node).shape[:1])
    chosen = editor.call_in_place_of(node, fake, operator.getitem, numbers, index)
    return editor.call(take_rows, result, chosen, editor.call(operator.ge, chosen, 0))


def _by_blanking(context: Context) -> fx.Node | None:
    node, _, cells, editor, _ = context
    result = cells.values.read(node, node.next)
    layout = Layouts(cells.sizes).leading(result)
    if not layout or not result.name or (writes_first_argument(node) and _is_seen_by_another_name(node)):
        return None
    low, high = proof.bounds_if_finite(_in_padding(result, context), {})
    if low != high:
        return None
    rows, shape = context.rows(), list(result.fake.shape)
    numbers, is_real = _padded_places(rows, editor)
    padded = editor.call(take_rows, rows.of(result, layout), numbers, is_real)
    is_real = editor.call(torch.reshape, is_real, [-1] + [1] * (example(padded).dim() - 1))
    return editor.call(torch.reshape, editor.call(torch.where, is_real, padded, low), shape)


def _is_seen_by_another_name(write: fx.Node) -> bool:
    earlier = [node for node in write.graph.nodes if node < write and storages(node) & storages(write)]
    return any(node.op == "placeholder" or any(user > write for user in node.users) for node in earlier)


def _in_padding(value: Value, context: Context) -> Any:
    """What a tensor of [samples, positions, ...] holds in its padded rows."""
    cells, shape = context.cells, context.cells.sizes.shape(value)
    is_flat = shape[:2] != (cells.sizes.samples, cells.sizes.padded_length)
    place = (cells.sample * cells.sizes.padded_length + cells.query,) if is_flat else (cells.sample, cells.query)
    channels = (counter(("channel", dim), size) for dim, size in enumerate(shape[len(place) :]))
    facts = proof.Places(cells, cells.length_in(context.pad, cells.sample)).padded_query
    return substitute(cells.at(value, (*place, *channels)), facts)


def _padded_places(rows: Rows, editor: Editor) -> tuple[fx.Node, fx.Node]:
    found = editor.call(padded_places, rows.offsets, rows.padded_length)
    return editor.call(operator.getitem, found, 0), editor.call(operator.getitem, found, 1)
