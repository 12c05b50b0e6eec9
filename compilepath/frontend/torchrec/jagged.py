"""Traceable methods for `KeyedJaggedTensor` and `JaggedTensor`.

None reads or fills the objects' caches: those hold Python numbers that change with every batch. Sizes that depend on
data come from `read_size`, so that they leave the graph when the model does not use them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torchrec import JaggedTensor, KeyedJaggedTensor
from torchrec.sparse.jagged_tensor import ComputeKJTToJTDict

from compilepath._compat.deferred_jagged import DeferredJaggedTensor, Padded, PerId
from compilepath._compat.torchrec import KEY_INDICES, stride_tensor
from compilepath._compat.tracing import while_tracing
from compilepath.embedding.checks import bag_counts, check_keys
from compilepath.embedding.ops.jagged import (
    check_key_bounds,
    copy_of_run,
    exclusive_sums,
    pad_rows,
    pad_runs,
    positions_of,
    read_size,
    view_of_run,
)
from compilepath.frontend import shim
from compilepath.frontend.torchrec.batch import (
    inverse_keys,
    key_order,
    lengths_of,
    raw_bags,
    trace_bag_count,
    trace_keys,
    trace_samples,
)
from compilepath.frontend.traced import strides_list, strides_tensor

Original = Callable[..., Any]

_CACHES = ("stride", "stride_per_key", "length_per_key", "offset_per_key", "lengths_offset_per_key", "jt_dict")
_STRIDES_POSITION = 6  # among the arguments of the constructor


def key_bounds(features: Any, longest: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
    """Each key's first bag, and each bag's first id."""
    token = trace_keys(features)
    while_tracing(_refuse_bad_sizes, features)
    ids, lengths, weights, bags_per_key, _ = raw_bags(features, weighted=True)
    weights, keys = None if weights is None else weights.detach(), len(features.keys())
    return check_key_bounds(token, ids.detach(), lengths, weights, bags_per_key, keys, list(longest))[:2]


def _refuse_bad_sizes(features: Any) -> None:
    order, raw = key_order(features), raw_bags(features, weighted=True)
    check_keys(order, raw)
    bag_counts(order, raw)


def select_keys(features: Any, indices: Sequence[int]) -> KeyedJaggedTensor:
    """As `permute`. A mere reordering needs no new symbol, and any other choice one for its total."""
    first_bags, offsets = key_bounds(features)
    ids, lengths, weights, bags_per_key, _ = raw_bags(features, weighted=True)
    keys, everything = [features.keys()[index] for index in indices], list(range(len(features.keys())))
    if list(indices) != everything:
        chosen = torch.tensor(indices, dtype=torch.int64, device=ids.device)
        reorders, name = sorted(indices) == everything, _name(keys)
        at = positions_of(offsets[first_bags], chosen, ids.size(0) if reorders else None, f"ids[{name}]")
        ids, weights = ids[at], None if weights is None else weights[at]
        if bags_per_key is None:
            bags: int | None = len(keys) * _stride(None, features)
        else:
            bags, bags_per_key = lengths.size(0) if reorders else None, bags_per_key[list(indices)]
        lengths = lengths[positions_of(first_bags, chosen, bags, f"bags[{name}]")]
    return KeyedJaggedTensor(keys, ids, weights, lengths, stride_per_key_per_rank=bags_per_key)


def _name(keys: Sequence[str]) -> str:
    return ",".join(keys) if len(keys) <= 2 else f"{keys[0]}..{keys[-1]}"


def jagged_tensor(per_id: PerId, lengths: Callable[[], Tensor], padded: Padded | None = None) -> JaggedTensor:
    """One feature. If the model never reads it, the compiler removes it later, and export never traces it."""
    if shim.is_exporting():
        return DeferredJaggedTensor(per_id, lengths, padded)
    values, weights = per_id()
    return JaggedTensor(values, weights, lengths())


class Cuts:
    """Cuts runs of keys out of one batch. They share what they can, so that each adds little to the trace."""

    def __init__(self, features: Any) -> None:
        self.features, self.keys = features, features.keys()
        self.first_bags, self.offsets = key_bounds(features)
        self.first_ids = self.offsets[self.first_bags]
        self.counts = self.first_ids.diff()
        self.raw = raw_bags(features, weighted=True)
        shim.forbid_writes(self.raw.ids, self.raw.weights)
        self.stride = _stride(None, features) if self.raw.bags_per_key is None else None

    def id_count(self, begin: int, end: int) -> int:
        count = self.counts[begin] if end - begin == 1 else self.first_ids[end] - self.first_ids[begin]
        return read_size(count, f"ids[{_name(self.keys[begin:end])}]")

    def ids_and_weights(self, begin: int, end: int) -> tuple[Tensor, Tensor | None]:
        start = 0 if begin == 0 else read_size(self.first_ids[begin], f"start[{_name(self.keys[begin:end])}]")
        count, weights = self.id_count(begin, end), self.raw.weights
        return view_of_run(self.raw.ids, start, count), None if weights is None else view_of_run(weights, start, count)

    def lengths(self, begin: int, end: int) -> Tensor:
        if self.stride is not None:
            bags = self.stride if end - begin == 1 else (end - begin) * self.stride
        elif end - begin == 1:
            bags = trace_bag_count(self.features, self.keys[begin])
        else:
            bags = read_size(self.first_bags[end] - self.first_bags[begin], f"bags[{_name(self.keys[begin:end])}]")
        return copy_of_run(self.raw.lengths, self.first_bags, begin, bags)

    def padded(self, index: int, desired_length: int | None, padding: float) -> Tensor:
        lengths = self.lengths(index, index + 1)
        firsts = copy_of_run(self.offsets, self.first_bags, index, lengths.size(0))
        return pad_runs(self.raw.ids, firsts, lengths, padded_length(lambda: lengths, desired_length), padding)

    def feature(self, index: int) -> JaggedTensor:
        per_id, lengths = partial(self.ids_and_weights, index, index + 1), partial(self.lengths, index, index + 1)
        return jagged_tensor(per_id, lengths, partial(self.padded, index))


def _getitem(original: Original, features: Any, key: str) -> JaggedTensor:
    return Cuts(features).feature(_key_indices(original, features)[key])


def _to_dict(original: Original, features: Any, compute_offsets: bool = True) -> dict[str, JaggedTensor]:
    cuts = Cuts(features)
    by_key = {key: cuts.feature(index) for index, key in enumerate(cuts.keys)}
    if shim.is_exporting():  # the batch is the trace's own, so it can keep the dict as in eager
        by_key, _ = vars(features).setdefault("compilepath_dicts", (by_key, dict(by_key)))
    return by_key


def has_edited_dict(features: Any) -> bool:
    """TorchRec's collections read the cached `to_dict()`, so they see entries that the model replaced in it."""
    now, built = getattr(features, "compilepath_dicts", ({}, {}))
    return now != built


def _from_jt_dict(original: Original, jt_dict: dict[str, Any]) -> KeyedJaggedTensor:
    """The original compares the features' sizes, which export cannot do with sizes that depend on data."""
    ids, lengths = [each.values() for each in jt_dict.values()], [each.lengths() for each in jt_dict.values()]
    weights = [each.weights() for each in jt_dict.values() if each.weights_or_none() is not None]
    if 0 < len(weights) < len(ids):
        raise ValueError("cannot join features of which only some have weights")
    strides = [[each.size(0)] for each in lengths]
    return KeyedJaggedTensor(
        list(jt_dict),
        torch.cat(ids),
        torch.cat(weights) if weights else None,
        torch.cat(lengths),
        stride_per_key_per_rank=None if len(set(map(str, strides))) == 1 else strides,
    )


def _split(original: Original, features: Any, segments: list[int]) -> list[KeyedJaggedTensor]:
    cuts, strides, parts, begin = Cuts(features), stride_tensor(features), [], 0
    for count in segments:
        end = begin + count
        if count == len(cuts.keys):
            parts.append(features)
        else:
            own = None if strides is None else strides[begin:end]
            tensors = (*cuts.ids_and_weights(begin, end), cuts.lengths(begin, end))
            parts.append(KeyedJaggedTensor(cuts.keys[begin:end], *tensors, stride_per_key_per_rank=own))
        begin = end
    return parts


def _permute(original: Original, features: Any, indices: list[int], indices_tensor: Any = None) -> KeyedJaggedTensor:
    positions = range(len(features.keys()))
    return select_keys(features, [positions[index] for index in indices])


def _concat(original: Original, kjt_list: list[Any]) -> KeyedJaggedTensor:
    for features in kjt_list:
        trace_keys(features)
    parts = [raw_bags(features, weighted=True) for features in kjt_list]
    columns = list(zip(*parts))
    if not parts or any((column[0] is None) != (part is None) for column in columns for part in column):
        return original(kjt_list)  # for its error
    if parts[0].bags_per_key is None:
        strides = [_stride(None, features) for features in kjt_list if features.keys()]
        assert all(stride == strides[0] for stride in strides), "strides must be consistent for all KJTs"
    ids, lengths, weights, bags_per_key, inverse = [None if each[0] is None else torch.cat(each) for each in columns]
    expanded = [key for features in kjt_list for key in inverse_keys(features)]
    return KeyedJaggedTensor(
        [key for features in kjt_list for key in features.keys()],  # noqa: SIM118
        ids,
        weights,
        lengths,
        stride_per_key_per_rank=bags_per_key,
        inverse_indices=None if inverse is None else (expanded, inverse),
    )


def _offsets(original: Original, jagged: Any) -> Tensor:
    lengths = jagged.lengths_or_none()
    return jagged.offsets_or_none() if lengths is None else exclusive_sums(lengths).to(lengths.dtype)


def _key_indices(original: Original, features: Any) -> dict[str, int]:
    return {key: index for index, key in enumerate(features.keys())}


def _stride(original: Original | None, features: Any) -> int:
    if not features.keys():
        return 0
    strides = stride_tensor(features)
    if strides is None:
        return trace_bag_count(features, features.keys()[0])
    if features.inverse_indices_or_none() is None:
        return read_size(strides.sum(1).max(), "stride")
    return trace_samples(features, features.keys()[0])


def _stride_per_key(original: Original, features: Any) -> list[int]:
    keys = features.keys()
    if stride_tensor(features) is None:
        return [_stride(None, features)] * len(keys)
    return [trace_bag_count(features, key) for key in keys]


def _lengths_offset_per_key(original: Original, features: Any) -> list[int]:
    return [0, *accumulate(_stride_per_key(original, features))]


def _length_per_key(original: Original, features: Any) -> list[int]:
    cuts = Cuts(features)
    return [cuts.id_count(index, index + 1) for index in range(len(cuts.keys))]


def _offset_per_key(original: Original, features: Any) -> list[int]:
    first_ids = Cuts(features).first_ids
    return [0, *(read_size(first_ids[index + 1], f"end[{key}]") for index, key in enumerate(features.keys()))]


def _stride_per_key_per_rank(original: Original, features: Any) -> list[list[int]]:
    tensor = stride_tensor(features)
    return [] if tensor is None else strides_list(tensor, features.keys())


def _init(original: Original, features: Any, *args: Any, **kwargs: Any) -> None:
    kwargs = {name: value for name, value in kwargs.items() if name not in _CACHES}
    if isinstance(kwargs.get("stride_per_key_per_rank"), list):
        kwargs["stride_per_key_per_rank"] = strides_tensor(kwargs["stride_per_key_per_rank"])
    elif len(args) > _STRIDES_POSITION and isinstance(args[_STRIDES_POSITION], list):
        args = (*args[:_STRIDES_POSITION], strides_tensor(args[_STRIDES_POSITION]), *args[_STRIDES_POSITION + 1 :])
    original(features, *args, **kwargs)


def padded_length(lengths: Callable[[], Tensor], desired_length: int | None) -> int:
    return read_size(lengths().max(), "longest") if desired_length is None else desired_length


def _padded(jagged: Any, tensor: Tensor, desired_length: int | None = None, padding_value: float = 0.0) -> Tensor:
    lengths, offsets, count = lengths_of(jagged), jagged.offsets_or_none(), tensor.size(0)
    length = padded_length(lambda: lengths, desired_length)
    if jagged.lengths_or_none() is None:
        if shim.is_exporting():  # its form of this operator checks the offsets
            return torch.ops.fbgemm.jagged_to_padded_dense(tensor, [offsets], [length], padding_value)
        tensor = tensor[(offsets[0] + torch.arange(count, device=tensor.device)).clamp(max=count - 1)]
    return pad_rows(tensor, lengths, length, float(padding_value))


def _to_padded_dense(original: Original, jagged: Any, *args: Any, **kwargs: Any) -> Tensor:
    return _padded(jagged, jagged.values(), *args, **kwargs)


def _to_padded_dense_weights(original: Original, jagged: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    weights = jagged.weights_or_none()
    return None if weights is None else _padded(jagged, weights, *args, **kwargs)


def install() -> None:
    shim.redirect(ComputeKJTToJTDict, "forward", lambda _, module, keyed_jagged_tensor: keyed_jagged_tensor.to_dict())
    for cls in (KeyedJaggedTensor, JaggedTensor):
        shim.redirect(cls, "lengths", lambda _, jagged: lengths_of(jagged))
        shim.redirect(cls, "offsets", _offsets)
    for method in (_to_padded_dense, _to_padded_dense_weights):
        shim.redirect(JaggedTensor, method.__name__[1:], method)
    sizes = (_stride, _stride_per_key, _stride_per_key_per_rank, _length_per_key, _offset_per_key)
    for keyed in (_to_dict, _split, _permute, _concat, _lengths_offset_per_key, *sizes):
        shim.redirect(KeyedJaggedTensor, keyed.__name__[1:], keyed)
    shim.redirect(KeyedJaggedTensor, "__init__", _init)
    shim.redirect(KeyedJaggedTensor, "__getitem__", _getitem)
    shim.redirect(KeyedJaggedTensor, KEY_INDICES, _key_indices)
    shim.redirect(KeyedJaggedTensor, "sync", lambda _, features: features)
    shim.redirect(KeyedJaggedTensor, "from_jt_dict", _from_jt_dict, when=lambda _: shim.is_exporting())
