"""TorchRec's batch types, redrawn at other sizes for `compilepath.testing`."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from compilepath.frontend.torchrec.batch import raw_bags


class Draw(Protocol):
    def rows(self, tensor: Tensor, dim: int = 0) -> Tensor: ...

    def bags(self, lengths: Tensor, counts: Sequence[int], variable: bool) -> tuple[Tensor, list[int], Tensor]: ...

    def by_rank(self, counts: Sequence[int], ranks: int) -> list[list[int]]: ...


def samples_in(value: Any) -> int | None:
    """None for what is not TorchRec's."""
    if isinstance(value, KeyedJaggedTensor):
        inverse = raw_bags(value, weighted=False).inverse
        return max(_bag_counts(value), default=0) if inverse is None else inverse.size(-1)
    if isinstance(value, JaggedTensor):
        return len(_lengths(value))
    return value.values().size(1 - value.key_dim()) if isinstance(value, KeyedTensor) else None


def redrawn(value: Any, draw: Draw) -> Any:
    """The result has the fields that `value` has, since a graph depends on which are there."""
    if isinstance(value, KeyedTensor):
        rows = draw.rows(value.values(), 1 - value.key_dim())
        return KeyedTensor(value.keys(), value.length_per_key(), rows, value.key_dim())
    keyed = isinstance(value, KeyedJaggedTensor)
    strides = value._stride_per_key_per_rank if keyed else None
    old_counts = _bag_counts(value) if keyed else [len(_lengths(value))]
    lengths, counts, ids = draw.bags(_lengths(value), old_counts, strides is not None)
    fields = {"values": value._values[ids], "weights": None if value._weights is None else value._weights[ids]}
    if value._lengths is not None:
        fields["lengths"] = lengths
    if value._offsets is not None:
        fields["offsets"] = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).to(value._offsets.dtype)
    if not keyed:
        return JaggedTensor(**fields)
    if strides is not None:
        fields["stride_per_key_per_rank"] = draw.by_rank(counts, strides.size(-1))
    if (inverse := raw_bags(value, weighted=False).inverse) is not None:
        keys, count_of = value._inverse_indices[0], dict(zip(value._keys, counts))
        limits = inverse.new_tensor([max(count_of.get(key, 1), 1) for key in keys])[:, None]
        rows = draw.rows(inverse, 1)
        # A key with a bag for each sample keeps that.
        direct = (inverse == torch.arange(inverse.size(1), device=inverse.device)).all(1, keepdim=True)
        in_order = torch.arange(rows.size(1), device=inverse.device, dtype=inverse.dtype)
        fields["inverse_indices"] = (list(keys), torch.where(direct, in_order, rows) % limits)
    return KeyedJaggedTensor(list(value._keys), **fields)


def _lengths(jagged: Any) -> Tensor:
    return jagged._offsets.diff() if jagged._lengths is None else jagged._lengths.reshape(-1)


def _bag_counts(features: Any) -> list[int]:
    if features._stride_per_key_per_rank is not None:
        return features._stride_per_key_per_rank.sum(1).tolist()
    return [len(_lengths(features)) // len(features._keys) for _ in features._keys]
