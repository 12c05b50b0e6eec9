"""Drives the user's `GradScaler` for a step whose gradients it never sees."""

import torch
from torch import Tensor
from torch.amp import GradScaler


class LossScaling:
    def __init__(self, scaler: GradScaler, device: torch.device) -> None:
        self.scaler = scaler
        self._one = torch.ones((), device=device)
        self.factor = self._one.clone()  # the traced loss is multiplied by it
        self._witness = torch.optim.SGD([self._one.clone()])

    def refresh(self) -> None:
        self.factor.copy_(self.scaler.scale(self._one))

    def update(self, norm: Tensor) -> bool:
        """After a window's last batch. The scaler inspects the norm in place of the gradients. False on an overflow."""
        self._witness.param_groups[0]["params"][0].grad = norm.to(self._one, copy=True)
        self.scaler.unscale_(self._witness)
        self.scaler.update()
        return bool(norm.isfinite())
