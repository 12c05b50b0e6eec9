"""The input dist as operators, for a collection whose input is not known ahead of the graph."""

import itertools
from typing import Any
from weakref import finalize

import torch
from torch import Tensor

from compilepath._compat.distributed import all_reduce, wait
from compilepath._compat.shapes import new_size
from compilepath.distributed.all_to_all import IdsAllToAll
from compilepath.distributed.collection import ShardedCollection
from compilepath.embedding.batch import RawBags
from compilepath.errors import InvalidBatchError
from compilepath.kernels.library import define, define_check, owner_of

_arrived: dict[int, dict[str, Tensor]] = {}
_tickets = itertools.count(1)


def _input_dist(number: int, keys: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    collection, raw = ShardedCollection.by_number[number], RawBags._make(arguments[: len(RawBags._fields)])
    outgoing, failure = [], None
    try:
        outgoing = [collection.input_dist.pack(owner_of(keys), raw)]
    except InvalidBatchError as error:
        failure = error
    try:
        (inputs,) = IdsAllToAll(collection.placement.ranks, [collection], outgoing, failure).finish()
    except InvalidBatchError as error:
        error.on_every_rank = True  # type: ignore[attr-defined]
        raise
    ticket = torch.tensor([next(_tickets)], device="cpu")
    _arrived[int(ticket)] = inputs
    finalize(ticket.untyped_storage(), _arrived.pop, int(ticket), None)
    return ticket, raw.ids.new_zeros(1, dtype=torch.float32), raw.ids.new_ones((), dtype=torch.bool)


# Returns a ticket for the two operators below, a tensor for `keep_turn`, and the flag. `after` only orders it.
input_dist = define_check(
    "input_dist(int collection, Tensor keys, Tensor ids, Tensor lengths, Tensor? weights, Tensor? bags_per_key, "
    "Tensor? inverse, int site, Tensor[] after) -> (Tensor, Tensor, Tensor)",
    _input_dist,
    lambda collection, keys, ids, *_: (
        keys.new_empty(1),
        ids.new_empty(1, dtype=torch.float32),
        ids.new_empty((), dtype=torch.bool),
    ),
)
arrived_size = define(
    "arrived_size(Tensor ticket, str name) -> SymInt",
    lambda ticket, name: _arrived[int(ticket)][name].size(0),
    lambda *_: new_size(),
)
arrived = define(
    "arrived(Tensor ticket, str name, SymInt[] size, ScalarType dtype, Device device) -> Tensor",
    lambda ticket, name, *_: _arrived[int(ticket)][name].clone(memory_format=torch.contiguous_format),
    lambda ticket, name, size, dtype, device: ticket.new_empty(size, dtype=dtype, device=device),
)


def keep_turn(turn: Tensor, group: str) -> None:
    """Inductor keeps the order of its own collectives, so the later ones cannot overtake the input dist before this."""
    wait(all_reduce(turn, "sum", group))
