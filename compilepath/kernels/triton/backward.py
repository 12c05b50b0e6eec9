"""Sums the runs of sorted entries and acts on each sum. There are no atomics, so results repeat exactly.

Gradient rows are read where they are. A hot id is summed as a tree: `sum_blocks` first sums every aligned block of 16,
256 or 4096 entries that lies within one run, all blocks of a size at once. A run then adds its loose entries and its
largest blocks, one after another. The order of the additions depends on the entries' places alone, not on the tile.

A launch serves one group of tables. `bounds` points to the first entry of that group, and to that of the next.
"""

import triton
import triton.language as tl

from compilepath.kernels.triton.entries import unpack
from compilepath.kernels.triton.rows import (
    COLLECT,
    FLOAT32,
    SQUARED_NORM,
    floats_at,
    largest,
    read,
    rounded,
    row_at,
    row_sums,
)
from compilepath.kernels.triton.update import update

TABLE_FIELDS, COEFFICIENTS = tl.constexpr(8), tl.constexpr(5)  # see `Targets` and `UpdateArgs`
BITS, LEVELS = tl.constexpr(4), tl.constexpr(3)  # a block holds 2**BITS entries, or as many blocks of the level below


@triton.jit
def _add(
    total: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    gap_at: tl.tensor,
    gap: tl.tensor,
    rows: tl.tensor,
    factors: tl.tensor,
    OUTPUT_TYPE: tl.constexpr,
    DIM: tl.constexpr,
    POOLED_ALIGNMENT: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """Adds `count` terms from `first` on to each row of `total`, skipping `gap` of them at `gap_at`.

    The terms are entries, whose addresses `rows` holds. Without `factors` they are the sums of blocks in `rows`.
    """
    lanes = tl.arange(0, total.shape[1])[None, :]
    done, longest = tl.zeros((), tl.int32), largest(count)
    while done < longest:
        for ahead in tl.static_range(AT_ONCE):
            inside, at = done + ahead < count, first + done + ahead
            at = tl.where(at < gap_at, at, at + gap)
            if factors is None:
                total += tl.load(rows + at.to(tl.int64) * DIM + lanes, inside & (lanes < DIM), other=0)
            else:
                source = floats_at(tl.load(rows + at, inside, other=0), 0, POOLED_ALIGNMENT)
                values = rounded(tl.load(source + lanes, inside & (lanes < DIM), other=0), OUTPUT_TYPE)
                total += values * tl.load(factors + at, inside, other=0)
        done += AT_ONCE
    return total


@triton.jit
def _whole_blocks(begin: tl.tensor, end: tl.tensor, level: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first and the number of this level's blocks that lie within a range of entries."""
    first = ((begin - 1) >> BITS * level) + 1
    return first, tl.maximum((end >> BITS * level) - first, 0)


@triton.jit
def _sum_runs(
    run: tl.tensor,
    present: tl.tensor,
    run_starts: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    block_sums: tl.tensor,
    count: tl.tensor,
    OUTPUT_TYPE: tl.constexpr,
    DIM: tl.constexpr,
    POOLED_ALIGNMENT: tl.constexpr,
    LANES: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    begin, end = tl.load(run_starts + run, present, other=0), tl.load(run_starts + run + 1, present, other=0)
    above, blocks = _whole_blocks(begin, end, 1)
    total, gap = tl.zeros((run.shape[0], LANES), tl.float32), blocks << BITS
    loose = end - begin - gap
    total = _add(total, begin, loose, above << BITS, gap, sources, factors, OUTPUT_TYPE, DIM, POOLED_ALIGNMENT, AT_ONCE)
    level, longest = tl.zeros((), tl.int32), largest(blocks)
    while longest > 0:
        level += 1
        first, terms = _whole_blocks(begin, end, level)
        first_covered, covering = _whole_blocks(begin, end, level + 1)
        covered = tl.where(level < LEVELS, covering << BITS, 0)
        loose_blocks, longest = terms - covered, largest(covered)
        total = _add(
            total, first, loose_blocks, first_covered << BITS, covered, block_sums, None, FLOAT32, DIM, 0, AT_ONCE
        )
        block_sums += (count >> (BITS * level)).to(tl.int64) * DIM
    return total


@triton.jit(do_not_specialize=["level", "first_below", "first_here"], do_not_specialize_on_alignment=["bounds"])
def sum_blocks(
    bounds: tl.tensor,
    runs: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    block_sums: tl.tensor,
    level: tl.int32,
    first_below: tl.int32,
    first_here: tl.int32,
    OUTPUT_TYPE: tl.constexpr,
    DIM: tl.constexpr,
    POOLED_ALIGNMENT: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Level 1 sums entries. The levels' sums follow one another in `block_sums`; this one's start at `first_here`."""
    lanes, shift = tl.arange(0, LANES)[None, :], BITS * level
    tile, end = (tl.load(bounds) >> shift) + tl.program_id(0) * ROWS, tl.load(bounds + 1) >> shift
    while tile < end:
        block = tile + tl.arange(0, ROWS)[:, None]
        first_run = tl.load(runs + (block << shift), block < end, other=-1)
        in_one_run = first_run == tl.load(runs + ((block + 1) << shift) - 1, block < end, other=-2)
        total, first, terms = tl.zeros((ROWS, LANES), tl.float32), block << BITS, tl.where(in_one_run, 2**BITS, 0)
        if level == 1:
            total = _add(total, first, terms, 0, 0, sources, factors, OUTPUT_TYPE, DIM, POOLED_ALIGNMENT, AT_ONCE)
        else:
            total = _add(total, first_below + first, terms, 0, 0, block_sums, None, FLOAT32, DIM, 0, AT_ONCE)
        tl.store(block_sums + (first_here + block).to(tl.int64) * DIM + lanes, total, in_one_run & (lanes < DIM))
        tile += tl.num_programs(0) * ROWS


@triton.jit(do_not_specialize=["count", "first_key", "bag_stride"], do_not_specialize_on_alignment=["bounds"])
def sum_bags(
    bounds: tl.tensor,
    runs: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    block_sums: tl.tensor,
    run_starts: tl.tensor,
    run_keys: tl.tensor,
    count: tl.int32,
    bag_sums: tl.tensor,
    first_key: tl.int64,
    bag_stride: tl.int64,
    DIM: tl.constexpr,
    POOLED_ALIGNMENT: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Gives each bag of a variable batch the sum of its samples' gradients."""
    lanes = tl.arange(0, LANES)[None, :]
    tile, end = tl.load(runs + tl.load(bounds)) + tl.program_id(0) * ROWS, tl.load(runs + tl.load(bounds + 1))
    while tile < end:
        run = tile + tl.arange(0, ROWS)[:, None]
        total = _sum_runs(
            run,
            run < end,
            run_starts,
            sources,
            factors,
            block_sums,
            count,
            FLOAT32,
            DIM,
            POOLED_ALIGNMENT,
            LANES,
            AT_ONCE,
        )
        bag = tl.load(run_keys + run, run < end, other=0) - first_key
        tl.store(floats_at(bag_sums.to(tl.int64), bag * bag_stride, 16) + lanes, total, (run < end) & (lanes < DIM))
        tile += tl.num_programs(0) * ROWS


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["bounds", "coefficients", "scale", "valid"])
def merge(
    bounds: tl.tensor,
    runs: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    block_sums: tl.tensor,
    run_starts: tl.tensor,
    run_keys: tl.tensor,
    count: tl.int32,
    run_tables: tl.tensor,
    tables: tl.tensor,
    coefficients: tl.tensor,
    scale: tl.tensor,
    valid: tl.tensor,
    out: tl.tensor,
    ACTION: tl.constexpr,
    TABLE_TYPE: tl.constexpr,
    OUTPUT_TYPE: tl.constexpr,
    STATE_TYPE: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    DECAY: tl.constexpr,
    LIMITS_NORM: tl.constexpr,
    DIM: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    POOLED_ALIGNMENT: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Sums each run and updates its row, or writes the sum or its squared norm into `out`."""
    lanes, first = tl.arange(0, LANES)[None, :], tl.load(runs + tl.load(bounds))
    tile, end = first + tl.program_id(0) * ROWS, tl.load(runs + tl.load(bounds + 1))
    if valid is not None:
        end = tl.where(tl.load(valid), end, 0)
    while tile < end:
        run = tile + tl.arange(0, ROWS)[:, None]
        present = run < end
        grad = _sum_runs(
            run,
            present,
            run_starts,
            sources,
            factors,
            block_sums,
            count,
            OUTPUT_TYPE,
            DIM,
            POOLED_ALIGNMENT,
            LANES,
            AT_ONCE,
        )
        table = tables + TABLE_FIELDS * tl.load(run_tables + run, present, other=0)
        numbers = coefficients + COEFFICIENTS * tl.load(table + 6)
        grad *= tl.load(numbers + 4)
        if scale is not None:
            grad *= tl.load(scale)
        grad = tl.where(lanes < DIM, rounded(grad, OUTPUT_TYPE), 0.0)
        if ACTION == SQUARED_NORM:
            tl.store(out + run, row_sums(grad * grad), present)
        elif ACTION == COLLECT:
            tl.store(out + (run - first).to(tl.int64) * DIM + lanes, grad, present & (lanes < DIM))
        else:
            key = tl.load(run_keys + run, present, other=0)
            update(
                grad,
                key,
                table,
                numbers,
                present,
                ACTION,
                TABLE_TYPE,
                STATE_TYPE,
                STOCHASTIC,
                DECAY,
                LIMITS_NORM,
                DIM,
                ALIGNMENT,
            )
        tile += tl.num_programs(0) * ROWS


@triton.jit(do_not_specialize=["count", "first_key", "end_key"])
def dot_rows(
    keys: tl.tensor,
    records: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    first_key: tl.int64,
    end_key: tl.int64,
    TABLE_TYPE: tl.constexpr,
    OUTPUT_TYPE: tl.constexpr,
    DIM: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    POOLED_ALIGNMENT: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The gradient of an id's weight is its row times its bag's gradient. These entries are not sorted."""
    lanes = tl.arange(0, LANES)[None, :]
    tile = tl.program_id(0).to(tl.int64) * ROWS
    while tile < count:
        entry = tile + tl.arange(0, ROWS)[:, None]
        key = tl.load(keys + entry, entry < count, other=-1).to(tl.int64)
        ours = (key >= first_key) & (key < end_key)
        index, factor = unpack(tl.load(records + 2 * entry + 1, ours, other=0))
        table, mask = tables + TABLE_FIELDS * index, ours & (lanes < DIM)
        row = row_at(tl.load(table), key - tl.load(table + 7), TABLE_TYPE, DIM, ALIGNMENT)
        source = floats_at(tl.load(records + 2 * entry, ours, other=0), 0, POOLED_ALIGNMENT)
        products = read(row + lanes, mask, TABLE_TYPE) * rounded(tl.load(source + lanes, mask, other=0), OUTPUT_TYPE)
        tl.store(out + entry, row_sums(products) * factor, ours)
        tile += tl.num_programs(0) * ROWS
