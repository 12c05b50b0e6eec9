"""The FBGEMM operators that TorchRec and models call around their tables, in ATen."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compilepath._compat.export import assume_size, size_from
from compilepath.frontend.export import Adapters
from compilepath.frontend.export.errors import ExportError
from compilepath.frontend.export.scope import forbid
from compilepath.frontend.export.segments import (
    Segments,
    Size,
    count_to,
    differences,
    owners,
    padded,
    running_total,
    take,
)
from compilepath.frontend.export.tables import gather_columns


def regroup(
    pooled_embs: Sequence[Tensor],
    keys: Sequence[Sequence[str]],
    lengths: Sequence[Sequence[int]],
    groups: Sequence[Sequence[str]],
    dim: int = 1,
) -> list[Tensor]:
    blocks = {key: block for block, key in enumerate(key for part in keys for key in part)}
    widths = [width for part in lengths for width in part]
    return [gather_columns(pooled_embs, widths, [blocks[key] for key in group], dim) for group in groups]


def _regroup_arguments(emb: Tensor, keys: Any, lengths: Any, groups: Any) -> tuple[Any, ...]:
    """Only `permute_multi_embedding` reads the result, so the lists themselves will do."""
    return keys, lengths, groups, None


def _permute_multi_embedding(pooled_embs: Any, permutes: Any, in_shapes: Any, out_shapes: Any, out_lengths: Any) -> Any:
    if isinstance(permutes, Tensor):
        raise ExportError("permute_multi_embedding has precomputed arguments; use KeyedTensor.regroup")
    return regroup(pooled_embs, permutes, in_shapes, out_shapes)


def _complete_cumsum(t_in: Tensor) -> Tensor:
    return torch.cat([t_in.new_zeros((*t_in.shape[:-1], 1)), t_in.cumsum(-1, dtype=t_in.dtype)], -1)


def _inclusive_cumsum(t_in: Tensor) -> Tensor:
    return t_in.flatten().cumsum(0, dtype=t_in.dtype).view_as(t_in)


def _offsets_range(offsets: Tensor, range_size: Size) -> Tensor:
    lengths = differences(torch.cat([offsets, offsets.new_full((1,), range_size)]))
    return Segments(lengths, range_size, 1).places().to(offsets.dtype)


def _only(per_dim: Sequence[Any]) -> Any:
    if len(per_dim) != 1:
        raise ExportError(f"a tensor with {len(per_dim)} jagged dimensions cannot be exported")
    return per_dim[0]


def _to_padded(values: Tensor, offsets: Any, max_lengths: Any, padding_value: float = 0.0) -> Tensor:
    edges, width = _only(offsets).long(), assume_size(_only(max_lengths))
    bags = count_to(edges.size(0) - 1, edges)
    firsts, ends = take(edges, bags), take(edges, bags + 1)
    forbid((firsts < 0) | (ends < firsts) | (ends > values.size(0)), "offsets fall, or point past the values")
    return padded(values, firsts, ends, width, padding_value)


def _2d_to_dense(values: Tensor, offsets: Tensor, max_sequence_length: Size) -> Tensor:
    return _to_padded(values, [offsets], [max_sequence_length])


def _1d_to_dense(values: Tensor, offsets: Tensor, max_sequence_length: Size, padding_value: float) -> Tensor:
    return _to_padded(values, [offsets], [max_sequence_length], padding_value)


def _dense_to_jagged(dense: Tensor, x_offsets: Any, total_L: Size = None) -> tuple[Tensor, Any]:
    lengths = differences(_only(x_offsets).long())
    segments = Segments(lengths, size_from(lengths.sum()) if total_L is None else total_L, 1)
    places, width = segments.places(), dense.size(1)
    rows = torch.cat([dense.flatten(0, 1), dense.new_zeros((1, *dense.shape[2:]))])
    last = rows.size(0) - 1
    index = owners(differences(segments.starts), segments.total) * width + places
    return take(rows, torch.where(places < width, index, last).clamp(max=last)), x_offsets


def _permute_2d(
    permute: Tensor, lengths: Tensor, values: Tensor, weights: Tensor | None = None, permuted_lengths_sum: Size = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    segments = Segments(lengths.flatten(), values.size(0), lengths.size(0))
    forbid((permute < 0) | (permute >= segments.keys), "a permutation names a key that does not exist")
    permute = permute.long().clamp(0, segments.keys - 1)
    counts = take(segments.id_counts, permute)
    total = size_from(counts.sum()) if permuted_lengths_sum is None else permuted_lengths_sum
    key = owners(counts, total)
    index = count_to(total, key) - take(running_total(counts), key) + take(take(segments.first_ids, permute), key)
    return take(lengths, permute), take(values, index), None if weights is None else take(weights, index)


_OPERATORS = {
    "asynchronous_complete_cumsum": _complete_cumsum,
    "asynchronous_inclusive_cumsum": _inclusive_cumsum,
    "asynchronous_exclusive_cumsum": lambda t_in: _inclusive_cumsum(t_in) - t_in,
    "offsets_range": _offsets_range,
    "jagged_to_padded_dense": _to_padded,
    "jagged_2d_to_dense": _2d_to_dense,
    "jagged_1d_to_dense": _1d_to_dense,
    "dense_to_jagged": _dense_to_jagged,
    "permute_2D_sparse_data": _permute_2d,
    "group_index_select_dim0": lambda input_group, indices_group: [
        _index_select(values, index) for values, index in zip(input_group, indices_group)
    ],
    "regroup_keyed_tensor": regroup,
    "kt_regroup_arguments": _regroup_arguments,
    "permute_multi_embedding": _permute_multi_embedding,
}


def _index_select(values: Tensor, index: Tensor) -> Tensor:
    forbid((index < 0) | (index >= values.size(0)), "inverse_indices point outside their feature")
    return take(torch.cat([values, values.new_zeros((1, *values.shape[1:]))]), index.clamp(0, values.size(0)))


def register(adapters: Adapters) -> None:
    for name, traced in _OPERATORS.items():
        packet = getattr(torch.ops.fbgemm, name, None)
        if packet is not None:
            adapters.operators |= {packet: traced, packet.default: traced}
