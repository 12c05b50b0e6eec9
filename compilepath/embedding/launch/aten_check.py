"""Checks a batch on its device with plain torch operators, into the report that the Triton kernel writes."""

from functools import partial

import torch
from torch import Tensor

from compilepath.embedding import error_flags
from compilepath.embedding.batch import Checked, RawBags
from compilepath.embedding.error_flags import Column
from compilepath.embedding.keys import KeyOrder
from compilepath.embedding.tables import TableSet
from compilepath.kernels import transfers

_LARGEST = 2**63 - 2  # that a cell of a report can hold


def bag_and_key_offsets(raw: RawBags, keys: int) -> tuple[Tensor, Tensor]:
    """Where each bag's ids and each key's bags begin. Nothing is checked, and the first may have wrapped around."""
    bags, device = raw.lengths.numel(), raw.ids.device
    offsets = torch.zeros(bags + 1, dtype=torch.int64, device=device)
    torch.cumsum(raw.lengths, 0, dtype=torch.int64, out=offsets[1:])
    if raw.bags_per_key is None:
        return offsets, torch.arange(keys + 1, device=device) * (bags // keys)
    sizes = transfers.send(raw.bags_per_key, device)
    if sizes.size(1) != 1:  # neither a rank's negative size nor a huge one may hide in the sum
        sizes = torch.where((sizes < 0).any(1), -1, sizes.clamp(max=bags + 1).sum(1))
    return offsets, torch.nn.functional.pad(sizes.flatten().cumsum(0), (1, 0))


def conclude(tables: TableSet, order: KeyOrder, cells: Tensor, offsets: Tensor, extents: Tensor) -> Checked:
    """The results of a check. A bad batch is left with no bags, so what follows reads and writes no table."""
    report = error_flags.Report(cells, partial(error_flags.describe_bags, tables.layout, order.keys))
    valid = report.valid
    error_flags.submit(report)
    return offsets * valid, extents * valid, valid


def check(tables: TableSet, order: KeyOrder, raw: RawBags, samples: int, counts: Tensor | None) -> Checked:
    ids, lengths, inverse, aligned = raw.ids.long(), raw.lengths.long(), raw.inverse, tables.layout.aligned
    located = order.locate(tables.layout, inverse is not None)
    offsets, first_bags = bag_and_key_offsets(raw, len(order.keys))
    report, extents = offsets.new_zeros((len(located) + 1, len(Column))), offsets.new_empty((len(located), 3))

    def note(row: int, column: Column, values: Tensor, bad: Tensor) -> None:
        """See `error_flags.decode`."""
        cells = torch.where(bad, torch.where(values < 0, values, values.clamp(max=_LARGEST) + 1), 0)
        cells = torch.cat([cells.flatten(), report[row, column, None]])
        report[row, column].copy_(torch.where(cells.min() < 0, cells.min(), cells.max()))

    def note_lengths(row: int, own: Tensor | bool) -> None:
        note(row, Column.NEGATIVE_LENGTH, lengths, (lengths < 0) & own)
        note(row, Column.WRONG_TOTAL, lengths, (lengths > len(ids)) & own)  # or their sum could wrap around

    for row, (key, inverse_row, rows) in enumerate(located):
        first = first_bags[key].clamp(0, len(lengths))
        end = torch.maximum(first_bags[key + 1].clamp(max=len(lengths)), first)
        count = end - first
        extents[row].copy_(torch.stack([first, count, torch.full_like(first, inverse_row)]))
        note_lengths(row, between(len(lengths), first, end))
        own = between(len(ids), *offsets[torch.stack([first, end])])
        note(row, Column.BAD_ID, ids, own & ((ids < 0) | (ids >= rows)))
        if (inverse is not None) != aligned:
            note(row, Column.WRONG_COUNT, count, count != samples)
        if inverse is not None:
            bags = inverse[inverse_row]
            wrong = (bags < 0) | (bags >= count) if aligned else bags != positions(samples, bags)
            note(row, Column.BAD_INVERSE, bags, wrong)

    sizes = first_bags.diff()
    bag_count = len(lengths) if counts is None else counts[1].where(counts[1] >= 0, len(lengths))
    note_lengths(-1, True)
    note(-1, Column.WRONG_TOTAL, offsets[-1], offsets[-1] != (len(ids) if counts is None else counts[0]))
    note(-1, Column.WRONG_COUNT, first_bags[-1], first_bags[-1] != bag_count)
    note(-1, Column.WRONG_COUNT, sizes, (sizes < 0) | (sizes > len(lengths)))
    return conclude(tables, order, report, offsets, extents)


def positions(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def between(count: int, first: Tensor, end: Tensor) -> Tensor:
    each = positions(count, first)
    return (each >= first) & (each < end)
