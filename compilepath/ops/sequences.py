"""Lookups without pooling. They are pooled lookups whose bags hold one id each, so they need no kernel of their own."""

import torch
from torch import Tensor

from compilepath.kernels.tables import of_batch
from compilepath.ops.library import define_composite
from compilepath.ops.lookup import pool
from compilepath.ops.outlines import define_outline

_SOURCE = "Tensor tables, Tensor ids, Tensor starts, Tensor slots, int feature, int width, int site"


def one_slot(bags: int, like: Tensor) -> Tensor:
    """`Bags.slots` for a single feature that has all the bags."""
    return (torch.arange(3, device=like.device) == 1)[None] * bags


def _bag_starts(starts: Tensor, slots: Tensor, feature: int, bags: int) -> Tensor:
    # After a failed check on a GPU the slot is empty, and so must every bag be.
    steps = torch.arange(bags + 1, device=starts.device)
    return starts[slots[feature, 0] + torch.minimum(steps, slots[feature, 1])]


def _sequence_lengths(starts: Tensor, slots: Tensor, feature: int, bags: int) -> Tensor:
    return _bag_starts(starts, slots, feature, bags).diff()


def _pool_singles(
    tables: Tensor, ids: Tensor, singles: Tensor, feature: int, width: int, site: int, count: int
) -> Tensor:
    # The features of one call of a collection have consecutive sites, so the first one's names their batch.
    features = of_batch([feature], site - feature) if site >= feature else [feature]
    return pool(tables, ids, singles, one_slot(count, ids), None, None, features, [count, width], site)


def _sequence_rows(
    tables: Tensor, ids: Tensor, starts: Tensor, slots: Tensor, feature: int, width: int, site: int, count: int
) -> Tensor:
    singles = starts[slots[feature, :1]] + torch.arange(count + 1, device=ids.device)
    return _pool_singles(tables, ids, singles, feature, width, site, count)


def _padded_sequence(
    tables: Tensor,
    ids: Tensor,
    starts: Tensor,
    slots: Tensor,
    feature: int,
    width: int,
    site: int,
    bags: int,
    length: int,
    padding: float,
) -> Tensor:
    # One more bag per sample takes the ids beyond `length`. They get a zero gradient, which SparseAdam still acts on.
    own = _bag_starts(starts, slots, feature, bags)
    positions = own[:-1, None] + torch.arange(length + 1, device=ids.device)
    singles = torch.cat([torch.minimum(positions, own[1:, None]).flatten(), own[-1:]])
    rows = _pool_singles(tables, ids, singles, feature, width, site, bags * (length + 1))
    rows = rows.view(bags, length + 1, width)[:, :length]
    return torch.where((positions[:, :length] < own[1:, None])[..., None], rows, padding)


sequence_lengths = define_outline(
    "sequence_lengths(Tensor starts, Tensor slots, int feature, SymInt bags) -> Tensor",
    _sequence_lengths,
    lambda starts, slots, feature, bags: starts.new_empty(bags),
)
sequence_rows = define_outline(
    f"sequence_rows({_SOURCE}, SymInt count) -> Tensor",
    _sequence_rows,
    lambda tables, ids, starts, slots, feature, width, site, count: ids.new_empty((count, width), dtype=torch.float32),
)
# `pad_rows` of `sequence_rows`, with no size that depends on data.
padded_sequence = define_composite(
    f"padded_sequence({_SOURCE}, SymInt bags, SymInt length, float padding) -> Tensor", _padded_sequence
)
