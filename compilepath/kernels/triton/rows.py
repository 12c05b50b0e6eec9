"""Loads and stores table rows by address, in the variant's TABLE_TYPE."""

import triton
import triton.language as tl

from compilepath.kernels.variant import Action, Decay

SGD = tl.constexpr(int(Action.SGD))
ADAGRAD = tl.constexpr(int(Action.ADAGRAD))
ROWWISE_ADAGRAD = tl.constexpr(int(Action.ROWWISE_ADAGRAD))
SQUARED_NORM = tl.constexpr(int(Action.SQUARED_NORM))
COLLECT = tl.constexpr(int(Action.COLLECT))
SPARSE_ADAM = tl.constexpr(int(Action.SPARSE_ADAM))
L2, DECOUPLED = tl.constexpr(int(Decay.L2)), tl.constexpr(int(Decay.DECOUPLED))
FLOAT32, FLOAT16 = tl.constexpr(0), tl.constexpr(1)


@triton.jit
def row_at(
    address: tl.tensor, row: tl.tensor, TABLE_TYPE: tl.constexpr, DIM: tl.constexpr, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    """Points to rows, [ROWS, 1], of the table at `address`. They are moved up to ALIGNMENT bytes at a time."""
    address += row * (DIM * (4 if TABLE_TYPE == FLOAT32 else 2))
    if TABLE_TYPE == FLOAT32:
        pointer = address.to(tl.pointer_type(tl.float32))
    elif TABLE_TYPE == FLOAT16:
        pointer = address.to(tl.pointer_type(tl.float16))
    else:
        pointer = address.to(tl.pointer_type(tl.uint16))  # by hand, since the interpreter misrounds bfloat16
    return tl.multiple_of(pointer, [ALIGNMENT, ALIGNMENT])  # on a call's result, the hint would be lost in inlining


@triton.jit
def floats_at(address: tl.tensor, offset: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    return row_at(address, offset, FLOAT32, 1, ALIGNMENT)


@triton.jit
def largest(of_rows: tl.tensor) -> tl.tensor:
    """Axis by axis, or the compiler would compute the rows' numbers again in another layout."""
    return tl.max(tl.max(of_rows, 1), 0)


@triton.jit
def row_sums(values: tl.tensor) -> tl.tensor:
    """[ROWS, 1], by adding neighbours. One `tl.sum` would add in the order of whichever layout the tile got."""
    if values.shape[1] > 1:
        values = row_sums(tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)), 2))
    return values


@triton.jit
def widen(stored: tl.tensor, TABLE_TYPE: tl.constexpr) -> tl.tensor:
    if TABLE_TYPE > FLOAT16:
        stored = (stored.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return stored.to(tl.float32)


@triton.jit
def narrow(values: tl.tensor, TABLE_TYPE: tl.constexpr) -> tl.tensor:
    if TABLE_TYPE == FLOAT32:
        stored = values
    elif TABLE_TYPE == FLOAT16:
        stored = values.to(tl.float16)
    else:
        bits = values.to(tl.uint32, bitcast=True)
        stored = tl.where(values != values, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16)
    return stored


@triton.jit
def rounded(values: tl.tensor, TABLE_TYPE: tl.constexpr) -> tl.tensor:
    """Eager holds pooled rows and gradients in the table's type."""
    return widen(narrow(values, TABLE_TYPE), TABLE_TYPE)


@triton.jit
def read(pointers: tl.tensor, mask: tl.tensor, TABLE_TYPE: tl.constexpr) -> tl.tensor:
    return widen(tl.load(pointers, mask, other=0), TABLE_TYPE)


@triton.jit
def write(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, TABLE_TYPE: tl.constexpr) -> None:
    tl.store(pointers, narrow(values, TABLE_TYPE), mask)
