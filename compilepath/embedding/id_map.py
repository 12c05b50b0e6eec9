"""Turns ids that have no fixed range into rows of a table."""

from typing import NamedTuple

import torch
from torch import Tensor

from compilepath.kernels.cpp.calls import plain_kernel, run


class IdMap(NamedTuple):
    known: Tensor  # int64, ascending, never empty
    rows: Tensor  # of each known id
    fallback: int  # the row of every other id

    def rows_of(self, ids: Tensor) -> Tensor:
        known, rows, ids = (each.long().contiguous() for each in (self.known, self.rows, ids))
        if not (ids.is_cpu and known.is_cpu and rows.is_cpu and known.shape == rows.shape):
            at = torch.searchsorted(known[:-1], ids)
            return torch.where(known[at] == ids, rows[at], self.fallback)
        found = torch.empty_like(ids)
        entries = (known.data_ptr(), rows.data_ptr(), known.numel(), self.fallback)
        run(plain_kernel("find", 8, "id_map.cpp"), *entries, ids.data_ptr(), ids.numel(), found.data_ptr())
        return found
