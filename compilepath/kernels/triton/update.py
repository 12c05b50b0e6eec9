"""Applies an action and its options to a tile of rows."""

import triton
import triton.language as tl

from compilepath.kernels.triton.rounding import round_stochastically
from compilepath.kernels.triton.rows import (
    ADAGRAD,
    DECOUPLED,
    L2,
    ROWWISE_ADAGRAD,
    SGD,
    SPARSE_ADAM,
    read,
    row_at,
    row_sums,
    write,
)


@triton.jit
def update(
    grad: tl.tensor,
    key: tl.tensor,
    table: tl.tensor,
    numbers: tl.tensor,
    present: tl.tensor,
    ACTION: tl.constexpr,
    TABLE_TYPE: tl.constexpr,
    STATE_TYPE: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    DECAY: tl.constexpr,
    LIMITS_NORM: tl.constexpr,
    DIM: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    """`table` points into `Targets.table_descriptor`, and `numbers` into `UpdateArgs.coefficients`."""
    lanes, row = tl.arange(0, grad.shape[1])[None, :], key - tl.load(table + 7)
    mask, epsilon = present & (lanes < DIM), tl.load(numbers + 1)
    weights = row_at(tl.load(table), row, TABLE_TYPE, DIM, ALIGNMENT) + lanes
    old = read(weights, mask, TABLE_TYPE)
    if DECAY == L2:
        grad += tl.load(numbers + 5) * old
    if DECAY == DECOUPLED:
        old -= tl.load(numbers + 5) * old
    # Several warps may hold one element. Each barrier lets them all read it before one of them writes it.
    if ACTION == SGD:
        move = grad
        tl.debug_barrier()
    elif ACTION == ROWWISE_ADAGRAD:
        first_state = row_at(tl.load(table + 1), row, STATE_TYPE, 1, 1)
        total = read(first_state, present, STATE_TYPE) + row_sums(grad * grad) / DIM
        move = grad / (tl.sqrt_rn(total) + epsilon)
        tl.debug_barrier()
        write(first_state, total, present, STATE_TYPE)
    elif ACTION == ADAGRAD:
        first_state = row_at(tl.load(table + 1), row, STATE_TYPE, DIM, ALIGNMENT) + lanes
        total = read(first_state, mask, STATE_TYPE) + grad * grad
        tl.debug_barrier()
        write(first_state, total, mask, STATE_TYPE)
        move = grad / (tl.sqrt_rn(total) + epsilon)
    else:
        first_state = row_at(tl.load(table + 1), row, STATE_TYPE, DIM, ALIGNMENT) + lanes
        if ACTION == SPARSE_ADAM:
            second_state = row_at(tl.load(table + 2), row, STATE_TYPE, DIM, ALIGNMENT) + lanes
            squares, has_square = grad * grad, mask
        else:
            second_state = row_at(tl.load(table + 2), row, STATE_TYPE, 1, 1)
            squares, has_square = row_sums(grad * grad) / DIM, present
        mean, square = read(first_state, mask, STATE_TYPE), read(second_state, has_square, STATE_TYPE)
        mean += (grad - mean) * tl.load(numbers + 2)
        square += (squares - square) * tl.load(numbers + 3)
        tl.debug_barrier()
        write(first_state, mean, mask, STATE_TYPE)
        write(second_state, square, has_square, STATE_TYPE)
        move = mean / (tl.sqrt_rn(square) + epsilon)
    new = old - tl.load(numbers) * move
    if LIMITS_NORM:
        norm, limit = tl.sqrt_rn(row_sums(tl.where(mask, new * new, 0.0))), tl.load(numbers + 6)
        new *= limit / tl.where(norm > limit, norm, limit)
    if STOCHASTIC:
        new = round_stochastically(new, tl.load(numbers + 7), tl.load(numbers + 8), key, TABLE_TYPE)
    write(weights, new, mask, TABLE_TYPE)
