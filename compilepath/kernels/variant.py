"""Everything that a kernel is specialised on."""

from enum import IntEnum
from typing import NamedTuple

import torch

from compilepath.kernels.storage import Storage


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
    PARTIAL_ROWWISE_ADAM = 8


# For each of an action's state tensors, whether it has one number per row. Otherwise it has one per element.
STATES = {
    Action.ADAGRAD: (False,),
    Action.ROWWISE_ADAGRAD: (True,),
    Action.SPARSE_ADAM: (False, False),
    Action.PARTIAL_ROWWISE_ADAM: (False, True),
}


class Decay(IntEnum):
    """Of the rows that have a gradient."""

    NONE = 0
    L2 = 1  # adds a share of the row to its gradient
    DECOUPLED = 2  # takes a share off the row


class Options(NamedTuple):
    """What an update does besides its action."""

    stochastic: bool = False  # rounds the new row to the table's type at random, without bias
    decay: Decay = Decay.NONE
    limits_norm: bool = False  # of the new row


class Pooling(IntEnum):
    SUM = 0
    MEAN = 1


TABLE_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Variant(NamedTuple):
    action: Action
    table_type: torch.dtype  # for quantised rows float32, which they decode to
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
    # Both languages are specialised on these. The first two are `TableSpec`'s.
    storage: Storage | None = None
    output_type: torch.dtype | None = None
    pooled_type: torch.dtype = torch.float32  # of the tensor that holds the pooled rows
    state_type: torch.dtype | None = None  # otherwise the table's
    options: Options = Options()

    @property
    def rows_stored_as(self) -> Storage:
        return self.storage or Storage.unpadded(self.table_type, self.dim)

    def constants(self) -> dict[str, int]:
        """As the templates name them."""
        return {
            "ACTION": int(self.action),
            "TABLE_TYPE": TABLE_TYPES.index(self.table_type),
            "CODE_BITS": self.rows_stored_as.code_bits,
            "ROW_BYTES": self.rows_stored_as.row_bytes,
            "OUTPUT_TYPE": TABLE_TYPES.index(self.output_type or self.table_type),
            "POOLED_TYPE": TABLE_TYPES.index(self.pooled_type),
            "STATE_TYPE": TABLE_TYPES.index(self.state_type or self.table_type),
            "STOCHASTIC": int(self.options.stochastic),
            "DECAY": int(self.options.decay),
            "LIMITS_NORM": int(self.options.limits_norm),
            "DIM": self.dim,
            "MEAN": int(self.pooling),
            "ID_BITS": 8 * self.id_type.itemsize,
            "WEIGHTED": int(self.weighted),
            "VARIABLE": int(self.variable),
        }
