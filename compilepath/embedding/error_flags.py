"""What a check on the device found, and how it reaches the host."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from torch import Tensor

from compilepath.embedding import checks
from compilepath.embedding.spec import Layout
from compilepath.errors import InvalidBatchError
from compilepath.kernels.error_columns import Column


class Report(NamedTuple):
    cells: Tensor  # a row of `Column`s for each thing checked; 0 where all is well
    describe: Callable[[list[list[int]]], str | None]  # says what is wrong, once the cells are on the host

    @property
    def valid(self) -> Tensor:
        """On the device."""
        return ~self.cells.any()


def describe_bags(layout: Layout, keys: tuple[str, ...], cells: list[list[int]]) -> str | None:
    """For the check of a lookup's batch."""
    *of_features, of_batch = cells
    everything, rows = checks.listed(keys), list(zip(layout.features, of_features))
    if of_batch[Column.WRONG_COUNT]:
        return f"stride_per_key_per_rank is negative or does not sum to the number of lengths ({everything})"
    for feature, row in rows:
        if row[Column.NEGATIVE_LENGTH]:
            return checks.negative_length(feature.key, decode(row[Column.NEGATIVE_LENGTH]))
    if of_batch[Column.NEGATIVE_LENGTH]:
        return f"lengths has a negative entry for a key that these tables do not read ({everything})"
    if of_batch[Column.WRONG_TOTAL]:
        longest = (feature for feature, row in rows if row[Column.WRONG_TOTAL])
        where = next((f"feature {each.key!r} has a bag longer than all of them" for each in longest), everything)
        return f"the lengths do not sum to the number of ids ({where})"
    for feature, row in rows:
        if row[Column.BAD_ID]:
            return checks.bad_id(layout, feature, decode(row[Column.BAD_ID]))
        if not layout.aligned and any(row):
            return checks.unapplied_inverse(feature.key)
        if row[Column.BAD_INVERSE]:
            bag = decode(row[Column.BAD_INVERSE])
            return f"feature {feature.key!r} has no such bag, but its inverse_indices hold {bag}"
        if row[Column.WRONG_COUNT]:
            return checks.needs_inverse(feature.key, decode(row[Column.WRONG_COUNT]), "another number of")
    return None


def decode(cell: int) -> int:
    """A cell holds the offending value, plus one unless it is negative."""
    return cell if cell < 0 else cell - 1


_collected: ContextVar[list[Report] | None] = ContextVar("collected_reports", default=None)


def submit(report: Report) -> None:
    """Unless a step is collecting reports to read later, this waits for the device."""
    collected = _collected.get()
    if collected is not None:
        collected.append(report)
    elif problem := report.describe(report.cells.tolist()):
        raise InvalidBatchError(problem)


@contextmanager
def collecting(reports: list[Report] | None) -> Iterator[None]:
    token = _collected.set(reports)
    try:
        yield
    finally:
        _collected.reset(token)
