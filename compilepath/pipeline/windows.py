"""Accumulation windows that TorchRec's `GradientAccumulationWrapper` opens and closes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilepath._compat import storageless
from compilepath._compat import torchrec_pipeline as gates
from compilepath._compat.autograd import version_of
from compilepath.runtime.accumulation import Accumulation

_CHANGED = (
    "a gradient was replaced, or a table's was changed, inside an accumulation window, and the pipeline cannot go on "
    "from it. The window's gradients are dropped. Between its batches, read gradients or clear all of them."
)


class _Shown(NamedTuple):
    parameter: Tensor
    grad: Tensor
    version: int | None  # None if the gradient is the sum itself, and so may be changed in place


class GatedAccumulation(Accumulation):
    """The graph accumulates and steps, as for `compile_step`, but the wrapper says when.

    The wrapper ends a partial window by calling the optimizer itself, so between batches the sums are in `.grad`.
    """

    def __init__(self, gate: Any) -> None:
        super().__init__(2)  # the wrapper takes no mean, and a division by two can be undone exactly
        self._gate, self._closes = gate, False
        self._shown: list[_Shown] = []

    @property
    def is_last(self) -> bool:
        return self._closes

    def is_waiting(self) -> bool:
        return any(each.parameter.grad is not None for each in self._shown)

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Around one training step."""
        self._gate.zero_grad()  # as TorchRec's pipelines do; it acts only after a step or a reset
        self._take_back()
        self._closes = gates.is_open(self._gate)
        try:
            yield
            if self._closes:
                gates.note_step(self._gate)
        finally:
            self._show()

    def _show(self) -> None:
        self._shown = [_Shown(table, grad, version_of(grad)) for table, grad in self._table_sums()]
        self._shown += [_Shown(parameter, total, None) for parameter, total in self._dense_sums()]
        for parameter, grad, _ in self._shown:
            parameter.grad = grad

    def _take_back(self) -> None:
        shown, self._shown = self._shown, []
        found = [each.parameter.grad for each in shown]
        for each in shown:
            each.parameter.grad = None
        if not all(grad is each.grad and self._is_as_held(each) for grad, each in zip(found, shown)):
            self.clear()
            self.done = 0
            if any(grad is not None and grad.any() for grad in found):
                raise RuntimeError(_CHANGED)

    def _is_as_held(self, shown: _Shown) -> bool:
        """A table's gradient is only a picture of the batches that are held for it."""
        table, grad, version = shown
        if version is None or (version == version_of(grad) and not storageless.has_memory(grad)):
            return True
        held = next(total for each, total in self._table_sums() if each is table)
        return torch.allclose(grad.data, held.data, rtol=0, atol=0, equal_nan=True)
