"""Traceable methods for `KeyedJaggedTensor` and `JaggedTensor`.

None reads or fills the objects' caches: those hold Python numbers that change with every batch. Sizes that depend on
data come from `read_size`, so that they leave the graph when the model does not use them.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torchrec import JaggedTensor, KeyedJaggedTensor
from torchrec.sparse.jagged_tensor import ComputeKJTToJTDict

from compilepath._compat.tracing import while_tracing
from compilepath.embedding.checks import bag_counts, check_keys
from compilepath.embedding.ops.jagged import (
    check_key_bounds,
    copy_of_run,
    exclusive_sums,
    pad_rows,
    read_size,
    segment_of_each,
    view_of_run,
)
from compilepath.frontend import shim
from compilepath.frontend.torchrec.batch import key_order, raw_bags, trace_bag_count, trace_keys, trace_samples
from compilepath.frontend.traced import Strides, strides_tensor

Original = Callable[..., Any]

_CACHES = ("stride", "stride_per_key", "length_per_key", "offset_per_key", "lengths_offset_per_key", "jt_dict")


def key_bounds(features: Any, longest: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
    """Each key's first bag, and each bag's first id."""
    token = trace_keys(features)
    while_tracing(_refuse_bad_sizes, features)
    ids, lengths, weights, bags_per_key, _ = raw_bags(features, weighted=True)
    weights = None if weights is None else weights.detach()
    return check_key_bounds(token, ids.detach(), lengths, weights, bags_per_key, len(features._keys), list(longest))[:2]


def _refuse_bad_sizes(features: Any) -> None:
    order, raw = key_order(features), raw_bags(features, weighted=True)
    check_keys(order, raw)
    bag_counts(order, raw)


def select_keys(features: Any, indices: Sequence[int]) -> KeyedJaggedTensor:
    """As `permute`. A mere reordering needs no new symbol, and any other choice one for its total."""
    first_bags, offsets = key_bounds(features)
    ids, lengths, weights, bags_per_key, _ = raw_bags(features, weighted=True)
    keys, everything = [features._keys[index] for index in indices], list(range(len(features._keys)))
    if list(indices) != everything:
        chosen = torch.tensor(indices, dtype=torch.int64, device=ids.device)
        reorders, name = sorted(indices) == everything, _name(keys)
        at = _positions(offsets[first_bags], chosen, ids.size(0) if reorders else None, f"ids[{name}]")
        ids, weights = ids[at], None if weights is None else weights[at]
        if bags_per_key is None:
            bags: int | None = len(keys) * _stride(None, features)
        else:
            bags, bags_per_key = lengths.size(0) if reorders else None, bags_per_key[list(indices)]
        lengths = lengths[_positions(first_bags, chosen, bags, f"bags[{name}]")]
    return KeyedJaggedTensor(keys, ids, weights, lengths, stride_per_key_per_rank=bags_per_key)


def _positions(bounds: Tensor, chosen: Tensor, total: int | None, name: str) -> Tensor:
    """Where the elements of the chosen segments are."""
    new_bounds = exclusive_sums(bounds.diff()[chosen])
    total = read_size(new_bounds[-1], name) if total is None else total
    shifts = torch.cat([bounds[chosen] - new_bounds[:-1], bounds[:1]])  # never empty
    return torch.arange(total, device=bounds.device) + shifts[segment_of_each(new_bounds, total)]


def _name(keys: Sequence[str]) -> str:
    return ",".join(keys) if len(keys) <= 2 else f"{keys[0]}..{keys[-1]}"


class _Cuts:
    """What all slices of one batch share, so that each adds little to the trace."""

    def __init__(self, features: Any) -> None:
        self.features = features
        self.first_bags, offsets = key_bounds(features)
        self.first_ids = offsets[self.first_bags]
        self.counts = self.first_ids.diff()
        self.raw = raw_bags(features, weighted=True)
        self.stride = _stride(None, features) if self.raw.bags_per_key is None else None

    def slice(self, begin: int, end: int) -> tuple[Tensor, Tensor | None, Tensor]:
        """The ids, weights and lengths of a run of keys."""
        ids, lengths, weights, _, _ = self.raw
        keys, first_ids = self.features._keys, self.first_ids
        name, single = _name(keys[begin:end]), end - begin == 1
        start = 0 if begin == 0 else read_size(first_ids[begin], f"start[{name}]")
        count = read_size(self.counts[begin] if single else first_ids[end] - first_ids[begin], f"ids[{name}]")
        if self.stride is not None:
            bags = self.stride if single else (end - begin) * self.stride
        elif single:
            bags = trace_bag_count(self.features, keys[begin])
        else:
            bags = read_size(self.first_bags[end] - self.first_bags[begin], f"bags[{name}]")
        own_weights = None if weights is None else view_of_run(weights, start, count)
        return view_of_run(ids, start, count), own_weights, copy_of_run(lengths, self.first_bags, begin, bags)


def _first_ids(features: Any) -> Tensor:
    first_bags, offsets = key_bounds(features)
    return offsets[first_bags]


def _getitem(original: Original, features: Any, key: str) -> JaggedTensor:
    index = _key_indices(original, features)[key]
    return JaggedTensor(*_Cuts(features).slice(index, index + 1))


def _to_dict(original: Original, features: Any, compute_offsets: bool = True) -> dict[str, JaggedTensor]:
    cuts = _Cuts(features)
    return {key: JaggedTensor(*cuts.slice(index, index + 1)) for index, key in enumerate(features._keys)}


def _split(original: Original, features: Any, segments: list[int]) -> list[KeyedJaggedTensor]:
    cuts, strides, parts, begin = _Cuts(features), features._stride_per_key_per_rank, [], 0
    for count in segments:
        end = begin + count
        if count == len(features._keys):
            parts.append(features)
        else:
            own = None if strides is None else strides[begin:end]
            tensors = cuts.slice(begin, end)
            parts.append(KeyedJaggedTensor(features._keys[begin:end], *tensors, stride_per_key_per_rank=own))
        begin = end
    return parts


def _permute(original: Original, features: Any, indices: list[int], indices_tensor: Any = None) -> KeyedJaggedTensor:
    positions = range(len(features._keys))
    return select_keys(features, [positions[index] for index in indices])


def _concat(original: Original, kjt_list: list[Any]) -> KeyedJaggedTensor:
    for features in kjt_list:
        trace_keys(features)
    parts = [raw_bags(features, weighted=True) for features in kjt_list]
    columns = list(zip(*parts))
    if not parts or any((column[0] is None) != (part is None) for column in columns for part in column):
        return original(kjt_list)  # for its error
    if parts[0].bags_per_key is None:
        strides = [_stride(None, features) for features in kjt_list if features._keys]
        assert all(stride == strides[0] for stride in strides), "strides must be consistent for all KJTs"
    ids, lengths, weights, bags_per_key, inverse = [None if each[0] is None else torch.cat(each) for each in columns]
    inverse_keys = [key for each in kjt_list if inverse is not None for key in each._inverse_indices[0]]
    return KeyedJaggedTensor(
        [key for features in kjt_list for key in features._keys],
        ids,
        weights,
        lengths,
        stride_per_key_per_rank=bags_per_key,
        inverse_indices=None if inverse is None else (inverse_keys, inverse),
    )


def _lengths(original: Original | None, jagged: Any) -> Tensor:
    return jagged._lengths if jagged._lengths is not None else jagged._offsets.diff()


def _offsets(original: Original, jagged: Any) -> Tensor:
    return jagged._offsets if jagged._lengths is None else exclusive_sums(jagged._lengths).to(jagged._lengths.dtype)


def _key_indices(original: Original, features: Any) -> dict[str, int]:
    return {key: index for index, key in enumerate(features._keys)}


def _stride(original: Original | None, features: Any) -> int:
    if not features._keys:
        return 0
    strides = features._stride_per_key_per_rank
    if strides is None:
        return trace_bag_count(features, features._keys[0])
    if features._inverse_indices is None:
        return read_size(strides.sum(1).max(), "stride")
    return trace_samples(features, features._keys[0])


def _stride_per_key(original: Original, features: Any) -> list[int]:
    if features._stride_per_key_per_rank is None:
        return [_stride(None, features)] * len(features._keys)
    return [trace_bag_count(features, key) for key in features._keys]


def _lengths_offset_per_key(original: Original, features: Any) -> list[int]:
    return [0, *accumulate(_stride_per_key(original, features))]


def _length_per_key(original: Original, features: Any) -> list[int]:
    counts = _first_ids(features).diff()
    return [read_size(counts[index], f"ids[{key}]") for index, key in enumerate(features._keys)]


def _offset_per_key(original: Original, features: Any) -> list[int]:
    ends = _first_ids(features)[1:]
    return [0, *(read_size(ends[index], f"end[{key}]") for index, key in enumerate(features._keys))]


def _stride_per_key_per_rank(original: Original, features: Any) -> list[list[int]]:
    tensor = features._stride_per_key_per_rank
    if tensor is None:
        return []
    ranks = range(tensor.size(1))
    strides = Strides(
        [[read_size(tensor[index, rank], f"bags[{key}]") for rank in ranks] for index, key in enumerate(features._keys)]
    )
    strides.tensor = tensor
    return strides


def _init(original: Original, features: Any, *args: Any, **kwargs: Any) -> None:
    kwargs = {name: value for name, value in kwargs.items() if name not in _CACHES}
    strides = kwargs.get("stride_per_key_per_rank")
    if isinstance(strides, list):
        kwargs["stride_per_key_per_rank"] = strides_tensor(strides)
    original(features, *args, **kwargs)


def _padded(jagged: Any, tensor: Tensor, desired_length: int | None = None, padding_value: float = 0.0) -> Tensor:
    lengths = _lengths(None, jagged)
    if jagged._lengths is None:
        tensor = tensor[
            (jagged._offsets[0] + torch.arange(tensor.size(0), device=tensor.device)).clamp(max=tensor.size(0) - 1)
        ]
    width = read_size(lengths.max(), "longest") if desired_length is None else desired_length
    return pad_rows(tensor, lengths, width, float(padding_value))


def _to_padded_dense(original: Original, jagged: Any, *args: Any, **kwargs: Any) -> Tensor:
    return _padded(jagged, jagged._values, *args, **kwargs)


def _to_padded_dense_weights(original: Original, jagged: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    return None if jagged._weights is None else _padded(jagged, jagged._weights, *args, **kwargs)


def _module_to_dict(original: Original, module: Any, keyed_jagged_tensor: Any) -> dict[str, JaggedTensor]:
    return keyed_jagged_tensor.to_dict()


def install() -> None:
    shim.redirect(ComputeKJTToJTDict, "forward", _module_to_dict)
    keyed = (
        *(_init, _getitem, _to_dict, _split, _permute, _concat, _lengths, _offsets, _key_indices, _stride),
        *(_stride_per_key, _stride_per_key_per_rank, _length_per_key, _offset_per_key, _lengths_offset_per_key),
    )
    names = {"_init": "__init__", "_getitem": "__getitem__", "_key_indices": "_key_indices"}
    for cls, methods in (
        (KeyedJaggedTensor, keyed),
        (JaggedTensor, (_lengths, _offsets, _to_padded_dense, _to_padded_dense_weights)),
    ):
        for method in methods:
            shim.redirect(cls, names.get(method.__name__, method.__name__[1:]), method)  # type: ignore[arg-type]
