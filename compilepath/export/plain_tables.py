"""Lookups in an `nn.Embedding` or `nn.EmbeddingBag` whose table `export` has quantised."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from compilepath.embedding.batch import Bags
from compilepath.embedding.spec import Feature, Layout, TableSpec
from compilepath.export import kernels
from compilepath.export.structure import converted, count_to
from compilepath.export.tables import PackedTables
from compilepath.frontend.module_lookup import Exportable

PLAIN = (nn.Embedding, nn.EmbeddingBag)


def exportable(weight: Tensor) -> Exportable:
    table = TableSpec("", weight.size(0), weight.size(1), output_type=torch.float32)
    return Exportable(Layout((table,), (Feature("", 0, 0, mean=False),), weighted=False), [weight], ())


def limited(rows: Tensor, max_norm: float | None, norm_type: float) -> Tensor:
    """Eager rescales the rows it reads, in place. A program's tables never change."""
    if max_norm is None:
        return rows
    norms = torch.linalg.vector_norm(rows, norm_type, dim=-1, keepdim=True)
    return torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)


def embedding_bag(
    tables: PackedTables, ids: Tensor, offsets: Tensor, max_norm: float | None, options: dict[str, Any]
) -> Tensor:
    """float32. The ids and offsets have been checked; `options` are `functional.embedding_bag`'s."""
    ids, offsets = converted(ids, torch.int64), converted(offsets, torch.int64)
    rows, index = limited(tables.floats_at(0, ids), max_norm, options["norm_type"]), count_to(ids.size(0), ids)
    mode, padding, weights = options["mode"], options["padding_idx"], options["per_sample_weights"]
    weights = None if weights is None else converted(weights, torch.float32)
    last = options["include_last_offset"]

    def reduced(values: Tensor, how: str, weights: Tensor | None = None) -> Tensor:
        return functional.embedding_bag(
            index, values, offsets, mode=how, per_sample_weights=weights, include_last_offset=last
        )

    if padding is not None:  # torch's own `padding_idx` would fix the number of rows, which here is that of the ids
        skipped = (ids == padding % tables.features[0].rows)[:, None]
        counts = reduced((~skipped).float(), "sum")
        if mode == "max":
            return reduced(rows.masked_fill(skipped, -torch.inf), mode).masked_fill(counts == 0, 0)
        sums = reduced(rows.masked_fill(skipped, 0), "sum", weights)
        return sums / counts.clamp(min=1) if mode == "mean" else sums
    pooled = reduced(rows, mode, weights)
    if max_norm is not None or mode == "max":
        return pooled
    if not last:
        offsets = torch.cat([offsets, offsets.new_full((1,), ids.size(0))])
    extents = (count_to(3, ids) == 1)[None] * pooled.size(0)
    feature = tables.features[0]._replace(mean=mode == "mean")
    return kernels.for_pool(pooled, tables, [feature], Bags(ids, offsets, extents, weights, None))
