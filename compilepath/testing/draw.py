"""Draws rows and bags of other sizes from an example's own, so that every id stays inside its table."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

_LONG_BAG = 33  # more ids than a vector register or a warp holds


@dataclass
class Draw:
    """From `old` samples to `new`. With `keep_fixed`, a feature whose bags all have one length keeps that length."""

    old: int
    new: int
    change: Literal["", "empty features", "no ids", "long bags", "bag counts"] = ""
    keep_fixed: bool = False
    changed: bool = False  # whether `change` has found anything to act on
    _groups: dict[object, int] = field(default_factory=dict)

    def rows(self, tensor: Tensor, dim: int = 0) -> Tensor:
        if tensor.dim() <= dim or tensor.size(dim) != self.old:
            return tensor
        index = torch.arange(self.new, device=tensor.device) % self.old
        return tensor.detach().index_select(dim, index).requires_grad_(tensor.requires_grad)

    def bags(self, lengths: Tensor, counts: Sequence[int], variable: bool) -> tuple[Tensor, list[int], Tensor]:
        """Takes the lengths, key after key. Returns new ones, the keys' new bag counts, and where to read each id."""
        parts = lengths.long().cpu().split(list(counts))
        firsts = accumulate((int(part.sum()) for part in parts), initial=0)
        drawn = [self._key(part, first, variable) for part, first in zip(parts, firsts)]
        new_lengths, ids = (torch.cat(column) for column in zip(*drawn))
        return new_lengths.to(lengths), [len(each) for each, _ in drawn], ids.to(lengths.device)

    def by_rank(self, counts: Sequence[int], ranks: int) -> list[list[int]]:
        return [[(count + rank) // ranks for rank in range(ranks)] for count in counts]

    def _key(self, lengths: Tensor, first_id: int, variable: bool) -> tuple[Tensor, Tensor]:
        if not len(lengths):
            return lengths, lengths
        chosen = torch.arange(self._count(len(lengths), variable)) % len(lengths)
        new = self._lengths(lengths, lengths[chosen])
        starts = (lengths.cumsum(0) - lengths)[chosen] - (new.cumsum(0) - new)
        places = starts.repeat_interleave(new) + torch.arange(int(new.sum()))
        return new, first_id + places % max(int(lengths.sum()), 1)

    def _count(self, bags: int, variable: bool) -> int:
        if not variable:
            return self.new if bags == self.old else bags
        if self.change == "bag counts" and not (self.keep_fixed and bags == self.old):
            self.changed = True
            return 1 + (bags + self.new // 2) % self.new
        return -(-bags * self.new // self.old)

    def _lengths(self, example: Tensor, lengths: Tensor) -> Tensor:
        fixed = bool((example == example[0]).all())
        if self.change in ("", "bag counts") or not example.any() or (fixed and self.keep_fixed):
            return lengths
        # Features with the same lengths, such as the items of a history and their categories, change together.
        group = self._groups.setdefault(object() if fixed else tuple(example.tolist()), len(self._groups))
        self.changed = True
        if self.change == "long bags":
            return lengths + (torch.arange(len(lengths)) % 3 == 0) * (_LONG_BAG + int(example.max()))
        return lengths * (self.change == "empty features" and group % 2 == 1)
