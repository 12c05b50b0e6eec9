"""Recognises padding, and says how long each history is in terms that a mask's comparison will share."""

from typing import Any, NamedTuple

import torch
from torch import fx

from compilepath.compiler.nodes import example
from compilepath.compiler.rewrites.attention.values import Value
from compilepath.embedding.indices import operation_name
from compilepath.embedding.ops.jagged import pad_rows

_PADS = {
    "jagged_to_padded_dense": ("values", "offsets", "max_lengths", "padding_value"),
    "jagged_2d_to_dense": ("values", "offsets", "max_sequence_length"),
    "jagged_1d_to_dense": ("values", "offsets", "max_sequence_length", "padding_value"),
}
_INDEX_TYPES = (torch.int32, torch.int64)


class Pad(NamedTuple):
    node: fx.Node
    values: fx.Node
    bounds: fx.Node  # the offsets, or the lengths
    has_offsets: bool
    padding: float


def fbgemm_name(node: fx.Node) -> str:
    return operation_name(node.target) if (getattr(node.target, "__module__", None) or "").endswith("fbgemm") else ""


def named_arguments(node: fx.Node, names: tuple[str, ...]) -> dict[str, Any]:
    return dict(zip(names, node.args), **node.kwargs)


def pad_at(node: fx.Node) -> Pad | None:
    given: Any
    if node.target is pad_rows:
        given = named_arguments(node, ("values", "lengths", "width", "padding"))
        return Pad(node, given["values"], given["lengths"], False, given["padding"])
    if fbgemm_name(node) not in _PADS:
        return None
    given = named_arguments(node, _PADS[fbgemm_name(node)])
    offsets = given["offsets"] if isinstance(given["offsets"], list | tuple) else [given["offsets"]]
    padding = given.get("padding_value", 0)
    is_plain = len(offsets) == 1 and example(offsets[0]).dim() == 1 and isinstance(padding, int | float)
    return Pad(node, given["values"], offsets[0], True, padding) if is_plain else None


def summed_lengths(offsets: Value) -> Value | None:
    """The lengths, if the offsets are a zero and then their running totals."""
    offsets = _uncast(offsets)
    if offsets.name == "cat" and len(offsets.inputs) == 2 and _is_one_zero(_uncast(offsets.inputs[0])):
        totals = _uncast(offsets.inputs[1])
    elif offsets.name == "constant_pad_nd" and offsets.given["pad"] == [1, 0] and offsets.given["value"] == 0:
        totals = _uncast(offsets.input)
    else:
        return None
    return totals.input if totals.name == "cumsum" and totals.input.fake.dtype in _INDEX_TYPES else None


def _uncast(value: Value) -> Value:
    while value.name in ("to_copy", "clone", "alias", "detach") and value.input.fake.dtype in _INDEX_TYPES:
        value = value.input
    return value


def _is_one_zero(value: Value) -> bool:
    return value.name in ("zeros", "new_zeros") and list(map(str, value.fake.shape)) == ["1"]
