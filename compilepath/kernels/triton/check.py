"""Checks a batch on the device, and writes what is wrong with it into a report.

Conditions on one number are spread over the lanes before they are compared: the interpreter cannot broadcast a
comparison's result into a mask.
"""

import triton
import triton.language as tl

from compilepath.kernels.error_columns import Column

COLUMNS = tl.constexpr(len(Column))
BAD_ID = tl.constexpr(int(Column.BAD_ID))
NEGATIVE_LENGTH = tl.constexpr(int(Column.NEGATIVE_LENGTH))
WRONG_COUNT = tl.constexpr(int(Column.WRONG_COUNT))
WRONG_TOTAL = tl.constexpr(int(Column.WRONG_TOTAL))
BAD_INVERSE = tl.constexpr(int(Column.BAD_INVERSE))
LARGEST = tl.constexpr(2**63 - 2)


@triton.jit
def _note(cell: tl.tensor, values: tl.tensor, bad: tl.tensor) -> None:
    """Any one of the bad values will do, so the race between them is harmless. See `error_flags.decode`."""
    tl.store(cell + tl.zeros(bad.shape, tl.int32), tl.where(values < 0, values, tl.minimum(values, LARGEST) + 1), bad)


@triton.jit(
    do_not_specialize=["id_capacity", "bag_capacity", "samples", "keys"],
    do_not_specialize_on_alignment=["ids", "inverse", "counts"],
)
def check(
    ids: tl.tensor,
    offsets: tl.tensor,
    first_bags: tl.tensor,
    inverse: tl.tensor,
    located: tl.tensor,
    counts: tl.tensor,
    extents: tl.tensor,
    report: tl.tensor,
    id_capacity: tl.int64,
    bag_capacity: tl.int64,
    samples: tl.int64,
    keys: tl.int64,
    EXPANDED: tl.constexpr,
    ALIGNED: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Several programs share each feature. A last row of them checks the batch as a whole."""
    part, parts, feature = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    lanes = tl.arange(0, BLOCK).to(tl.int64)
    first_lane = lanes + part == 0
    row = report + feature * COLUMNS
    first = tl.zeros((), tl.int64)
    end = first + bag_capacity
    if feature == tl.num_programs(1) - 1:
        id_count = tl.load(counts) if PADDED else id_capacity
        bag_count = tl.load(counts + 1) if PADDED else bag_capacity
        bag_count = tl.where(bag_count < 0, bag_capacity, bag_count)
        total, bags = tl.load(offsets + bag_capacity), tl.load(first_bags + keys)
        _note(row + WRONG_TOTAL, total + lanes, first_lane & (total + lanes != id_count))
        _note(row + WRONG_COUNT, bags + lanes, first_lane & (bags + lanes != bag_count))
        at = part.to(tl.int64) * BLOCK
        while at < keys:
            inside = at + lanes < keys
            sizes = tl.load(first_bags + at + lanes + 1, inside, other=0) - tl.load(
                first_bags + at + lanes, inside, other=0
            )
            _note(row + WRONG_COUNT, sizes, (sizes < 0) | (sizes > bag_capacity))
            at += parts * BLOCK
    else:
        key, inverse_row = tl.load(located + 3 * feature), tl.load(located + 3 * feature + 1)
        rows = tl.load(located + 3 * feature + 2)
        # Nothing is trusted yet, so every range is cut to its tensor.
        first = tl.minimum(tl.maximum(tl.load(first_bags + key), 0), end)
        end = tl.minimum(tl.maximum(tl.load(first_bags + key + 1), first), end)
        count = end - first
        tl.store(
            extents + 3 * feature + lanes,
            tl.where(lanes == 0, first, tl.where(lanes == 1, count, inverse_row)),
            lanes + part * BLOCK < 3,
        )
        if EXPANDED != ALIGNED:
            _note(row + WRONG_COUNT, count + lanes, first_lane & (count + lanes != samples))
        at = tl.minimum(tl.maximum(tl.load(offsets + first), 0), id_capacity) + part * BLOCK
        last = tl.minimum(tl.load(offsets + end), id_capacity)
        while at < last:
            inside = at + lanes < last
            found = tl.load(ids + at + lanes, inside, other=0).to(tl.int64)
            _note(row + BAD_ID, found, inside & ((found < 0) | (found >= rows)))
            at += parts * BLOCK
        if EXPANDED:
            at = part.to(tl.int64) * BLOCK
            while at < samples:
                inside = at + lanes < samples
                bag = tl.load(inverse + inverse_row * samples + at + lanes, inside, other=0)
                wrong = (bag < 0) | (bag >= count) if ALIGNED else bag != at + lanes
                _note(row + BAD_INVERSE, bag, inside & wrong)
                at += parts * BLOCK
    at = first + part * BLOCK
    while at < end:
        inside = at + lanes < end
        lengths = tl.load(offsets + at + lanes + 1, inside, other=0) - tl.load(offsets + at + lanes, inside, other=0)
        _note(row + NEGATIVE_LENGTH, lengths, lengths < 0)
        _note(row + WRONG_TOTAL, lengths, lengths > id_capacity)  # or their sum could wrap around to the right one
        at += parts * BLOCK
