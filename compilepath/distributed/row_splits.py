"""Deals ids to the ranks that share a table's rows."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from compilepath.distributed.placement import RowSplit
from compilepath.distributed.spans import upload
from compilepath.embedding.ops.jagged import exclusive_sums


class Dealt(NamedTuple):
    """The first three have a part for each rank, or none."""

    lengths: Any
    ids: Any
    weights: Any
    moves: Tensor  # of a sequence's ids: where each went
    id_counts: np.ndarray  # [ranks, features]


class RowDealer:
    def __init__(self, split: RowSplit, pooled: bool, id_type: torch.dtype, device: torch.device) -> None:
        self.ranks, self.features = split.ranks, np.array(split.features, dtype=np.int64)
        self._pooled, self._id_type, self._device = pooled, id_type, device

        def tensor(values: Any) -> Tensor:
            return torch.tensor(values, dtype=id_type, device=device)

        self._options: dict[str, Any] = {}
        if split.raw_ranges:  # the shard's collision module wants the id as it was
            self._blocks = tensor([-(-size // buckets) for size, buckets in split.raw_ranges])
            self._options = {"keep_orig_idx": True, "total_num_blocks": tensor([n for _, n in split.raw_ranges])}
            return
        self._blocks = tensor([max(each[1], 1) for each in split.bounds])
        if any(first != min(rank * each[1], each[-1]) for each in split.bounds for rank, first in enumerate(each)):
            self._options = {"block_bucketize_pos": list(map(tensor, split.bounds))}

    def deal(self, bags: np.ndarray, lengths: Tensor, ids: Tensor, weights: Tensor | None) -> Dealt:
        """The arguments hold this split's features alone."""
        ranks = len(self.ranks)
        if len(ids):
            lengths, ids, weights, _, moves = torch.ops.fbgemm.block_bucketize_sparse_features(
                *(lengths, ids, False, not self._pooled, self._blocks, ranks, weights),
                batch_size_per_feature=upload(bags, self._device).to(self._id_type),
                max_B=int(bags.max()),
                **self._options,
            )
        else:
            lengths, moves = lengths.repeat(ranks), ids
        ends = exclusive_sums(lengths)[upload(np.tile(bags, ranks).cumsum(), self._device)].cpu().numpy()
        counts = np.diff(ends, prepend=0).reshape(ranks, -1)
        totals = counts.sum(1).tolist()
        return Dealt(
            lengths.split_with_sizes([int(bags.sum())] * ranks) if self._pooled else (),
            ids.split_with_sizes(totals),
            () if weights is None else weights.split_with_sizes(totals),
            moves,
            counts,
        )
