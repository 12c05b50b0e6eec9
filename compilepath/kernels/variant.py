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
    COLLECT = 7  # lists it, for a sweep of the whole table


class Pooling(IntEnum):
    SUM = 0
    MEAN = 1


TABLE_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Variant(NamedTuple):
    action: Action
    table_type: torch.dtype
    dim: int
    pooling: Pooling  # MEAN: some feature of the launch takes a mean
    id_type: torch.dtype
    weighted: bool
    variable: bool  # bags are expanded by inverse indices
    # The C++ templates find out the rest as they run.
    flat: bool = False  # each feature's pooled rows stand together, in one vector
    alignment: int = 16  # of the rows of tables and of their state, in bytes
    pooled_alignment: int = 16  # of pooled rows, or of their gradient
    long_keys: bool = False  # the rows of all tables cannot be numbered in 32 bits
    scaled: bool = False  # by clipping
    masked: bool = False  # by the flag of a check

    def constants(self) -> dict[str, int]:
        """As the templates name them."""
        return {
            "ACTION": int(self.action),
            "TABLE_TYPE": TABLE_TYPES.index(self.table_type),
            "DIM": self.dim,
            "MEAN": int(self.pooling),
            "ID_BITS": 8 * self.id_type.itemsize,
            "WEIGHTED": int(self.weighted),
            "VARIABLE": int(self.variable),
        }
