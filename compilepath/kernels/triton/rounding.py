"""Stochastic rounding. `kernels/rounding.py` explains it, and gives the same bits."""

import triton
import triton.language as tl

from compilepath.kernels import rounding
from compilepath.kernels.triton.rows import FLOAT16

GOLDEN, SMALLEST_NORMAL = tl.constexpr(rounding.GOLDEN), tl.constexpr(rounding.SMALLEST_NORMAL)
FIRST_MIXER, SECOND_MIXER = map(tl.constexpr, rounding.MIXERS)


@triton.jit
def _mixed(words: tl.tensor) -> tl.tensor:
    words = (words ^ (words >> 16)) * FIRST_MIXER
    words = (words ^ (words >> 15)) * SECOND_MIXER
    return words ^ (words >> 16)


@triton.jit
def round_stochastically(
    rows: tl.tensor, seed: tl.tensor, count: tl.tensor, keys: tl.tensor, TABLE_TYPE: tl.constexpr
) -> tl.tensor:
    """The result is exact in the table's type."""
    dropped: tl.constexpr = 13 if TABLE_TYPE == FLOAT16 else 16
    of_rows = _mixed(_mixed(seed.to(tl.uint32) + count.to(tl.uint32) * GOLDEN) + keys.to(tl.uint32))
    noise = (of_rows + tl.arange(0, rows.shape[1])[None, :].to(tl.uint32) * GOLDEN) >> (32 - dropped)
    shift = 0.0
    if TABLE_TYPE == FLOAT16:
        shift = tl.where(tl.abs(rows) < SMALLEST_NORMAL, tl.where(rows < 0, -SMALLEST_NORMAL, SMALLEST_NORMAL), 0.0)
    bits = (((rows + shift).to(tl.uint32, bitcast=True) + noise) >> dropped) << dropped
    return tl.where(rows != rows, rows, bits.to(tl.float32, bitcast=True) - shift)
