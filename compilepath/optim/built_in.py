"""The update of a table module that has its optimizer built in."""

import torch
from torch import Tensor

from compilepath.embedding.batch import Call
from compilepath.embedding.tables import TableSet
from compilepath.embedding.targets import Target, UpdateArgs, group_targets
from compilepath.kernels import transfers
from compilepath.optim.rules import RowCoefficients
from compilepath.optim.schedule import Upload


class BuiltInUpdate:
    """A `TableSet.own_update`. `rate` is the module's own tensor, on the host."""

    def __init__(self, target: Target, rate: Tensor, epsilon: float) -> None:
        self._target, self._rate, self._epsilon = target, rate, epsilon
        self._upload = Upload(torch.float32)

    def prepare(self) -> None:
        """Uploads the rate if it has changed. A replay runs this alone."""
        coefficients = list(RowCoefficients(self._rate.item(), self._epsilon))
        self._upload.put([coefficients], None, self._target.destination.device)

    def __call__(self, tables: TableSet, call: Call, valid: Tensor | None) -> None:
        groups = tables.plans.get((self,)) or tables.remember((self,), group_targets([tables], [self._target]))
        if not transfers.is_recording():
            self.prepare()
        tables.kernels.merge(transfers.keep(groups), [call], UpdateArgs(self._upload.tensor, None, valid))
