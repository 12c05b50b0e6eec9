"""Steps whole tables by a formula, with the gradient rows that `merge` has collected."""

import functools
from typing import Any

import triton
import triton.language as tl

from compilepath._compat.triton import module_from_source
from compilepath.kernels.formula import Formula
from compilepath.kernels.triton.rows import read, row_at, write

TABLE_FIELDS = tl.constexpr(12)  # see `Targets.sweep_descriptor`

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
    """A program takes one stretch of one table, so it searches all the runs once and then only moves on in them."""
    table, lanes = tables + TABLE_FIELDS * tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    elements, first_key = tl.load(table + 4) * DIM, tl.load(table + 8)
    stretch = tl.cdiv(elements, tl.num_programs(0).to(tl.int64) * BLOCK) * BLOCK
    tile = tl.program_id(0) * stretch
    end = tl.minimum(tile + stretch, elements)
    if valid is not None:
        end = tl.where(tl.load(valid), end, 0)
    first_run, end_run = tl.load(runs + tl.load(bounds)), tl.load(runs + tl.load(bounds + 1))
    run = _first_run_from(first_key + tile // DIM, run_keys, first_run, end_run)
    while tile < end:
        at = tile + lanes
        ahead = tl.load(run_keys + run + lanes, run + lanes < end_run, other=2**62) - first_key
        touched = tl.sum((ahead <= (tile + BLOCK - 1) // DIM).to(tl.int32))
        in_row = (tile % DIM).to(tl.int32) + lanes
        key = first_key + tile // DIM + in_row // DIM
        own = _first_run_from(key, run_keys, run, run + touched)
        has_gradient = tl.load(run_keys + own, own < run + touched, other=-1) == key
        grad = tl.load(sums + (own - first_run).to(tl.int64) * DIM + in_row % DIM, has_gradient, other=0)

        weight = read(_elements(tl.load(table), at, TABLE_TYPE), at < end, TABLE_TYPE)
        state0, state1, state2 = weight, weight, weight
        if STATES > 0:
            state0 = read(_elements(tl.load(table + 1), at, TABLE_TYPE), at < end, TABLE_TYPE)
        if STATES > 1:
            state1 = read(_elements(tl.load(table + 2), at, TABLE_TYPE), at < end, TABLE_TYPE)
        if STATES > 2:
            state2 = read(_elements(tl.load(table + 3), at, TABLE_TYPE), at < end, TABLE_TYPE)
        if penalties is not None:
            penalty = tl.load(penalties + tl.load(table + 7))
            source = _elements(tl.load(penalised + tl.load(table + 7)), at, TABLE_TYPE)
            grad = tl.where(penalty != 0, grad + penalty * read(source, at < end, TABLE_TYPE), grad)
        if scale is not None:
            grad *= tl.load(scale)
        weight, state0, state1, state2 = FORMULA(
            weight, grad, state0, state1, state2, coefficients + tl.load(table + 6)
        )
        write(_elements(tl.load(table), at, TABLE_TYPE), weight, at < end, TABLE_TYPE)
        if STATES > 0:
            write(_elements(tl.load(table + 1), at, TABLE_TYPE), state0, at < end, TABLE_TYPE)
        if STATES > 1:
            write(_elements(tl.load(table + 2), at, TABLE_TYPE), state1, at < end, TABLE_TYPE)
        if STATES > 2:
            write(_elements(tl.load(table + 3), at, TABLE_TYPE), state2, at < end, TABLE_TYPE)
        tile += BLOCK
        run += tl.sum((ahead < tile // DIM).to(tl.int32))
