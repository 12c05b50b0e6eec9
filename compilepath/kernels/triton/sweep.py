"""Steps whole tables by a formula, with the gradient rows that `merge` has collected."""

import functools
from typing import Any

import triton
import triton.language as tl

from compilepath._compat.triton import module_from_source
from compilepath.kernels import clock
from compilepath.kernels.formula import MAX_STATES, Formula
from compilepath.kernels.triton.rows import read, row_at, write

TABLE_FIELDS = tl.constexpr(13)  # see `Targets.sweep_descriptor`
LINE, AT_REST, HALF_SPACING = map(tl.constexpr, (clock.LINE, clock.AT_REST, clock.HALF_SPACING))
IS_ON, SHRINK, HEADROOM, STEPS = map(tl.constexpr, (clock.IS_ON, clock.SHRINK, clock.HEADROOM, clock.STEPS))
DECAYS, DECAYS_PER_STEP = tl.constexpr(clock.DECAYS), tl.constexpr(MAX_STATES)

_FORMULA = """
import triton
import triton.language as tl

@triton.jit
def square_root(values):
    return tl.sqrt_rn(values)

@triton.jit
def maximum(a, b):
    return tl.where((a > b) | (a != a), a, b)

@triton.jit
def sign(values):
    return tl.where(values > 0, 1.0, tl.where(values < 0, -1.0, 0.0))

@triton.jit
def stepped(weight, grad, state0, state1, state2, coefficients):
    {assignments}
    return {results}
"""


@functools.cache
def jit_formula(formula: Formula) -> Any:
    assignments, results = formula.source("state{}", "tl.load(coefficients + {})")
    unused = [f"state{index}" for index in range(formula.states, 3)]
    lines = "\n    ".join(f"{name} = {expression}" for name, expression in assignments)
    return module_from_source(_FORMULA.format(assignments=lines, results=", ".join(results + unused)))["stepped"]


@triton.jit
def _first_run_from(key: tl.tensor, run_keys: tl.tensor, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    """For each key, the first run whose own is no smaller, or `end`."""
    found, size = first + tl.zeros(key.shape, tl.int32), end - first
    while size > 0:
        middle = found + size // 2
        is_smaller = tl.load(run_keys + middle, middle < end, other=2**62) < key
        found = tl.where(is_smaller, middle + size % 2, found)
        size //= 2
    return found


@triton.jit
def _elements(address: tl.tensor, at: tl.tensor, TABLE_TYPE: tl.constexpr) -> tl.tensor:
    return row_at(address, at, TABLE_TYPE, 1, 1)


@triton.jit
def _in_line(of_elements: tl.tensor) -> tl.tensor:
    return tl.max(of_elements.to(tl.int32), 1, keep_dims=True) != 0


@triton.jit
def _current_state(
    address: tl.tensor, at: tl.tensor, mask: tl.tensor, decay: tl.tensor, lags: tl.tensor, TABLE_TYPE: tl.constexpr
) -> tl.tensor:
    return read(_elements(address, at, TABLE_TYPE), mask, TABLE_TYPE) * tl.load(decay, lags, other=1).to(tl.float32)


@triton.jit
def _gradient(
    tile: tl.tensor,
    lanes: tl.tensor,
    run: tl.tensor,
    first_run: tl.tensor,
    end_run: tl.tensor,
    first_key: tl.tensor,
    run_keys: tl.tensor,
    sums: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Of the tile's elements, and the first run that a later tile may need."""
    ahead = tl.load(run_keys + run + lanes, run + lanes < end_run, other=2**62) - first_key
    touched = tl.sum((ahead <= (tile + BLOCK - 1) // DIM).to(tl.int32))
    in_row = (tile % DIM).to(tl.int32) + lanes
    key = first_key + tile // DIM + in_row // DIM
    own = _first_run_from(key, run_keys, run, run + touched)
    has_gradient = tl.load(run_keys + own, own < run + touched, other=-1) == key
    grad = tl.load(sums + (own - first_run).to(tl.int64) * DIM + in_row % DIM, has_gradient, other=0)
    return grad, run + tl.sum((ahead < (tile + BLOCK) // DIM).to(tl.int32))


@triton.jit(
    do_not_specialize_on_alignment=["bounds", "tables", "coefficients", "scale", "valid", "penalties", "penalised"]
)
def sweep(
    bounds: tl.tensor,
    runs: tl.tensor,
    run_keys: tl.tensor,
    sums: tl.tensor,
    tables: tl.tensor,
    coefficients: tl.tensor,
    scale: tl.tensor,
    valid: tl.tensor,
    penalties: tl.tensor,
    penalised: tl.tensor,
    FORMULA: tl.constexpr,
    STATES: tl.constexpr,
    TABLE_TYPE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one stretch of one table, so it searches all the runs once and then only moves on in them.

    A tile is [lines, LINE]. While the table's clock is on, a line at rest costs only the two bytes of its record.
    """
    table, lines = tables + TABLE_FIELDS * tl.program_id(1), tl.arange(0, BLOCK // LINE)[:, None]
    lanes = lines * LINE + tl.arange(0, LINE)[None, :]
    elements, first_key = tl.load(table + 4) * DIM, tl.load(table + 8)
    stretch = tl.cdiv(elements, tl.num_programs(0).to(tl.int64) * BLOCK) * BLOCK
    tile = tl.program_id(0) * stretch
    end = tl.minimum(tile + stretch, elements)
    if valid is not None:
        end = tl.where(tl.load(valid), end, 0)
    first_run, end_run = tl.load(runs + tl.load(bounds)), tl.load(runs + tl.load(bounds + 1))
    run = _first_run_from(first_key + tile // DIM, run_keys, first_run, end_run)
    numbers = coefficients + tl.load(table + 6)

    times, records = (
        tl.load(table + 9).to(tl.pointer_type(tl.float64)),
        tl.load(table + 10).to(tl.pointer_type(tl.int16)),
    )
    is_on = tl.load(times + IS_ON, tl.load(table + 9) != 0, other=0) != 0
    shrink = tl.load(times + SHRINK, is_on, other=1).to(tl.float32)
    headroom = tl.load(times + HEADROOM, is_on, other=1).to(tl.float32)
    now = tl.load(times + STEPS, is_on, other=0).to(tl.int32) + 1
    records_end, shrunk_end = tl.where(is_on, end, 0), tl.where(shrink != 1, end, 0)
    skips_none = (records_end == 0) | (shrunk_end != 0)
    if scale is not None:
        skips_none |= tl.load(scale) * 0 != 0  # a NaN reaches every row

    while tile < end:
        at, has_record = tile + lanes, tile + lines * LINE < records_end
        written = tl.load(records + tile // LINE + lines, has_record, other=AT_REST).to(tl.int32)
        next_row = tl.load(run_keys + run, run < end_run, other=2**62) - first_key
        if skips_none | (tl.min(written) < AT_REST) | (next_row <= (tile + BLOCK - 1) // DIM):
            grad, run = _gradient(tile, lanes, run, first_run, end_run, first_key, run_keys, sums, DIM, BLOCK)
            if penalties is not None:
                penalty = tl.load(penalties + tl.load(table + 7))
                source = _elements(tl.load(penalised + tl.load(table + 7)), at, TABLE_TYPE)
                grad += penalty * read(source, at < tl.where(penalty != 0, end, 0), TABLE_TYPE)
            if scale is not None:
                grad *= tl.load(scale)
            is_written = _in_line((grad != 0) & (at < end)) | ~has_record
            moves = (is_written | (written < AT_REST)) & (at < end)
            changes = moves | (at < shrunk_end)

            weight = read(_elements(tl.load(table), at, TABLE_TYPE), changes, TABLE_TYPE)
            state0, state1, state2 = weight, weight, weight
            decays = times + DECAYS + written % AT_REST * DECAYS_PER_STEP
            if STATES > 0:
                state0 = _current_state(tl.load(table + 1), at, moves, decays, has_record, TABLE_TYPE)
            if STATES > 1:
                state1 = _current_state(tl.load(table + 2), at, moves, decays + 1, has_record, TABLE_TYPE)
            if STATES > 2:
                state2 = _current_state(tl.load(table + 3), at, moves, decays + 2, has_record, TABLE_TYPE)
            if is_on:
                # Whether a step with no gradient, at the highest rate, could still change a weight.
                zero = tl.zeros(weight.shape, tl.float32)
                move, _, _, _ = FORMULA(zero, zero, state0, state1, state2, numbers)
                goes_on = _in_line((tl.abs(move) * headroom <= tl.abs(weight) * HALF_SPACING) == 0)
                record = tl.where(is_written, now, tl.where(goes_on, written, written | AT_REST))
                tl.debug_barrier()  # several threads read each record
                tl.store(records + tile // LINE + lines, record.to(tl.int16), has_record & (record != written))

            stepped, state0, state1, state2 = FORMULA(weight, grad, state0, state1, state2, numbers)
            stepped = tl.where(moves, stepped, weight * shrink)
            write(_elements(tl.load(table), at, TABLE_TYPE), stepped, changes, TABLE_TYPE)
            if STATES > 0:
                write(_elements(tl.load(table + 1), at, TABLE_TYPE), state0, is_written & (at < end), TABLE_TYPE)
            if STATES > 1:
                write(_elements(tl.load(table + 2), at, TABLE_TYPE), state1, is_written & (at < end), TABLE_TYPE)
            if STATES > 2:
                write(_elements(tl.load(table + 3), at, TABLE_TYPE), state2, is_written & (at < end), TABLE_TYPE)
        tile += BLOCK
