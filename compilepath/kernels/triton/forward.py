"""Pools bags straight into their columns of the output."""

import triton
import triton.language as tl

from compilepath.kernels.triton.rows import elements_at, read, rounded


@triton.jit(do_not_specialize=["samples"])
def pool(
    ids: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    inverse: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    samples: tl.tensor,
    features: tl.tensor,
    TABLE_TYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    MEAN: tl.constexpr,
    WEIGHTED: tl.constexpr,
    VARIABLE: tl.constexpr,
    FLAT: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    LANES: tl.constexpr,
    BAGS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """A program takes BAGS output rows of one feature, and has AT_ONCE ids of each in flight."""
    feature = features + 5 * tl.program_id(1)
    slot = slots + 3 * tl.load(feature)
    table = elements_at(tl.load(feature + 1), TABLE_TYPE, ALIGNMENT)
    first_bag, bags, place = tl.load(slot), tl.load(slot + 1), tl.load(slot + 2)
    if FLAT:
        out, out_stride, samples = out + place, WIDTH, bags
    else:
        out += tl.load(feature + 2)
    # Everything has the tile's three dimensions from the start, so that the inner loop never changes layout.
    lanes, ahead = tl.arange(0, LANES)[None, None, :], tl.arange(0, AT_ONCE)[None, :, None]
    block = tl.program_id(0).to(tl.int64) * BAGS
    while block < samples:
        sample = block + tl.arange(0, BAGS)[:, None, None]
        bag = tl.load(inverse + place * samples + sample, sample < samples, other=0) if VARIABLE else sample
        present = (sample < samples) & (bag >= 0) & (bag < bags)  # after a failed check there are no bags
        begin = tl.load(starts + first_bag + bag, present, other=0)
        length = tl.load(starts + first_bag + bag + 1, present, other=0) - begin
        total = tl.zeros((BAGS, AT_ONCE, LANES), tl.float32)
        done, longest = tl.zeros((), tl.int64), tl.max(length)
        while done < longest:
            inside, at = done + ahead < length, begin + done + ahead
            row = tl.load(ids + at, inside, other=0).to(tl.int64)
            values = read(table + row * WIDTH + lanes, inside & (lanes < WIDTH), TABLE_TYPE)
            if WEIGHTED:
                values *= tl.load(weights + at, inside, other=0)
            total += values
            done += AT_ONCE
        pooled = tl.sum(total, 1, keep_dims=True)
        if MEAN:
            pooled /= tl.where(tl.load(feature + 3) != 0, tl.maximum(length, 1), 1).to(tl.float32)
        tl.store(out + sample * out_stride + lanes, rounded(pooled, TABLE_TYPE), (sample < samples) & (lanes < WIDTH))
        block += tl.num_programs(0) * BAGS
