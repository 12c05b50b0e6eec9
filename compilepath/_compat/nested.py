"""The plain tensors inside a nested tensor of the jagged layout."""

from typing import Any

import torch
from torch import Tensor, fx

from compilepath._compat.probe import require

_NestedTensor = require("torch.nested._internal.nested_tensor:NestedTensor")
_tracing_context = require("torch._guards:TracingContext.get")
# What `torch.nested.nested_tensor_from_jagged` is in Dynamo's graph.
FROM_JAGGED = require("torch.nested._internal.nested_tensor:nested_view_from_values_offsets_lengths")
# The names of its parts. The last may be None; its length is that of the longest sequence.
VALUES, OFFSETS, LONGEST = "_values", "_offsets", "_max_seqlen_tensor"


def is_packed(tensor: Any) -> bool:
    """Whether its second dim is the ragged one, with no holes between the sequences."""
    return isinstance(tensor, _NestedTensor) and tensor._ragged_idx == 1 and tensor.lengths() is None


def is_ragged_size(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and size.node.is_nested_int()


def stand_for_part(placeholder: fx.Node, example: Tensor, tensor: Tensor, part: str) -> None:
    """Makes an input of Dynamo's graph take this part of a nested tensor, with the symbols that Dynamo gave it."""
    contexts = _tracing_context().tensor_to_context
    context = contexts[getattr(tensor, part)] = contexts[tensor].inner_contexts[part]
    placeholder.meta.update(example_value=getattr(example, part), tensor_dict={})
    placeholder.type, placeholder._dynamo_source = Tensor, context.tensor_source  # type: ignore[attr-defined]
