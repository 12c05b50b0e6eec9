"""An all-to-all that costs a graph three symbols for any number of ranks: two totals, and a ticket for the splits."""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor

from compilepath._compat.distributed import COLLECTIVES, all_to_all
from compilepath.kernels.library import define

Splits = tuple[tuple[int, ...], tuple[int, ...]]  # the rows that arrive from each rank, and that leave for each

_REMEMBERED = 1024
_tickets: OrderedDict[Splits, int] = OrderedDict()
_splits: dict[int, Splits] = {}
_numbers, _lock = itertools.count(2), threading.Lock()  # a graph may treat sizes of 0 and 1 apart


def ticket_for(arriving: Sequence[int], leaving: Sequence[int]) -> int:
    """Equal splits get the same ticket, so that a recording serves them again. No ticket ever means other splits."""
    splits = (tuple(arriving), tuple(leaving))
    with _lock:
        if splits not in _tickets:
            _tickets[splits] = next(_numbers)
            _splits[_tickets[splits]] = splits
        _tickets.move_to_end(splits)
        if len(_tickets) > _REMEMBERED:
            del _splits[_tickets.popitem(last=False)[1]]
        return _tickets[splits]


def splits_of(ticket: int, returning: bool) -> tuple[list[int], list[int]]:
    if (splits := _splits.get(ticket)) is None:
        raise RuntimeError(f"a sharded module's backward pass must come within {_REMEMBERED} calls of its forward pass")
    return list(splits[returning]), list(splits[not returning])


def _exchange(rows: Tensor, total: int, ticket: int, returning: bool, group: str) -> Tensor:
    return all_to_all(rows.contiguous(), *splits_of(ticket, returning), group)


# As a functional collective: `total` rows arrive, once the result is waited for. Gradients are `returning`.
# On a GPU, Inductor's scheduler tells a collective's kind by its name, and takes its last argument for the group.
exchange = define(
    "all_to_all(Tensor rows, SymInt total, SymInt ticket, bool returning, str group) -> Tensor",
    _exchange,
    lambda rows, total, *_: rows.new_empty((total, *rows.shape[1:])),
    tags=(),
)
COLLECTIVES.append(exchange)
