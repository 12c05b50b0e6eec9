"""A process group, and this rank's place in it."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist


class Ranks(NamedTuple):
    group: Any
    size: int
    own: int
    device: torch.device
    job: "Ranks | None" = None  # under 2D sharding: all ranks, of which these hold one copy of the tables

    @property
    def everyone(self) -> "Ranks":
        return self.job or self

    def gather(self, value: Any) -> list[Any]:
        """Every rank's small Python value. It waits for them all."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values
