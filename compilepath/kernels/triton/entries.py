"""Lists a step's entries, and finds the runs of equal keys once they are sorted. No row is touched here.

An entry says that a gradient row, times a factor, goes to the row that its key names. Each id has one. In a variable
batch each sample of each feature has one too, which sends its gradient to its bag. Beside its key, an entry is a
record of 16 bytes: the gradient row's address, then the table's index above the factor's bits.
"""

import triton
import triton.language as tl

USE_FIELDS = tl.constexpr(8)  # see `scratch.ListedUse`


@triton.jit
def _write_records(
    records: tl.tensor, entry: tl.tensor, source: tl.tensor, table: tl.tensor, factor: tl.tensor, inside: tl.tensor
) -> None:
    packed = (table << 32) | factor.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.store(records + 2 * entry[:, None] + tl.arange(0, 2)[None, :], tl.join(source, packed), inside[:, None])


@triton.jit
def unpack(packed: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The table and the factor, from a record's second half."""
    return (packed >> 32).to(tl.int32), packed.to(tl.int32).to(tl.float32, bitcast=True)


_NUMBERS = ["grad_stride", "samples", "id_count", "bag_count", "first_entry", "first_sample_entry", "first_bag_row"]


@triton.jit(
    do_not_specialize=[*_NUMBERS, "bag_stride", "first_bag_key", "bag_rows", "parts"],
    do_not_specialize_on_alignment=["ids", "offsets", "extents", "weights", "inverse", "grad", "uses"],
)
def list_entries(
    ids: tl.tensor,
    offsets: tl.tensor,
    extents: tl.tensor,
    weights: tl.tensor,
    inverse: tl.tensor,
    grad: tl.tensor,
    uses: tl.tensor,
    keys: tl.tensor,
    records: tl.tensor,
    bag_sums: tl.tensor,
    grad_stride: tl.int64,
    samples: tl.int64,
    id_count: tl.int64,
    bag_count: tl.int64,
    first_entry: tl.int64,
    first_sample_entry: tl.int64,
    first_bag_row: tl.int64,
    bag_stride: tl.int64,
    first_bag_key: tl.int64,
    bag_rows: tl.int64,
    parts: tl.int32,
    WEIGHTED: tl.constexpr,
    VARIABLE: tl.constexpr,
    FLAT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For one call. `parts` programs share each of its uses."""
    index, part = tl.program_id(0) // parts, (tl.program_id(0) % parts).to(tl.int64)
    use, within = uses + USE_FIELDS * index, tl.arange(0, BLOCK)
    extent, column, mean = extents + 3 * tl.load(use), tl.load(use + 1), tl.load(use + 2)
    table, copy, first_key = tl.load(use + 3), tl.load(use + 4), tl.load(use + 5)
    first_bag, bags, place = tl.load(extent), tl.load(extent + 1), tl.load(extent + 2)
    if FLAT:
        first_source, stride = grad.to(tl.int64) + 4 * place, tl.load(use + 7)
    else:
        first_source, stride = grad.to(tl.int64) + 4 * column, grad_stride.to(tl.int64)
    if VARIABLE:
        first_row = first_bag_row + copy * bag_count + first_bag
        first_of_group = first_bag_key + tl.load(use + 6) * bag_rows
        block = part * BLOCK
        while block < samples:
            sample = block + within
            shared = tl.load(inverse + place * samples + sample, sample < samples, other=-1)
            present = (shared >= 0) & (shared < bags)  # after a failed check there are no bags
            place_of_sample = first_sample_entry + index.to(tl.int64) * samples + sample
            tl.store(keys + place_of_sample, (first_of_group + first_row + shared).to(keys.dtype.element_ty), present)
            one = tl.full((BLOCK,), 1, tl.float32)
            _write_records(records, place_of_sample, first_source + 4 * stride * sample, table, one, present)
            block += parts * BLOCK
        first_source, stride = bag_sums.to(tl.int64) + 4 * first_row * bag_stride, bag_stride.to(tl.int64)

    offsets += first_bag
    at, end = tl.load(offsets) + part * BLOCK, tl.load(offsets + bags)
    while at < end:
        # Each id looks for its bag, so that the work is even however long the bags are.
        position = at + within
        bag, span = tl.zeros((BLOCK,), tl.int64), bags
        while span > 1:
            half = span >> 1
            bag = tl.where(tl.load(offsets + bag + half) <= position, bag + half, bag)
            span -= half
        inside, entry = position < end, first_entry + copy * id_count + position
        factor = tl.load(weights + position, inside, other=0) if WEIGHTED else tl.full((BLOCK,), 1, tl.float32)
        if mean != 0:
            factor /= (tl.load(offsets + bag + 1) - tl.load(offsets + bag)).to(tl.float32)
        key = first_key + tl.load(ids + position, inside, other=0).to(tl.int64)
        tl.store(keys + entry, key.to(keys.dtype.element_ty), inside)
        _write_records(records, entry, first_source + 4 * stride * bag, table, factor, inside)
        at += parts * BLOCK


@triton.jit(do_not_specialize=["count", "unused_key"])
def find_runs(
    keys: tl.tensor,
    order: tl.tensor,
    records: tl.tensor,
    runs: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    run_starts: tl.tensor,
    run_keys: tl.tensor,
    run_tables: tl.tensor,
    count: tl.int64,
    unused_key: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Puts the records in the keys' order, and notes where each run starts. `runs` has each entry's run.

    Unused entries, of which there is at least one, form the last run. Its start ends the run before it.
    """
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    key, run = tl.load(keys + at, inside, other=0).to(tl.int64), tl.load(runs + at, inside, other=0)
    first = inside & (run != tl.load(runs + at - 1, inside & (at > 0), other=-1))
    used = inside & (key != unused_key)
    record = records + 2 * tl.load(order + at, used, other=0)
    source, packed = tl.split(tl.load(record[:, None] + tl.arange(0, 2)[None, :], used[:, None], other=0))
    table, factor = unpack(packed)
    tl.store(sources + at, source, used)
    tl.store(factors + at, factor, used)
    tl.store(run_starts + run, at.to(tl.int32), first)
    tl.store(run_keys + run, key, first)
    tl.store(run_tables + run, table, first)
