"""Rebuilds a call's arguments from a `Draw`."""

import sys
from typing import Any

import torch
from torch import Tensor

from compilepath import batches
from compilepath._compat.torchrec import stride_tensor
from compilepath.explain.calls import CallArgs
from compilepath.explain.samples import (
    FlatBags,
    Samples,
    bag_counts,
    flat_bags,
    inverse_of,
    is_torchrec,
    labelled,
    lengths_of,
)
from compilepath.testing.draw import Draw


def redrawn(example: Samples, draw: Draw) -> CallArgs:
    def redraw(value: Any) -> Any:
        if is_torchrec(value, "KeyedJaggedTensor"):
            return _redrawn_features(value, draw)
        if is_torchrec(value, "JaggedTensor"):
            fields, _ = _redrawn_fields(value, draw, [len(lengths_of(value))], variable=False)
            return sys.modules["torchrec"].JaggedTensor(**fields)
        if is_torchrec(value, "KeyedTensor"):
            rows = draw.rows(value.values(), 1 - value.key_dim())
            return sys.modules["torchrec"].KeyedTensor(value.keys(), value.length_per_key(), rows, value.key_dim())
        if isinstance(value, Tensor):
            return draw.rows(value)
        if not (members := labelled(value)):
            return value
        new: dict[Any, Any] = {}
        for flat in flat_bags(members):
            new |= _redrawn_bags(example, members, flat, draw)
        values = [new[key] if key in new else redraw(member) for key, member in members.items()]
        return batches.rebuilt(value, dict(zip(batches.members(value), values)))

    return tuple(redraw(example.named).values())


def _redrawn_bags(example: Samples, members: dict[Any, Any], flat: FlatBags, draw: Draw) -> dict[Any, Any]:
    edges = members[flat.edges]
    old, old_counts = example.bags(members, flat)
    lengths, counts, ids = draw.bags(old, old_counts, flat.counts is not None)
    offsets = _offsets(lengths).to(edges.dtype)
    new = {key: members[key][ids] for key in flat.per_id}
    new[flat.edges] = lengths if flat.is_lengths else offsets if len(edges) > len(old) else offsets[:-1]
    if flat.counts is not None:
        new[flat.counts] = draw.by_rank(counts, len(members[flat.counts][0]))
    return new


def _redrawn_fields(jagged: Any, draw: Draw, counts: list[int], variable: bool) -> tuple[dict[str, Any], list[int]]:
    """Only the fields that it has, since a graph depends on which are there. And the keys' new bag counts."""
    lengths, counts, ids = draw.bags(lengths_of(jagged), counts, variable)
    fields = {"values": jagged.values()[ids]}
    if (weights := jagged.weights_or_none()) is not None:
        fields["weights"] = weights[ids]
    if jagged.lengths_or_none() is not None:
        fields["lengths"] = lengths
    if (offsets := jagged.offsets_or_none()) is not None:
        fields["offsets"] = _offsets(lengths).to(offsets.dtype)
    return fields, counts


def _redrawn_features(features: Any, draw: Draw) -> Any:
    strides = stride_tensor(features)
    fields, counts = _redrawn_fields(features, draw, bag_counts(features), variable=strides is not None)
    if strides is not None:
        fields["stride_per_key_per_rank"] = draw.by_rank(counts, strides.size(-1))
    if (inverse := inverse_of(features)) is not None:
        (keys, _), count_of = features.inverse_indices(), dict(zip(features.keys(), counts))
        limits = inverse.new_tensor([max(count_of.get(key, 1), 1) for key in keys])[:, None]
        rows = draw.rows(inverse, 1)
        # A key with a bag for each sample keeps that.
        direct = (inverse == torch.arange(inverse.size(1), device=inverse.device)).all(1, keepdim=True)
        in_order = torch.arange(rows.size(1), device=inverse.device, dtype=inverse.dtype)
        fields["inverse_indices"] = (list(keys), torch.where(direct, in_order, rows) % limits)
    return sys.modules["torchrec"].KeyedJaggedTensor(list(features.keys()), **fields)


def _offsets(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
