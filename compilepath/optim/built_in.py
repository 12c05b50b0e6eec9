"""The update of a table module that has its optimizer built in."""

from typing import NamedTuple

import torch
from torch import Tensor

from compilepath.embedding.batch import Call
from compilepath.embedding.tables import TableSet
from compilepath.embedding.targets import Target, UpdateArgs, group_targets
from compilepath.kernels import transfers
from compilepath.kernels.variant import Decay, Options
from compilepath.optim.rules import RowCoefficients
from compilepath.optim.schedule import Upload

_EXACT = 2**24  # a float32 holds every integer below it


class Hyperparameters(NamedTuple):
    rate: Tensor  # the module's own, on the host
    epsilon: float
    decay: float = 0.0
    max_norm: float = 0.0
    betas: tuple[float, float] | None = None  # of an Adam


class Counts(NamedTuple):
    """The module's count of its steps. On the device, a replay advances it and a bad batch does not."""

    on_device: Tensor
    on_host: Tensor  # the copy that the module's own forward uses; at zero, it reads the other again


class BuiltInUpdate:
    """A `TableSet.own_update`. It needs `counts` for Adam and for stochastic rounding."""

    def __init__(self, target: Target, numbers: Hyperparameters, counts: Counts | None = None) -> None:
        self._target, self._numbers, self._counts = target, numbers, counts
        self._upload, self._updated = Upload(torch.float32), 0

    def prepare(self) -> None:
        """Uploads the rate if it has changed. A replay runs this alone."""
        (rate, epsilon, decay, max_norm, betas), options = self._numbers, self._target.options
        coefficients = list(RowCoefficients(rate.item(), epsilon, *(1 - beta for beta in betas or ())))
        if options != Options():
            seed = hash(divmod(torch.initial_seed(), _EXACT)) % _EXACT if options.stochastic else 0
            coefficients += [decay * (coefficients[0] if options.decay == Decay.DECOUPLED else 1), max_norm, seed, 0]
        self._upload.put([coefficients], None, self._target.destination.device)
        if self._counts:
            self._counts.on_host.zero_()

    def begin(self, calls: int, valid: Tensor | None) -> None:
        """Before a backward pass's updates. They come last call first, and each uses the count of its own call."""
        self._updated = 0
        if not transfers.is_recording():
            self.prepare()
        if self._counts:
            self._counts.on_device.add_(1 if valid is None else valid, alpha=calls)

    def __call__(self, tables: TableSet, call: Call, valid: Tensor | None) -> None:
        groups = tables.plans.get((self,)) or tables.remember((self,), group_targets([tables], [self._target]))
        step = UpdateArgs(self._coefficients(), None, valid)
        tables.kernels.merge(transfers.keep(groups), [tables.clipped(call)], step)
        self._updated += 1

    def _coefficients(self) -> Tensor:
        if self._counts is None:
            return self._upload.tensor
        count, coefficients = self._counts.on_device - self._updated, self._upload.tensor.clone()
        if self._numbers.betas:  # the bias corrections, moved into the rate and epsilon
            first, second = (1 - torch.pow(beta, count.double()) for beta in self._numbers.betas)
            coefficients[:2].mul_(torch.cat([second.sqrt() / first, second.sqrt()]))
        if self._target.options.stochastic:
            coefficients[-1:].copy_(count % _EXACT)
        return coefficients
