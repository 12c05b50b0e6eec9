"""The operators that check the indices, labels and assertions of a model's own code."""

from functools import partial

import torch
from torch import Tensor

from compilepath.embedding import error_flags
from compilepath.errors import InvalidIndexError
from compilepath.kernels.library import define_check, define_composite


def _describe(message: str, cells: list[list[int]]) -> str | None:
    ((is_outside, first_outside, *_),) = cells
    return message.replace("{found}", str(first_outside), 1) if is_outside else None


def _check_range(values: Tensor, first: int, last: int, ignored: int | None, message: str) -> tuple[Tensor, ...]:
    valid = values.new_ones((), dtype=torch.bool)
    results = valid.clone(), valid.new_empty(0)
    if not values.numel():
        return *results, valid
    if values.is_cpu:
        smallest, largest = (each.item() for each in values.aminmax())
        if first <= smallest and largest <= last:
            return *results, valid
    flat = values.flatten() if values.is_floating_point() else values.flatten().long()
    outside = ~((flat >= first) & (flat <= last))  # NaN too
    if ignored is not None:
        outside &= flat != ignored
    message = message.replace("{range}", f"{first} to {last}", 1)
    if values.is_cpu:
        if outside.any():
            raise InvalidIndexError(message.replace("{found}", str(flat[outside][0].item()), 1))
        return *results, valid
    found, where = outside.max(0, keepdim=True)
    cells = torch.nn.functional.pad(torch.cat([found, flat.gather(0, where).long()]), (0, len(error_flags.Column) - 2))
    report = error_flags.Report(cells[None] * found, partial(_describe, message))
    error_flags.submit(report)
    return *results, ~found[0]


# Returns True, nothing, and the flag. `message` may hold {found} and {range}.
check_range = define_check(
    "check_range(Tensor values, SymInt first, SymInt last, SymInt? ignored, str message) -> (Tensor, Tensor, Tensor)",
    _check_range,
    lambda values, *_: tuple(values.new_empty(size, dtype=torch.bool) for size in ((), 0, ())),
)


def _within(values: Tensor, size: int, wraps: bool, ignored: int | None, message: str) -> Tensor:
    """A GPU goes on after a failed check, so the values must be harmless too."""
    return torch.where(check_range(values.detach(), -size if wraps else 0, size - 1, ignored, message)[2], values, 0)


within = define_composite(
    "within(Tensor values, SymInt size, bool wraps, SymInt? ignored, str message) -> Tensor", _within
)

# A true value that depends on the check, for an assertion that then keeps the check in the graph.
asserted = define_composite(
    "asserted(Tensor condition, str message) -> Tensor",
    lambda condition, message: check_range(condition != 0, 1, 1, None, message)[0],
)
