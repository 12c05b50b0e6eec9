"""Reads stored rows: floats, or FBGEMM's quantised row-wise format. See `Storage`."""

import triton
import triton.language as tl

from compilepath.kernels import storage
from compilepath.kernels.triton.rows import read, row_at

SCALE_AND_BIAS_BYTES = tl.constexpr(storage.SCALE_AND_BIAS_BYTES)


@triton.jit
def read_stored(
    rows: tl.tensor,
    lanes: tl.tensor,
    wanted: tl.tensor,
    TABLE_TYPE: tl.constexpr,
    CODE_BITS: tl.constexpr,
    DIM: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> tl.tensor:
    """float32 [ROWS, LANES], from the addresses `rows`. Those that are not `wanted` are zeros."""
    inside = wanted & (lanes < DIM)
    if CODE_BITS == 0:
        values = read(row_at(rows, 0, TABLE_TYPE, DIM, ALIGNMENT) + lanes, inside, TABLE_TYPE)
    else:
        first_bytes = tl.multiple_of(rows.to(tl.pointer_type(tl.uint8)), [ALIGNMENT, ALIGNMENT])
        codes = tl.load(first_bytes + SCALE_AND_BIAS_BYTES + lanes // (8 // CODE_BITS), inside, other=0).to(tl.int32)
        if CODE_BITS < 8:
            codes = (codes >> (lanes * CODE_BITS % 8)) & ((1 << CODE_BITS) - 1)
        scale, bias = _float16_at(rows, wanted, ALIGNMENT), _float16_at(rows + 2, wanted, ALIGNMENT)
        values = codes.to(tl.float32) * scale + bias
    return values


@triton.jit
def _float16_at(addresses: tl.tensor, wanted: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    if ALIGNMENT >= 2:
        number = tl.load(addresses.to(tl.pointer_type(tl.float16)), wanted, other=0)
    else:
        low = addresses.to(tl.pointer_type(tl.uint8))
        bits = tl.load(low, wanted, other=0).to(tl.int32) | (tl.load(low + 1, wanted, other=0).to(tl.int32) << 8)
        number = bits.to(tl.uint16).to(tl.float16, bitcast=True)
    return number.to(tl.float32)
