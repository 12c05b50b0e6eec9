"""`pack_padded_sequence` and `pad_packed_sequence`, at which Dynamo would break the graph."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

from compilepath._compat.stand_ins import STAND_INS
from compilepath.embedding.ops.jagged import positions_of_runs, read_size
from compilepath.embedding.ops.ranges import asserted, within


def install() -> None:
    STAND_INS.update({rnn.pack_padded_sequence: _pack, rnn.pad_packed_sequence: _pad})


def _pack(input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> rnn.PackedSequence:
    steps, order = input.transpose(0, 1) if batch_first else input, None
    lengths = torch.as_tensor(lengths).long()
    assert lengths.is_cpu, "the lengths of a packed sequence must be on the CPU"
    torch._check(lengths.size(0) == steps.size(1), lambda: "packing needs one length for each sample")
    lengths = 1 + within(lengths - 1, steps.size(0), False, None, "a length to pack is not from 1 to the padded length")
    if enforce_sorted:
        lengths = lengths * asserted(lengths.diff() <= 0, "with enforce_sorted, lengths must be in decreasing order")
    else:
        lengths, order = torch.sort(lengths, descending=True)
        order = order.to(input.device)
        steps = steps.index_select(1, order)
    step = _count_to(read_size(lengths[0], "longest sequence"))
    batch_sizes = (step[:, None] < lengths).sum(1)
    places = positions_of_runs(step * steps.size(1), batch_sizes, read_size(lengths.sum(), "packed steps"))
    return rnn.PackedSequence(steps.flatten(0, 1)[places.to(input.device)], batch_sizes, order)


def _pad(
    sequence: rnn.PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: Any = None
) -> tuple[Tensor, Tensor]:
    rows, batch_sizes, _, unsorted = sequence
    sample = _count_to(sample_count(sequence)) if unsorted is None else unsorted.cpu()
    lengths = (sample[:, None] < batch_sizes).sum(1)
    step = _count_to(batch_sizes.size(0) if total_length is None else total_length)
    lengths = within(lengths, step.size(0) + 1, False, None, "a sequence of {found} steps exceeds total_length")
    present = step[:, None] < lengths
    counts = present.sum(1, keepdim=True)
    places = torch.where(present, counts.cumsum(0) - counts + sample, 0).to(rows.device)
    present = present.to(rows.device)[(..., *[None] * (rows.dim() - 1))]
    padded = rows[places].masked_fill(~present, padding_value)
    return padded.transpose(0, 1) if batch_first else padded, lengths


def sample_count(sequence: rnn.PackedSequence) -> int:
    order = sequence.sorted_indices
    return read_size(sequence.batch_sizes.max(), "packed samples") if order is None else order.size(0)


def _count_to(count: int) -> Tensor:
    return torch.arange(count, device="cpu")
