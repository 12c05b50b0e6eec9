"""The methods of TorchRec's batch types, without FBGEMM operators and without a symbol for every key."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import ComputeKJTToJTDict, JaggedTensor, KeyedJaggedTensor, KeyedTensor

from compilepath._compat.export import assume_equal, assume_size, size_from
from compilepath.frontend.export import Adapters
from compilepath.frontend.export.counts import Counts, as_tensor
from compilepath.frontend.export.fbgemm_operators import regroup
from compilepath.frontend.export.scope import Patch, active, unchanging
from compilepath.frontend.export.segments import (
    Segments,
    bounded_strides,
    constant,
    count_to,
    differences,
    padded,
    take,
)

Original = Callable[..., Any]


def inverse_of(features: Any) -> tuple[list[str], Tensor] | None:
    inverse = features._inverse_indices
    return None if inverse is None or inverse[1].dim() == 1 else inverse  # an empty vector is TorchRec's "none"


def segments_of(features: Any) -> Segments:
    """Shared by all batches of the same structure, such as one that a feature processor gave new weights."""
    lengths, strides, total = features.lengths(), features._stride_per_key_per_rank, features._values.size(0)
    trace, key = active(), _structure(features)
    if key not in trace.cache:
        unchanging(lengths)
        counts = None if strides is None else bounded_strides(strides, lengths.numel()).sum(1).to(lengths.device)
        # The tensors are kept so that their ids stay theirs.
        trace.cache[key] = Segments(lengths.flatten(), total, len(features._keys), counts), lengths, strides
    return trace.cache[key][0]


def bound_sizes(features: Any) -> None:
    """A program rejects a bad batch at its end. Until then, the model must not meet a length of 2**40."""
    segments, strides = segments_of(features), features._stride_per_key_per_rank
    segments.first_ids  # noqa: B018 - checks the batch, whatever the model does with it
    features._lengths = segments.lengths = unchanging(segments.bounded_lengths())
    if strides is not None:
        features._stride_per_key_per_rank = bounded_strides(strides, segments.bags).to(strides.dtype)
    active().cache[_structure(features)] = segments, features._lengths, features._stride_per_key_per_rank


def _structure(features: Any) -> tuple[Any, ...]:
    return (
        id(features.lengths()),
        id(features._stride_per_key_per_rank),
        str(features._values.size(0)),
        len(features._keys),
    )


def _source(features: Any) -> tuple[Tensor, Tensor | None]:
    return unchanging(features._values), None if features._weights is None else unchanging(features._weights)


class Feature(JaggedTensor):
    """One key of a batch, or its embeddings. A part is cut out, and costs a symbol, only when the model reads it."""

    def __init__(
        self, features: Any, position: int, embed: Callable[[Tensor], Tensor] | None = None, with_ids: bool = False
    ) -> None:
        self._segments, self._position = segments_of(features), position
        self._all_ids, self._all_weights = _source(features)
        self._embed, self._with_ids, self._offsets = embed, with_ids, None

    def _once(self, name: str, make: Callable[[Sequence[int]], Tensor]) -> Tensor:
        """Two views of one key must agree on their sizes' symbols."""
        trace = active()
        key = (self._segments, self._position, name)
        if key not in trace.cache:
            trace.cache[key] = make([self._position])
        return trace.cache[key]

    def _cut(self, per_id: Tensor) -> Tensor:
        return unchanging(take(per_id, self._once("ids", self._segments.ids_of)))

    @cached_property
    def _values(self) -> Tensor:
        ids = self._cut(self._all_ids)
        return ids if self._embed is None else self._embed(ids)

    @cached_property
    def _lengths(self) -> Tensor:
        return unchanging(take(self._segments.lengths, self._once("bags", self._segments.bags_of)))

    @cached_property
    def _weights(self) -> Tensor | None:
        if self._embed is not None:
            return self._cut(self._all_ids) if self._with_ids else None
        return None if self._all_weights is None else self._cut(self._all_weights)

    def to_padded_dense(self, desired_length: Any = None, padding_value: float = 0.0) -> Tensor:
        if "_values" in vars(self):  # the model may have changed them
            return super().to_padded_dense(desired_length, padding_value)
        bags = self._once("bags", self._segments.bags_of)
        firsts, ends = take(self._segments.starts, bags), take(self._segments.starts, bags + 1)
        width = size_from((ends - firsts).max()) if desired_length is None else assume_size(desired_length)
        if self._embed is None:
            return padded(self._all_ids, firsts, ends, width, padding_value)
        rows = self._embed(padded(self._all_ids, firsts, ends, width, 0))
        return rows.masked_fill((count_to(width, rows) >= (ends - firsts).unsqueeze(1)).unsqueeze(2), padding_value)


def _init(original: Original, features: Any, *args: Any, **kwargs: Any) -> None:
    name, position = "stride_per_key_per_rank", 6
    if len(args) > position and isinstance(args[position], Sequence):
        args = (*args[:position], as_tensor(args[position]), *args[position + 1 :])
    elif isinstance(kwargs.get(name), Sequence):
        kwargs[name] = as_tensor(kwargs[name])
    original(features, *args, **kwargs)


def _lengths(original: Original, jagged: Any) -> Tensor:
    if jagged._lengths is None:
        jagged._lengths = differences(jagged._offsets)
    return jagged._lengths


def _to_padded(original: Original, jagged: Any, desired_length: Any = None, padding_value: float = 0.0) -> Any:
    """TorchRec 1.6 takes the longest length as a plain number, which a trace does not have."""
    width = size_from(jagged.lengths().max()) if desired_length is None else desired_length
    return original(jagged, width, padding_value)


def _sizes(features: Any, name: str, total: Any) -> list[Any]:
    trace, segments = active(), segments_of(features)
    if (segments, name) not in trace.cache:
        sizes = trace.cache[segments, name] = [size_from(count) for count in getattr(segments, name).unbind()]
        assume_equal(sum(sizes), total)
    return list(trace.cache[segments, name])


def _length_per_key(original: Original, features: Any) -> list[Any]:
    return _sizes(features, "id_counts", features._values.size(0))


def _stride_per_key(original: Original, features: Any) -> list[Any]:
    if features._stride_per_key_per_rank is None:
        return [features.stride()] * len(features._keys)
    return _sizes(features, "bag_counts", features.lengths().size(0))


def _stride_per_key_per_rank(original: Original, features: Any) -> Sequence[list[Any]]:
    strides = features._stride_per_key_per_rank
    return [] if strides is None else Counts(strides)


def _stride(original: Original, features: Any) -> Any:
    if features._stride is None:
        strides, inverse = features._stride_per_key_per_rank, inverse_of(features)
        if strides is None or not features._keys:
            features._stride = features.lengths().numel() // max(len(features._keys), 1)
        else:
            features._stride = size_from(strides.sum(1).max()) if inverse is None else inverse[1].size(-1)
    return features._stride


def _to_dict(original: Original, features: Any, compute_offsets: bool = True) -> dict[str, JaggedTensor]:
    if features._jt_dict is None:
        features._jt_dict = {key: Feature(features, position) for position, key in enumerate(features._keys)}
        active().cache["dict", id(features._jt_dict)] = features._jt_dict, dict(features._jt_dict)
    return features._jt_dict


def is_as_built(features: Any) -> bool:
    """TorchRec's collections read the cached `to_dict()`, so they see entries that the model replaced in it."""
    if not isinstance(features, KeyedJaggedTensor):
        return False
    now, built = active().cache.get(("dict", id(features._jt_dict)), (None, None))
    return features._jt_dict is None or (now is not None and now == built)


def _permute(original: Any, features: Any, indices: Sequence[int], indices_tensor: Tensor | None = None) -> Any:
    positions = [range(len(features._keys))[index] for index in indices]
    part, index = segments_of(features).select(positions)
    strides = features._stride_per_key_per_rank
    return KeyedJaggedTensor(
        keys=[features._keys[position] for position in positions],
        values=take(features._values, index),
        weights=None if features._weights is None else take(features._weights, index),
        lengths=part.lengths,
        stride=features.stride(),
        stride_per_key_per_rank=None if strides is None else take(strides, constant(positions, strides)),
    )


def _split(original: Original, features: Any, segments: Sequence[int]) -> list[Any]:
    parts = [
        features if count == len(features._keys) else _permute(None, features, range(end - count, end))
        for count, end in zip(segments, accumulate(segments))
    ]
    for part in (features, *parts):
        _source(part)
    return parts


def _joined(name: str, parts: Sequence[Tensor | None]) -> Tensor | None:
    present = [part for part in parts if part is not None]
    if present and len(present) != len(parts):
        raise ValueError(f"cannot join batches of which only some have {name}")
    return torch.cat(present) if present else None


def _concat(original: Original, kjt_list: Sequence[Any]) -> Any:
    strides = _joined("batch sizes per key", [part._stride_per_key_per_rank for part in kjt_list])
    inverses = [inverse_of(part) for part in kjt_list]
    inverse = _joined("inverse_indices", [pair and pair[1] for pair in inverses])
    if strides is None:
        for part in kjt_list[1:]:
            assume_equal(part.stride(), kjt_list[0].stride())
    return KeyedJaggedTensor(
        keys=[key for part in kjt_list for key in part._keys],
        values=torch.cat([part._values for part in kjt_list]),
        weights=_joined("weights", [part._weights for part in kjt_list]),
        lengths=torch.cat([part.lengths() for part in kjt_list]),
        stride_per_key_per_rank=strides,
        inverse_indices=None if inverse is None else ([k for pair in inverses if pair for k in pair[0]], inverse),
    )


def _from_jt_dict(original: Original, jt_dict: dict[str, Any]) -> Any:
    parts = list(jt_dict.values())
    counts = [part.lengths().size(0) for part in parts]
    return KeyedJaggedTensor(
        keys=list(jt_dict),
        values=torch.cat([part.values() for part in parts]),
        weights=_joined("weights", [part.weights_or_none() for part in parts]),
        lengths=torch.cat([part.lengths() for part in parts]),
        stride_per_key_per_rank=None if len(set(map(str, counts))) == 1 else [[count] for count in counts],
    )


def regroup_keyed(original: Any, keyed_tensors: Sequence[Any], groups: Sequence[Sequence[str]]) -> list[Tensor]:
    values, keys, widths = zip(*((part.values(), part.keys(), part.length_per_key()) for part in keyed_tensors))
    return regroup(values, keys, widths, groups, keyed_tensors[0].key_dim())


def register(adapters: Adapters) -> None:
    methods: dict[str, Original] = {
        "__init__": _init,
        "__getitem__": lambda _, features, key: Feature(features, features._key_indices()[key]),
        "sync": lambda _, features: features,
        "lengths": _lengths,
        "length_per_key": _length_per_key,
        "offset_per_key": lambda _, features: [0, *accumulate(features.length_per_key())],
        "stride": _stride,
        "stride_per_key": _stride_per_key,
        "stride_per_key_per_rank": _stride_per_key_per_rank,
        "to_dict": _to_dict,
        "permute": _permute,
        "split": _split,
        "concat": _concat,
        "from_jt_dict": _from_jt_dict,
    }
    adapters.patches += [Patch(KeyedJaggedTensor, name, traced) for name, traced in methods.items()]
    adapters.patches += [
        Patch(JaggedTensor, "lengths", _lengths),
        Patch(JaggedTensor, "to_padded_dense", _to_padded),
        Patch(JaggedTensor, "to_padded_dense_weights", _to_padded),
        Patch(KeyedTensor, "regroup", regroup_keyed),
        Patch(ComputeKJTToJTDict, "forward", lambda _, module, keyed_jagged_tensor: keyed_jagged_tensor.to_dict()),
    ]
