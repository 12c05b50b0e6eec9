"""Lookups without pooling. They are pooled lookups whose bags hold one id each, so they need no kernel of their own."""

import torch
from torch import Tensor

from compilepath.embedding.ops.lookup import pool
from compilepath.embedding.ops.outlines import define_outline
from compilepath.embedding.tables import of_batch
from compilepath.kernels.library import define_composite

_SOURCE = "Tensor tables, Tensor ids, Tensor offsets, Tensor extents, int feature, int dim, int site"


def one_extent(bags: int, like: Tensor) -> Tensor:
    """`Bags.extents` for a single feature that has all the bags."""
    return (torch.arange(3, device=like.device) == 1)[None] * bags


def _bag_offsets(offsets: Tensor, extents: Tensor, feature: int, bags: int) -> Tensor:
    # After a failed check on a GPU the extent is empty, and so must every bag be.
    steps = torch.arange(bags + 1, device=offsets.device)
    return offsets[extents[feature, 0] + torch.minimum(steps, extents[feature, 1])]


def _sequence_lengths(offsets: Tensor, extents: Tensor, feature: int, bags: int) -> Tensor:
    return _bag_offsets(offsets, extents, feature, bags).diff()


def _pool_singles(
    tables: Tensor, ids: Tensor, singles: Tensor, feature: int, dim: int, site: int, count: int
) -> Tensor:
    # The features of one call of a collection have consecutive sites, so the first one's names their batch.
    features = of_batch([feature], site - feature) if site >= feature else [feature]
    return pool(tables, ids, singles, one_extent(count, ids), None, None, features, [count, dim], site)


def _sequence_rows(
    tables: Tensor, ids: Tensor, offsets: Tensor, extents: Tensor, feature: int, dim: int, site: int, count: int
) -> Tensor:
    singles = offsets[extents[feature, :1]] + torch.arange(count + 1, device=ids.device)
    return _pool_singles(tables, ids, singles, feature, dim, site, count)


def _padded_sequence(
    tables: Tensor,
    ids: Tensor,
    offsets: Tensor,
    extents: Tensor,
    feature: int,
    dim: int,
    site: int,
    bags: int,
    length: int,
    padding: float,
) -> Tensor:
    # One more bag per sample takes the ids beyond `length`. They get a zero gradient, which SparseAdam still acts on.
    own = _bag_offsets(offsets, extents, feature, bags)
    positions = own[:-1, None] + torch.arange(length + 1, device=ids.device)
    singles = torch.cat([torch.minimum(positions, own[1:, None]).flatten(), own[-1:]])
    rows = _pool_singles(tables, ids, singles, feature, dim, site, bags * (length + 1))
    rows = rows.view(bags, length + 1, dim)[:, :length]
    return torch.where((positions[:, :length] < own[1:, None])[..., None], rows, padding)


sequence_lengths = define_outline(
    "sequence_lengths(Tensor offsets, Tensor extents, int feature, SymInt bags) -> Tensor",
    _sequence_lengths,
    lambda offsets, extents, feature, bags: offsets.new_empty(bags),
)
sequence_rows = define_outline(
    f"sequence_rows({_SOURCE}, SymInt count) -> Tensor",
    _sequence_rows,
    lambda tables, ids, offsets, extents, feature, dim, site, count: ids.new_empty((count, dim), dtype=torch.float32),
)
# `pad_rows` of `sequence_rows`, with no size that depends on data.
padded_sequence = define_composite(
    f"padded_sequence({_SOURCE}, SymInt bags, SymInt length, float padding) -> Tensor", _padded_sequence
)
