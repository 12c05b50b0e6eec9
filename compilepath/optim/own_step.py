"""For an optimizer whose `step` cannot be traced: the graph leaves its gradients ready, and it steps after that."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from compilepath._compat.compiler import autocast_off
from compilepath.optim.rules import Group, Rule, Value


@dataclass(frozen=True)
class KeepGradient(Rule):
    """A rule, so that the gradient is averaged, accumulated, unscaled and clipped like any other."""

    counts_steps = False

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("gradient",)

    @property
    def is_elementwise(self) -> bool:
        return False

    def coefficients(self, group: Group, step: float) -> tuple[float, ...]:
        return ()

    def apply(self, parameter: Value, grad: Value, state: list[Value], coefficients: list[Value]) -> list[Value]:
        return [parameter, grad]


class OwnStep:
    """Stands in for a `TracedStep`."""

    def __init__(self, optimizer: Optimizer, trained: Collection[int], reason: str) -> None:
        self._optimizer, self.reason = optimizer, reason
        self.rules = dict.fromkeys(trained, KeepGradient())
        self.coefficients: dict[int, list[float]] = defaultdict(list)
        self._gradients: dict[int, Tensor] = {}

    def new_state(self, parameter: Tensor) -> dict[str, Any]:
        """The graph's, not the optimizer's."""
        self._gradients[id(parameter)] = torch.zeros_like(parameter, requires_grad=False)
        return {"gradient": self._gradients[id(parameter)]}

    def holds(self) -> bool:
        return True

    def commit(self) -> None:
        parameters = [each for group in self._optimizer.param_groups for each in group["params"]]
        for each in parameters:
            gradient = self._gradients.get(id(each))
            each.grad = None if gradient is None else gradient.clone()  # the optimizer may keep it
        try:
            with autocast_off():
                self._optimizer.step()
        finally:
            for each in parameters:
                each.grad = None
