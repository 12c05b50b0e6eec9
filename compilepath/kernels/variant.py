"""Everything that a kernel is specialised on."""

from enum import IntEnum
from typing import NamedTuple

import torch


class Action(IntEnum):
    """What a kernel does with each row. From SGD on, it gets the row's merged gradient."""

    POOL = 0
    WEIGHT_GRADIENT = 1
    SGD = 2
    ADAGRAD = 3
    ROWWISE_ADAGRAD = 4
    SPARSE_ADAM = 5
    SQUARED_NORM = 6


class Pooling(IntEnum):
    SUM = 0
    MEAN = 1


TABLE_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Variant(NamedTuple):
    action: Action
    table_type: torch.dtype
    width: int
    pooling: Pooling  # MEAN: some feature of the launch takes a mean
    id_type: torch.dtype
    weighted: bool
    variable: bool  # bags are expanded by inverse indices

    def constants(self) -> dict[str, int]:
        """As the templates name them."""
        return {
            "ACTION": int(self.action),
            "TABLE_TYPE": TABLE_TYPES.index(self.table_type),
            "WIDTH": self.width,
            "MEAN": int(self.pooling),
            "ID_BITS": 8 * self.id_type.itemsize,
            "WEIGHTED": int(self.weighted),
            "VARIABLE": int(self.variable),
        }
