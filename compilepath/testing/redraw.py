"""Rebuilds a call's arguments from a `Draw`."""

from typing import Any

import torch
from torch import Tensor

from compilepath import batches
from compilepath.explain.calls import CallArgs
from compilepath.explain.samples import FlatBags, Samples, flat_bags, labelled
from compilepath.testing.draw import Draw


def redrawn(example: Samples, draw: Draw) -> CallArgs:
    def redraw(value: Any) -> Any:
        if example.torchrec and example.torchrec.samples_in(value) is not None:
            return example.torchrec.redrawn(value, draw)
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
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).to(edges.dtype)
    new = {key: members[key][ids] for key in flat.per_id}
    new[flat.edges] = lengths if flat.is_lengths else offsets if len(edges) > len(old) else offsets[:-1]
    if flat.counts is not None:
        new[flat.counts] = draw.by_rank(counts, len(members[flat.counts][0]))
    return new
