"""Gradients that wait for the last batch of an accumulation window."""

from collections.abc import Sequence

import torch
from torch import Tensor

from compilepath.embedding.batch import Call
from compilepath.embedding.tables import TableSet
from compilepath.optim.lazy_gradient import lazy_gradients
from compilepath.optim.rows import CallKeeper
from compilepath.optim.user_step import watch_optimizers


class Accumulation:
    """Shared by all of a step's graphs. Tables keep their batches, so nothing here has a table's size."""

    def __init__(self, steps: int) -> None:
        self.steps, self.done = steps, 0
        self.grad_norm: Tensor | None = None  # of the last whole window, before clipping
        self.called: list[TableSet] = []
        self.calls: list[Call] = []
        self._buffers: dict[int, tuple[Tensor, Tensor]] = {}
        self._held_tables: dict[int, Tensor] = {}
        self._waiting: set[int] = set()
        self._counted = 0

    @property
    def is_last(self) -> bool:
        return self.done == self.steps - 1

    def is_waiting(self) -> bool:
        """Whether some gradients wait for the end of the window."""
        return bool(self.done)

    def buffer(self, parameter: Tensor) -> Tensor:
        """The parameter's sum so far. The graph adds to it, and clears it after the last batch."""
        _, total = self._buffers.get(id(parameter), (None, None))
        if total is None or total.shape != parameter.shape:
            total = torch.zeros_like(parameter, requires_grad=False)
        self._buffers[id(parameter)] = (parameter, total.to(parameter.detach()))
        return self._buffers[id(parameter)][1]

    def hold(self, called: Sequence[TableSet], calls: Sequence[Call], tables: Sequence[Tensor]) -> None:
        self.called += called
        self.calls += map(CallKeeper().keep, called, calls)
        self._held_tables.update((id(table), table) for table in tables)

    def is_served_by(self, parameters: Sequence[Tensor], by_row: Sequence[Tensor]) -> bool:
        """Whether a graph that steps these would leave none of the waiting gradients out, and count none twice."""
        return not self.done or (
            self._waiting == set(map(id, parameters)) and self._held_tables.keys() == set(map(id, by_row))
        )

    def advance(self, parameters: Sequence[Tensor] = ()) -> None:
        self.done = 0 if self.is_last else self.done + 1
        self._waiting = set(map(id, parameters)) if self.done else set()
        if not self.done:
            self.called, self.calls, self._held_tables = [], [], {}
        self._counted = len(self.calls)

    def drop_uncounted(self) -> None:
        del self.called[self._counted :], self.calls[self._counted :]
        if not self.calls:
            self._held_tables = {}

    def spill(self) -> None:
        """Adds what is waiting to `.grad`, so that the optimizers themselves can finish the window."""
        for parameter, grad in (*self._table_sums(), *((each, total.clone()) for each, total in self._dense_sums())):
            parameter.grad = grad if parameter.grad is None else parameter.grad + grad
        self.clear()

    def clear(self) -> None:
        for _, total in self._buffers.values():
            total.zero_()
        self.called, self.calls, self._held_tables, self._waiting, self._counted = [], [], {}, set(), 0

    def _table_sums(self) -> list[tuple[Tensor, Tensor]]:
        """Each table whose batches are held, and a gradient that is computed only if it is read."""
        tables = list(self._held_tables.values())
        if not tables:
            return []
        watch_optimizers()
        return list(zip(tables, lazy_gradients(tables, self.called, self.calls)))

    def _dense_sums(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter that waits with a dense gradient, and that gradient."""
        return [pair for key, pair in self._buffers.items() if key in self._waiting and key not in self._held_tables]
