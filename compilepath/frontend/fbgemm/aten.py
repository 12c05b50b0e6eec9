"""The FBGEMM operators that TorchRec and models call around their tables, in ATen's and ours, for export."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compilepath._compat.shapes import check
from compilepath.embedding.ops.jagged import check_key_bounds, pad_runs, positions_of, read_size, segment_of_each
from compilepath.embedding.ops.ranges import asserted, within
from compilepath.errors import ExportError
from compilepath.frontend.columns import regroup
from compilepath.frontend.traced import constant_token, numbered_keys


def _regroup(pooled_embs: Any, keys: Any, lengths: Any, groups: Any, *unused: Any) -> list[Tensor]:
    if isinstance(keys, Tensor):
        raise ExportError("permute_multi_embedding has precomputed arguments; use KeyedTensor.regroup")
    return regroup(pooled_embs, keys, lengths, groups)


def _complete_cumsum(t_in: Tensor) -> Tensor:
    return torch.cat([t_in.new_zeros((*t_in.shape[:-1], 1)), t_in.cumsum(-1, dtype=t_in.dtype)], -1)


def _inclusive_cumsum(t_in: Tensor) -> Tensor:
    return t_in.flatten().cumsum(0, dtype=t_in.dtype).view_as(t_in)


def _checked_bounds(values: Tensor, lengths: Tensor, keys: int = 1) -> tuple[Tensor, Tensor]:
    return check_key_bounds(constant_token(numbered_keys(keys)), values, lengths, None, None, keys, [])[:2]


def _bags_and_places(lengths: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """For each element, its bag and its position there."""
    elements = torch.arange(total, device=lengths.device)
    _, offsets = _checked_bounds(elements, lengths)
    bags = segment_of_each(offsets, total)
    return bags, elements - offsets[bags]


def _offsets_range(offsets: Tensor, range_size: int) -> Tensor:
    lengths = torch.cat([offsets, offsets.new_full((1,), range_size)]).diff()
    return _bags_and_places(lengths, range_size)[1].to(offsets.dtype)


def _only(per_dim: Sequence[Any]) -> Any:
    if len(per_dim) != 1:
        raise ExportError(f"a tensor with {len(per_dim)} jagged dimensions cannot be exported")
    return per_dim[0]


def _to_padded(values: Tensor, offsets: Any, max_lengths: Any, padding_value: float = 0.0) -> Tensor:
    bounds, length = _only(offsets).long(), _only(max_lengths)
    bags = torch.arange(bounds.size(0) - 1, device=bounds.device)
    firsts, ends = bounds[bags], bounds[bags + 1]
    asserted((firsts >= 0) & (firsts <= ends) & (ends <= values.size(0)), "offsets fall, or point past the values")
    check(length >= 0)
    return pad_runs(values, firsts, ends - firsts, length, padding_value)


def _to_dense(values: Tensor, offsets: Tensor, max_sequence_length: int, padding_value: float = 0.0) -> Tensor:
    return _to_padded(values, [offsets], [max_sequence_length], padding_value)


def _dense_to_jagged(dense: Tensor, x_offsets: Any, total_L: int | None = None) -> tuple[Tensor, Any]:
    lengths, longest = _only(x_offsets).long().diff(), dense.size(1)
    bags, places = _bags_and_places(lengths, read_size(lengths.sum(), "ids") if total_L is None else total_L)
    rows = torch.cat([dense.flatten(0, 1), dense.new_zeros((1, *dense.shape[2:]))])
    last = rows.size(0) - 1
    return rows[torch.where(places < longest, bags * longest + places, last).clamp(max=last)], x_offsets


def _permute_2d(
    permute: Tensor, lengths: Tensor, values: Tensor, weights: Tensor | None = None, permuted_lengths_sum: Any = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    first_bags, offsets = _checked_bounds(values, lengths.flatten(), lengths.size(0))
    chosen = within(permute.long(), lengths.size(0), False, None, "a permutation names a key that does not exist")
    at = positions_of(offsets[first_bags], chosen, None, "ids")
    return lengths[chosen], values[at], None if weights is None else weights[at]


def _index_select(values: Tensor, index: Tensor) -> Tensor:
    index = within(index, values.size(0), False, None, "inverse_indices point outside their feature")
    return torch.cat([values, values.new_zeros((1, *values.shape[1:]))])[index]  # there may be no rows


_FORMS: dict[str, Callable[..., Any]] = {
    "asynchronous_complete_cumsum": _complete_cumsum,
    "asynchronous_inclusive_cumsum": _inclusive_cumsum,
    "asynchronous_exclusive_cumsum": lambda t_in: _inclusive_cumsum(t_in) - t_in,
    "offsets_range": _offsets_range,
    "jagged_to_padded_dense": _to_padded,
    "jagged_2d_to_dense": _to_dense,
    "jagged_1d_to_dense": _to_dense,
    "dense_to_jagged": _dense_to_jagged,
    "permute_2D_sparse_data": _permute_2d,
    "group_index_select_dim0": lambda input_group, indices_group: list(map(_index_select, input_group, indices_group)),
    "regroup_keyed_tensor": _regroup,
    # Only `permute_multi_embedding` reads the result, so the lists themselves will do.
    "kt_regroup_arguments": lambda emb, keys, lengths, groups: (keys, lengths, groups, None),
    "permute_multi_embedding": _regroup,
}


def replacements() -> dict[Any, Callable[..., Any]]:
    """By operator. There are none unless FBGEMM has been imported."""
    forms = {getattr(torch.ops.fbgemm, name): form for name, form in _FORMS.items() if hasattr(torch.ops.fbgemm, name)}
    return forms | {packet.default: form for packet, form in forms.items()}
