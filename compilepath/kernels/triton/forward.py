"""Pools bags into their columns of the output.

A tile is ROWS rows of LANES elements. What belongs to a whole row has the shape [ROWS, 1] from the start, so that no
loop changes layout.
"""

import triton
import triton.language as tl

from compilepath.kernels.triton.rows import largest, rounded, row_at, write
from compilepath.kernels.triton.storage import read_stored

FEATURE_FIELDS = tl.constexpr(5)  # see `tables.FeatureGroup`


@triton.jit(
    do_not_specialize=["out_stride", "samples", "parts"],
    do_not_specialize_on_alignment=["ids", "offsets", "extents", "weights", "out"],
)
def pool(
    ids: tl.tensor,
    offsets: tl.tensor,
    extents: tl.tensor,
    weights: tl.tensor,
    features: tl.tensor,
    out: tl.tensor,
    out_stride: tl.int64,
    samples: tl.int64,
    parts: tl.int32,
    TABLE_TYPE: tl.constexpr,
    CODE_BITS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    OUTPUT_TYPE: tl.constexpr,
    POOLED_TYPE: tl.constexpr,
    DIM: tl.constexpr,
    MEAN: tl.constexpr,
    WEIGHTED: tl.constexpr,
    VARIABLE: tl.constexpr,
    FLAT: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    POOLED_ALIGNMENT: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """`parts` programs share a feature. Each has AT_ONCE ids of each of ROWS bags in flight, and adds them in order.

    If VARIABLE, `out` has a row for each bag, `samples` is the number of bags, and `expand` follows.
    """
    feature = features + FEATURE_FIELDS * (tl.program_id(0) // parts)
    extent, table = extents + 3 * tl.load(feature), tl.load(feature + 1)
    first_bag, bags = tl.load(extent), tl.load(extent + 1)
    if VARIABLE:
        first, written = (tl.load(feature + 4) * samples + first_bag) * DIM, bags
    elif FLAT:
        first, written = tl.load(extent + 2), bags
    else:
        first, written = tl.load(feature + 2), samples  # after a failed check there are no bags, and these are zeros
    lanes = tl.arange(0, LANES)[None, :]
    block = (tl.program_id(0) % parts).to(tl.int64) * ROWS
    while block < written:
        bag = block + tl.arange(0, ROWS)[:, None]
        begin = tl.load(offsets + first_bag + bag, bag < bags, other=0)
        length = (tl.load(offsets + first_bag + bag + 1, bag < bags, other=0) - begin).to(tl.int32)
        total = tl.zeros((ROWS, LANES), tl.float32)
        done, longest = tl.zeros((), tl.int32), largest(length)
        while done < longest:
            for ahead in tl.static_range(AT_ONCE):
                inside, at = done + ahead < length, begin + done + ahead
                row = table + tl.load(ids + at, inside, other=0).to(tl.int64) * ROW_BYTES
                values = read_stored(row, lanes, inside, TABLE_TYPE, CODE_BITS, DIM, ALIGNMENT)
                if WEIGHTED:
                    values *= tl.load(weights + at, inside, other=0)
                total += values
            done += AT_ONCE
        if MEAN:
            total /= tl.where(tl.load(feature + 3) != 0, tl.maximum(length, 1), 1).to(tl.float32)
        place = row_at(out.to(tl.int64), first + bag * out_stride, POOLED_TYPE, 1, POOLED_ALIGNMENT)
        write(place + lanes, rounded(total, OUTPUT_TYPE), (bag < written) & (lanes < DIM), POOLED_TYPE)
        block += parts * ROWS


@triton.jit(
    do_not_specialize=["bag_count", "out_stride", "samples", "parts"],
    do_not_specialize_on_alignment=["extents", "inverse", "out"],
)
def expand(
    pooled: tl.tensor,
    extents: tl.tensor,
    inverse: tl.tensor,
    features: tl.tensor,
    out: tl.tensor,
    bag_count: tl.int64,
    out_stride: tl.int64,
    samples: tl.int64,
    parts: tl.int32,
    POOLED_TYPE: tl.constexpr,
    DIM: tl.constexpr,
    POOLED_ALIGNMENT: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Gives each sample its bag's row of `pooled`."""
    feature = features + FEATURE_FIELDS * (tl.program_id(0) // parts)
    extent, column = extents + 3 * tl.load(feature), tl.load(feature + 2)
    first, bags = tl.load(feature + 4) * bag_count + tl.load(extent), tl.load(extent + 1)
    inverse += tl.load(extent + 2) * samples
    lanes = tl.arange(0, LANES)[None, :]
    block = (tl.program_id(0) % parts).to(tl.int64) * ROWS
    while block < samples:
        sample = block + tl.arange(0, ROWS)[:, None]
        bag = tl.load(inverse + sample, sample < samples, other=-1)
        source = row_at(pooled.to(tl.int64), first + bag, POOLED_TYPE, DIM, POOLED_ALIGNMENT)
        values = tl.load(source + lanes, (bag >= 0) & (bag < bags) & (lanes < DIM), other=0)
        place = row_at(out.to(tl.int64), column + sample * out_stride, POOLED_TYPE, 1, POOLED_ALIGNMENT)
        tl.store(place + lanes, values, (sample < samples) & (lanes < DIM))
        block += parts * ROWS
