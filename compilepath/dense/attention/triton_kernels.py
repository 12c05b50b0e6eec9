"""Jagged attention in Triton. A program takes BLOCK rows of one head of one history, or ends if there are none.

`triton_source` writes WEIGH and DIFFERENTIATE, which are the score program, and the kernels that call these.
"""

import triton
import triton.language as tl


@triton.jit
def _history(offsets: tl.tensor, rows: tl.tensor, heads: tl.tensor, padded_length: tl.tensor) -> tl.tuple:
    """Also gives where its first row is in a tensor of [rows, heads]."""
    sample, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    start = tl.minimum(tl.maximum(tl.load(offsets + sample), 0), rows)
    length = tl.minimum(tl.minimum(tl.load(offsets + sample + 1), rows) - start, padded_length)
    return sample, head, start * heads + head, length.to(tl.int32)


@triton.jit
def _read(tensor: tl.tensor, at: tl.tensor, is_real: tl.tensor, DIM: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    lanes = tl.arange(0, LANES)[None, :]
    return tl.load(tensor + at[:, None] * DIM + lanes, is_real[:, None] & (lanes < DIM), 0.0)


@triton.jit
def _write(tensor: tl.tensor, at: tl.tensor, is_real: tl.tensor, tile: tl.tensor, DIM: tl.constexpr) -> None:
    lanes = tl.arange(0, tile.shape[1])[None, :]
    tl.store(tensor + at[:, None] * DIM + lanes, tile.to(tensor.dtype.element_ty), is_real[:, None] & (lanes < DIM))


@triton.jit
def attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    padded_length: tl.tensor,
    given: tl.tuple,
    out: tl.tensor,
    log_sums: tl.tensor,
    WEIGH: tl.constexpr,
    SOFTMAX: tl.constexpr,
    ZERO_IF_ALL_MASKED: tl.constexpr,
    CAUSAL: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    sample, head, base, length = _history(offsets, rows, heads, padded_length)
    first = tl.program_id(1) * BLOCK
    if first >= length:
        return
    i = first + tl.arange(0, BLOCK)
    queries = _read(query, base + i * heads, i < length, KEY_DIM, KEY_LANES)
    result = tl.zeros((BLOCK, VALUE_LANES), tl.float32)
    largest, total = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    done, end = length * 0, tl.minimum(first + BLOCK, length) if CAUSAL else length
    while done < end:
        j = done + tl.arange(0, BLOCK)
        keys = _read(key, base + j * heads, j < length, KEY_DIM, KEY_LANES)
        values = _read(value, base + j * heads, j < length, VALUE_DIM, VALUE_LANES)
        scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
        weights = WEIGH(scores, sample, head, i[:, None], j[None, :], given)
        weights = tl.where(j[None, :] < length, weights, float("-inf") if SOFTMAX else 0.0)
        if SOFTMAX:
            new_largest = tl.maximum(largest, tl.max(weights, 1))
            shift = tl.where(new_largest == float("-inf"), 0.0, new_largest)
            shrink, weights = tl.exp(largest - shift), tl.exp(weights - shift[:, None])
            largest, total, result = new_largest, total * shrink + tl.sum(weights, 1), result * shrink[:, None]
        result += tl.dot(weights.to(values.dtype), values, input_precision=PRECISION)
        done += BLOCK
    if SOFTMAX:
        is_empty = (total == 0) & ZERO_IF_ALL_MASKED
        result = tl.where(is_empty[:, None], 0.0, result / total[:, None])
        tl.store(log_sums + base + i * heads, tl.where(is_empty, float("inf"), largest + tl.log(total)), i < length)
    _write(out, base + i * heads, i < length, result, VALUE_DIM)


@triton.jit
def attend_backward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    padded_length: tl.tensor,
    given: tl.tuple,
    out_grad: tl.tensor,
    log_sums: tl.tensor,
    row_grads: tl.tensor,
    query_grad: tl.tensor,
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    tallies: tl.tuple,
    FOR_KEYS: tl.constexpr,
    DIFFERENTIATE: tl.constexpr,
    CAUSAL: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """It runs for blocks of queries and then for blocks of keys, so that no two programs write to one row."""
    sample, head, base, length = _history(offsets, rows, heads, padded_length)
    first = tl.program_id(1) * BLOCK
    if first >= length:
        return
    own = first + tl.arange(0, BLOCK)
    sums, value_sums = tl.zeros((BLOCK, KEY_LANES), tl.float32), tl.zeros((BLOCK, VALUE_LANES), tl.float32)
    done = first if CAUSAL and FOR_KEYS else first * 0
    end = tl.minimum(first + BLOCK, length) if CAUSAL and not FOR_KEYS else length
    while done < end:
        other = done + tl.arange(0, BLOCK)
        i, j = other if FOR_KEYS else own, own if FOR_KEYS else other
        queries = _read(query, base + i * heads, i < length, KEY_DIM, KEY_LANES)
        out_grads = _read(out_grad, base + i * heads, i < length, VALUE_DIM, VALUE_LANES)
        keys = _read(key, base + j * heads, j < length, KEY_DIM, KEY_LANES)
        values = _read(value, base + j * heads, j < length, VALUE_DIM, VALUE_LANES)
        weights, score_grads = DIFFERENTIATE(
            tl.dot(queries, tl.trans(keys), input_precision=PRECISION),
            sample,
            head,
            i[:, None],
            j[None, :],
            given,
            tl.dot(out_grads, tl.trans(values), input_precision=PRECISION),
            tl.load(log_sums + base + i * heads, i < length, 0.0)[:, None],
            tl.load(row_grads + base + i * heads, i < length, 0.0)[:, None],
            (i < length)[:, None] & (j < length)[None, :],
            tallies,
            FOR_KEYS,
        )
        if FOR_KEYS:
            sums += tl.dot(tl.trans(score_grads).to(queries.dtype), queries, input_precision=PRECISION)
            value_sums += tl.dot(tl.trans(weights).to(out_grads.dtype), out_grads, input_precision=PRECISION)
        else:
            sums += tl.dot(score_grads.to(keys.dtype), keys, input_precision=PRECISION)
        done += BLOCK
    _write(key_grad if FOR_KEYS else query_grad, base + own * heads, own < length, sums, KEY_DIM)
    if FOR_KEYS:
        _write(value_grad, base + own * heads, own < length, value_sums, VALUE_DIM)


@triton.jit
def in_range(address: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(address, 0), size - 1)


@triton.jit
def tally(into: tl.tuple, address: tl.tensor, grad: tl.tensor, is_real: tl.tensor, ADDS: tl.constexpr) -> None:
    """Sums of floats depend on their order, and sums of integers do not. So the first pass finds the largest term,
    and the second adds each term as a whole multiple of a tiny part of that."""
    largest, sums, copies, size, parts = into
    grad = tl.where(is_real, grad, 0.0)
    if ADDS:
        multiples = grad / tl.load(largest).to(tl.float32, bitcast=True) * parts
        own_copy = sums + (tl.program_id(0) % copies).to(tl.int64) * size  # copies spread the contention
        cells = tl.broadcast_to(own_copy + address, grad.shape)
        tl.atomic_add(cells, multiples.to(tl.int64), grad != 0, sem="relaxed")
    else:
        tl.atomic_max(largest, tl.max(tl.abs(grad).to(tl.int32, bitcast=True)), sem="relaxed")


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    z = x * x
    near_zero = x * (1 + z * (-1 / 3 + z * (2 / 15 + z * (-17 / 315 + z * (62 / 2835)))))
    return tl.where(z < 0.0625, near_zero, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def divide(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Rounded to nearest, which `/` is not: a bucket may begin exactly at this quotient."""
    left, right = tl.broadcast(left, right)
    return tl.div_rn(left, right)
