"""Merges each table's gradient rows and acts on them, with no atomics, so that results repeat exactly.

`stage` writes each bag's gradient and one entry per id. The entries are sorted by row. `merge_blocks` sums equal
rows within fixed blocks of them, so a hot id's long run is spread over many programs, and `merge_runs` joins the
runs that cross blocks.
"""

import triton
import triton.language as tl

from compilepath.kernels.triton.rows import (
    ADAGRAD,
    ROWWISE_ADAGRAD,
    SGD,
    SQUARED_NORM,
    WEIGHT_GRADIENT,
    elements_at,
    read,
    rounded,
    write,
)

TABLE_FIELDS, USE_FIELDS = tl.constexpr(8), tl.constexpr(6)
ENTRIES_AT_ONCE = tl.constexpr(16)


@triton.jit
def _first_not_below(ordered: tl.tensor, size: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    low = tl.zeros(wanted.shape, tl.int64)
    high = low + size
    while tl.max(high - low, 0) > 0:
        middle, searching = (low + high) // 2, low < high
        below = tl.load(ordered + middle, searching, other=0) < wanted
        low, high = tl.where(searching & below, middle + 1, low), tl.where(searching & ~below, middle, high)
    return low


@triton.jit(do_not_specialize=["samples", "id_count", "bag_count", "call", "first_entry", "first_staged"])
def stage(
    ids: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    sorted_inverse: tl.tensor,
    sample_order: tl.tensor,
    grad: tl.tensor,
    grad_stride: tl.tensor,
    samples: tl.tensor,
    id_count: tl.tensor,
    bag_count: tl.tensor,
    uses: tl.tensor,
    tables: tl.tensor,
    call: tl.tensor,
    first_entry: tl.tensor,
    first_staged: tl.tensor,
    staged: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    owners: tl.tensor,
    factors: tl.tensor,
    ACTION: tl.constexpr,
    TABLE_TYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    MEAN: tl.constexpr,
    WEIGHTED: tl.constexpr,
    VARIABLE: tl.constexpr,
    FLAT: tl.constexpr,
    LANES: tl.constexpr,
    BAGS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """For WEIGHT_GRADIENT, `uses` is a forward launch's features, and `factors` gets the result."""
    if ACTION == WEIGHT_GRADIENT:
        use = uses + 5 * tl.program_id(1)
        slot, copy = slots + 3 * tl.load(use), tl.load(use + 4)
        table = elements_at(tl.load(use + 1), TABLE_TYPE)
        bags = tl.load(slot + 1)
    else:
        use = uses + USE_FIELDS * tl.program_id(1)
        ours = tl.load(use) == call
        slot, owner, copy = slots + 3 * tl.where(ours, tl.load(use + 1), 0), tl.load(use + 4), tl.load(use + 5)
        first_key = tl.load(tables + TABLE_FIELDS * owner + 7)
        bags = tl.where(ours, tl.load(slot + 1), 0)
    first_bag, place = tl.load(slot), tl.load(slot + 2)
    if FLAT:
        grad, grad_stride = grad + place, WIDTH
    else:
        grad += tl.load(use + 2)
    lanes, ahead = tl.arange(0, LANES), tl.arange(0, AT_ONCE)[None, :]
    in_row = lanes < WIDTH
    block = tl.program_id(0).to(tl.int64) * BAGS
    while block < bags:
        bag = block + tl.arange(0, BAGS)
        present = bag < bags
        if VARIABLE:
            low = _first_not_below(sorted_inverse + place * samples, samples, bag)
            readers = tl.where(present, _first_not_below(sorted_inverse + place * samples, samples, bag + 1) - low, 0)
            parts = tl.zeros((BAGS, AT_ONCE, LANES), tl.float32)
            done, most = tl.zeros((), tl.int64), tl.max(readers, 0)
            while done < most:
                reads = done + ahead < readers[:, None]
                sample = tl.load(sample_order + place * samples + low[:, None] + done + ahead, reads, other=0)
                at = grad + sample[:, :, None] * grad_stride + lanes[None, None, :]
                parts += tl.load(at, reads[:, :, None] & in_row[None, None, :], other=0)
                done += AT_ONCE
            of_bag = tl.sum(parts, 1)
        else:
            of_bag = tl.load(
                grad + bag[:, None] * grad_stride + lanes[None, :], present[:, None] & in_row[None, :], other=0
            )
        of_bag = rounded(of_bag, TABLE_TYPE)
        begin = tl.load(starts + first_bag + bag, present, other=0)
        length = tl.load(starts + first_bag + bag + 1, present, other=0) - begin
        if MEAN:
            of_bag /= tl.where(tl.load(use + 3) != 0, tl.maximum(length, 1), 1).to(tl.float32)[:, None]
        source = first_staged + copy * bag_count + first_bag + bag
        if ACTION != WEIGHT_GRADIENT:
            tl.store(staged + source[:, None] * WIDTH + lanes[None, :], of_bag, present[:, None] & in_row[None, :])
        step, longest = tl.zeros((), tl.int64), tl.max(length, 0)
        stretch = tl.arange(0, AT_ONCE if ACTION == WEIGHT_GRADIENT else ENTRIES_AT_ONCE)[None, :]
        while step < longest:
            inside, k = step + stretch < length[:, None], begin[:, None] + step + stretch
            row, entry = tl.load(ids + k, inside, other=0).to(tl.int64), first_entry + copy * id_count + k
            if ACTION == WEIGHT_GRADIENT:
                mask = inside[:, :, None] & in_row[None, None, :]
                values = read(table + row[:, :, None] * WIDTH + lanes[None, None, :], mask, TABLE_TYPE)
                tl.store(factors + entry, tl.sum(values * of_bag[:, None, :], 2), inside)
            else:
                tl.store(keys + entry, (first_key + row).to(keys.dtype.element_ty), inside)
                tl.store(sources + entry, source[:, None] + 0 * k, inside)
                tl.store(owners + entry, (owner + 0 * k).to(tl.int32), inside)
                if WEIGHTED:
                    tl.store(factors + entry, tl.load(weights + k, inside, other=0), inside)
            step += stretch.shape[1]
        block += tl.num_programs(0) * BAGS


@triton.jit
def _act(
    grad: tl.tensor,
    key: tl.tensor,
    owner: tl.tensor,
    active: tl.tensor,
    tables: tl.tensor,
    coefficients: tl.tensor,
    scale: tl.tensor,
    sound: tl.tensor,
    norm: tl.tensor,
    ACTION: tl.constexpr,
    TABLE_TYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Does the action for each active row of `grad`."""
    if sound is not None:
        active = tl.where(tl.load(sound), active, False)
    table, lanes = tables + TABLE_FIELDS * owner, tl.arange(0, LANES)[None, :]
    mask = active[:, None] & (lanes < WIDTH)
    numbers = coefficients + 5 * tl.load(table + 6)
    rate, epsilon = tl.load(numbers)[:, None], tl.load(numbers + 1)[:, None]
    grad *= tl.load(numbers + 4)[:, None]
    if scale is not None:
        grad *= tl.load(scale)
    grad = tl.where(mask, rounded(grad, TABLE_TYPE), 0.0)
    if ACTION == SQUARED_NORM:
        tl.store(norm, tl.sum(tl.sum(grad * grad, 1), 0))
    else:
        row = key.to(tl.int64) - tl.load(table + 7)
        at = row[:, None] * WIDTH + lanes
        weights = elements_at(tl.load(table), TABLE_TYPE)[:, None] + at
        first_state = elements_at(tl.load(table + 1), TABLE_TYPE)[:, None]
        old = read(weights, mask, TABLE_TYPE)
        # Several warps may hold one element. Each barrier lets them all read it before one of them writes it.
        if ACTION == SGD:
            move = grad
            tl.debug_barrier()
        elif ACTION == ROWWISE_ADAGRAD:
            total = read(first_state + row[:, None], active[:, None], TABLE_TYPE)
            total += tl.sum(grad * grad, 1)[:, None] / WIDTH
            move = grad / (tl.sqrt_rn(total) + epsilon)
            tl.debug_barrier()
            write(first_state + row[:, None], total, active[:, None], TABLE_TYPE)
        elif ACTION == ADAGRAD:
            total = read(first_state + at, mask, TABLE_TYPE) + grad * grad
            move = grad / (tl.sqrt_rn(total) + epsilon)
            tl.debug_barrier()
            write(first_state + at, total, mask, TABLE_TYPE)
        else:
            second_state = elements_at(tl.load(table + 2), TABLE_TYPE)[:, None]
            mean, square = read(first_state + at, mask, TABLE_TYPE), read(second_state + at, mask, TABLE_TYPE)
            mean += (grad - mean) * tl.load(numbers + 2)[:, None]
            square += (grad * grad - square) * tl.load(numbers + 3)[:, None]
            move = mean / (tl.sqrt_rn(square) + epsilon)
            tl.debug_barrier()
            write(first_state + at, mean, mask, TABLE_TYPE)
            write(second_state + at, square, mask, TABLE_TYPE)
        write(weights, old - rate * move, mask, TABLE_TYPE)


@triton.jit
def _sum_equal(key: tl.tensor, grads: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Gives each entry the sum over the entries with its key."""
    same = key[:, None] == key[None, :]
    if BLOCK < 16:  # too few for `tl.dot`
        sums = tl.sum(tl.where(same[:, :, None], grads[None, :, :], 0.0), 1)
    else:
        # As 0 * inf is NaN, values that are not finite are kept out of the product, and spoil only their own row.
        ones, finite = same.to(tl.float32), tl.abs(grads) < float("inf")
        sums = tl.dot(ones, tl.where(finite, grads, 0.0), input_precision="ieee")
        if tl.min(finite.to(tl.int32)) == 0:
            spoilt = tl.dot(ones, tl.where(finite, 0.0, 1.0), input_precision="ieee") > 0
            sums = tl.where(spoilt, float("nan"), sums)
    return sums


@triton.jit(do_not_specialize=["count", "unused_key"])
def merge_blocks(
    keys: tl.tensor,
    order: tl.tensor,
    sources: tl.tensor,
    owners: tl.tensor,
    factors: tl.tensor,
    staged: tl.tensor,
    count: tl.tensor,
    unused_key: tl.tensor,
    heads: tl.tensor,
    carries: tl.tensor,
    tables: tl.tensor,
    coefficients: tl.tensor,
    scale: tl.tensor,
    sound: tl.tensor,
    norms: tl.tensor,
    ACTION: tl.constexpr,
    TABLE_TYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    WEIGHTED: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A run that goes on into the next block leaves its sum in `heads`; one that came from the last, in `carries`."""
    block, within, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, LANES)[None, :]
    at = block * BLOCK + within
    key = tl.load(keys + at, at < count, other=unused_key)
    real = key != unused_key
    entry = tl.load(order + at, real, other=0)
    source = tl.load(sources + entry, real, other=0)
    grads = tl.load(staged + source[:, None] * WIDTH + lanes, real[:, None] & (lanes < WIDTH), other=0)
    if WEIGHTED:
        grads *= tl.load(factors + entry, real, other=0)[:, None]
    sums = _sum_equal(key, grads, BLOCK)

    begins = real & (key != tl.load(keys + at - 1, real & (at > 0), other=-1))
    goes_on = key == tl.load(keys + (block + 1) * BLOCK, (block + 1) * BLOCK < count, other=-1)
    spare = block * WIDTH + lanes + 0 * within[:, None]
    tl.store(heads + spare, sums, (begins & goes_on)[:, None] & (lanes < WIDTH))
    tl.store(carries + spare, sums, (real & ~begins & (within == 0))[:, None] & (lanes < WIDTH))
    whole = begins & ~goes_on
    owner = tl.load(owners + entry, whole, other=0)
    _act(sums, key, owner, whole, tables, coefficients, scale, sound, norms + block, ACTION, TABLE_TYPE, WIDTH, LANES)


@triton.jit(do_not_specialize=["count", "unused_key"])
def merge_runs(
    keys: tl.tensor,
    order: tl.tensor,
    owners: tl.tensor,
    count: tl.tensor,
    unused_key: tl.tensor,
    heads: tl.tensor,
    carries: tl.tensor,
    tables: tl.tensor,
    coefficients: tl.tensor,
    scale: tl.tensor,
    sound: tl.tensor,
    norms: tl.tensor,
    ACTION: tl.constexpr,
    TABLE_TYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    JOINED: tl.constexpr,
) -> None:
    """Finishes the run, if any, that begins in this block and leaves it. The last block has no program."""
    block, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)[None, :]
    last = (block + 1) * BLOCK - 1
    key = tl.load(keys + last)
    before = tl.load(keys + block * BLOCK - 1, block > 0, other=-1)
    if (key != unused_key) & (key != before) & (key == tl.load(keys + last + 1)):
        parts = tl.zeros((JOINED, LANES), tl.float32)
        following, found = block + 1, tl.full((), JOINED, tl.int32)
        while found == JOINED:
            blocks = following + tl.arange(0, JOINED)
            ours = tl.load(keys + blocks * BLOCK, blocks * BLOCK < count, other=-1) == key
            parts += tl.load(carries + blocks[:, None] * WIDTH + lanes, ours[:, None] & (lanes < WIDTH), other=0)
            following, found = following + JOINED, tl.sum(ours.to(tl.int32), 0)
        total = tl.load(heads + block * WIDTH + lanes, lanes < WIDTH, other=0) + tl.sum(parts, 0)[None, :]
        one = tl.zeros((1,), tl.int32)
        owner = tl.load(owners + tl.load(order + last)) + one
        _act(
            total,
            key + one,
            owner,
            one == 0,
            tables,
            coefficients,
            scale,
            sound,
            norms + block,
            ACTION,
            TABLE_TYPE,
            WIDTH,
            LANES,
        )
