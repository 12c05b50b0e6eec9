"""Finds the samples and the bags in a call's arguments."""

import sys
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilepath import batches
from compilepath._compat.torchrec import stride_tensor
from compilepath.explain.calls import CallArgs, CallTarget
from compilepath.frontend.module_lookup import ModuleSpec


class FlatBags(NamedTuple):
    """Ids with offsets or lengths, as separate tensors side by side. The fields are their keys in a container."""

    per_id: list[Any]
    edges: Any
    is_lengths: bool
    counts: Any  # FBGEMM's `batch_size_per_feature_per_rank`, or None


class Samples:
    def __init__(self, target: CallTarget, arguments: CallArgs) -> None:
        self.named = {target.argument_name(position): value for position, value in enumerate(arguments)}
        self._target, self._known = target, 0
        votes = list(self._votes(self.named))
        # A size of one beside larger ones is there to be broadcast.
        tally = Counter([size for size, sure in votes if sure and size > 1] or [size for size, sure in votes if sure])
        self._known = tally.most_common(1)[0][0] if tally else 0
        self.count = self._known or max((size for size, _ in votes), default=0)

    def bags(self, members: dict[Any, Any], flat: FlatBags) -> tuple[Tensor, list[int]]:
        """The bags' lengths, and how many of them each feature has."""
        lengths, total = members[flat.edges], len(members[flat.per_id[0]])
        if not flat.is_lengths:
            closed = int(lengths[-1]) == total and len(lengths) != self._known
            lengths = (lengths if closed else torch.cat([lengths, lengths.new_full((1,), total)])).diff()
        if flat.counts is not None:
            return lengths, [sum(row) for row in members[flat.counts]]
        lookups = (finding.lookup for finding in self._target.survey() if finding.lookup)
        options = (
            [len(lengths) // self._known] if self._known else [ModuleSpec(*each.spec).features for each in lookups]
        )
        features = next((count for count in options if count and len(lengths) % count == 0), 1)
        return lengths, [len(lengths) // features] * features

    def _votes(self, value: Any) -> Iterator[tuple[int, bool]]:
        """Sizes that may be the number of samples. Flat bags give only a guess: they may hold several features."""
        if is_torchrec(value, "KeyedJaggedTensor"):
            inverse = inverse_of(value)
            yield max(bag_counts(value), default=0) if inverse is None else inverse.size(-1), True
        elif is_torchrec(value, "JaggedTensor"):
            yield len(lengths_of(value)), True
        elif is_torchrec(value, "KeyedTensor"):
            yield value.values().size(1 - value.key_dim()), True
        elif isinstance(value, Tensor):
            yield from [(len(value), True)] if value.dim() else []
        elif members := labelled(value):
            taken: set[Any] = set()
            for flat in flat_bags(members):
                yield max(self.bags(members, flat)[1]), False
                taken.update(flat.per_id, [flat.edges])
            for member in (member for key, member in members.items() if key not in taken):
                yield from self._votes(member)


def is_torchrec(value: Any, class_name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("torchrec"), class_name, ()))


def lengths_of(jagged: Any) -> Tensor:
    """Not `lengths()`: what it caches would change the graph."""
    lengths = jagged.lengths_or_none()
    return jagged.offsets_or_none().diff() if lengths is None else lengths.reshape(-1)


def bag_counts(features: Any) -> list[int]:
    keys, strides = features.keys(), stride_tensor(features)
    return [len(lengths_of(features)) // len(keys) for _ in keys] if strides is None else strides.sum(1).tolist()


def inverse_of(features: Any) -> Tensor | None:
    _, inverse = features.inverse_indices_or_none() or (None, None)
    return None if inverse is None or inverse.shape == (0,) else inverse


def labelled(value: Any) -> dict[Any, Any]:
    members = batches.members(value)
    return dict(zip(getattr(value, "_fields", members), members.values()))


def flat_bags(members: dict[Any, Any]) -> list[FlatBags]:
    vectors = {key: each for key, each in members.items() if isinstance(each, Tensor) and each.dim() == 1}
    integers = [key for key, each in vectors.items() if each.dtype in (torch.int32, torch.int64)]
    found: list[FlatBags] = []
    # As in torch's and FBGEMM's own signatures, the ids come first.
    for ids, key in pairwise(integers):
        edges, total, name = vectors[key], len(vectors[ids]), str(key).lower()
        if not len(edges) or (found and found[-1].edges == ids):
            continue
        is_lengths = "length" in name and int(edges.sum()) == total and int(edges.min()) >= 0
        rising = int(edges[0]) == 0 and bool((edges.diff() >= 0).all()) and int(edges[-1]) <= total
        if is_lengths or (rising and ("offset" in name or int(edges[-1]) == total)):
            one_per_bag = total in (len(edges), len(edges) - 1)  # then size alone cannot tell weights from labels
            weights = [
                other
                for other, each in vectors.items()
                if each.is_floating_point() and len(each) == total and (not one_per_bag or "weight" in str(other))
            ]
            counts = next((other for other, each in members.items() if _counts_bags(each, len(edges) - 1)), None)
            found.append(FlatBags([ids, *weights], key, is_lengths, counts))
    return found


def _counts_bags(value: Any, bags: int) -> bool:
    if not isinstance(value, list) or not all(isinstance(row, list) for row in value):
        return False
    return bool(value) and all(type(n) is int for row in value for n in row) and sum(map(sum, value)) == bags
