"""Stochastic rounding in torch operators: the reference for `cpp/rounding.h` and `triton/rounding.py`.

Noise is added to the bits of a float32 that the table's type drops. It is a hash of a seed, a count of updates and the
row, so it needs no state, and depends on neither threads nor tiles. Along a row it steps by the golden ratio, which
costs one addition and leaves each element's noise uniform.
"""

import torch
from torch import Tensor

GOLDEN, MIXERS = 0x9E3779B9, (0x7FEB352D, 0x846CA68B)
SMALLEST_NORMAL = 2.0**-14  # of float16. Adding it gives a smaller number the spacing that float16 has there.
_WORD = 2**32 - 1


def _mixed(words: Tensor) -> Tensor:
    for shift, factor in zip((16, 15), MIXERS):
        words = (words ^ words >> shift) * factor & _WORD
    return words ^ words >> 16


def round_stochastically(rows: Tensor, dtype: torch.dtype, seed: Tensor, count: Tensor, keys: Tensor) -> Tensor:
    """float32 [rows, dim] that is exact in `dtype`. `keys` numbers the rows."""
    dropped = 13 if dtype == torch.float16 else 16
    of_rows = _mixed(_mixed(seed.long() + count.long() * GOLDEN & _WORD) + keys & _WORD)
    noise = (of_rows[:, None] + torch.arange(rows.size(1), device=rows.device) * GOLDEN & _WORD) >> 32 - dropped
    is_small = (rows.abs() < SMALLEST_NORMAL) & (dtype == torch.float16)
    shift = torch.where(is_small, torch.full_like(rows, SMALLEST_NORMAL).copysign(rows), 0)
    bits = ((rows + shift).view(torch.int32) + noise.int()) >> dropped << dropped
    return torch.where(rows.isnan(), rows, bits.view(torch.float32) - shift)
