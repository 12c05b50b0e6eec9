from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from compilepath.embedding.batch import Bags, Call, Checked, RawBags
from compilepath.embedding.keys import KeyOrder
from compilepath.embedding.tables import TableSet
from compilepath.embedding.targets import PenaltyArgs, Targets, UpdateArgs


class Kernels(Protocol):
    """What each language's `launch` module provides."""

    LANGUAGE: str

    def check(self, tables: TableSet, order: KeyOrder, raw: RawBags, samples: int, counts: Tensor | None) -> Checked:
        """`Bags.offsets`, `Bags.extents`, and whether the batch is valid.

        If the batch is padded, `counts` has its true numbers of ids and of bags; -1 is all of them.
        """

    def pool(self, tables: TableSet, bags: Bags, out: Tensor) -> None:
        """Fills `out`, whose rows may be apart. If it is flat, each feature's rows go where its extent says."""

    def weight_gradient(self, tables: TableSet, call: Call) -> Tensor:
        """The gradient of the per-id weights."""

    def squared_norm(self, targets: Targets, calls: Sequence[Call], step: UpdateArgs) -> tuple[Tensor, Any]:
        """That of the merged gradients, and their sorted entries if these kernels can use them again."""

    def merge(self, targets: Targets, calls: Sequence[Call], step: UpdateArgs, entries: Any = None) -> None:
        """Merges each table's gradient rows and does its target's action.

        `entries` are from `squared_norm` of the same targets and calls, and point into the calls' gradients.
        """

    def sweep(
        self,
        targets: Targets,
        calls: Sequence[Call],
        step: UpdateArgs,
        penalties: PenaltyArgs | None,
        entries: Any = None,
    ) -> None:
        """As `merge`, for targets with a `Sweep`."""
