"""The update rules of the optimizers that run inside a graph.

A rule holds only what shapes the graph. Rates, and all that follows from the step count, are computed on the host
in double precision, as eager does, and reach the graph as coefficients.
"""

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from compilepath.kernels.variant import Action

Group = dict[str, Any]
Value = Any  # a tensor, or its stand-in in a graph that is being built


class RowCoefficients(NamedTuple):
    """One table's numbers for the kernels that update by row."""

    rate: float
    epsilon: float = 0.0
    first_share: float = 0.0  # 1 - beta1
    second_share: float = 0.0  # 1 - beta2
    sign: float = 1.0  # of the gradient


class Rest(NamedTuple):
    """One step of a row with no gradient, under a rule by which such a row moves ever less."""

    decays: tuple[float, ...]  # of each state
    rate: float  # the move is proportional to it
    epsilon: float = 0.0
    shrink: float = 1.0  # of the weights, besides that move


@dataclass(frozen=True)
class Rule:
    decays: bool = False

    counts_steps: ClassVar[bool] = True
    has_dense_form: ClassVar[bool] = True

    @property
    def state_names(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def row_action(self) -> Action | None:
        """The kernel that gives eager's result while touching only the batch's rows, if there is one."""
        return None

    @property
    def is_elementwise(self) -> bool:
        """Whether `apply` steps each element by itself, as a sweep needs."""
        return self.has_dense_form

    @property
    def may_rest(self) -> bool:
        return bool(self.state_names) and not self.decays

    def rest(self, group: Group) -> Rest | None:
        """For a rule that `may_rest`. None if, with these hyperparameters, rows do not."""
        return None

    def state_shape(self, parameter: Tensor) -> tuple[int, ...]:
        return tuple(parameter.shape)

    def new_state(self, parameter: Tensor, group: Group) -> dict[str, Any]:
        state = {name: torch.zeros_like(parameter, requires_grad=False) for name in self.state_names}
        if not self.counts_steps:
            return state
        device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
        dtype = torch.float32 if group.get("fused") else torch.promote_types(torch.get_default_dtype(), torch.float32)
        return {"step": torch.zeros((), dtype=dtype, device=device), **state}

    def follows_step(self, group: Group) -> bool:
        """Whether the coefficients change with the step count."""
        return False

    def coefficients(self, group: Group, step: float) -> tuple[float, ...]:
        """For `apply`, at step 1, 2, ..."""
        raise NotImplementedError

    def row_coefficients(self, group: Group, step: float) -> RowCoefficients:
        raise NotImplementedError

    def apply(self, parameter: Value, grad: Value, state: list[Value], coefficients: list[Value]) -> list[Value]:
        """The new parameter, then the new state."""
        raise NotImplementedError

    def _descent(self, parameter: Value, grad: Value, sign: Value, decay: Value) -> Value:
        # Never `grad.add(parameter, alpha=decay)`: Inductor fuses that into a matmul and drops alpha.
        return grad * sign + decay * parameter if self.decays else grad * sign


def _float32(number: float) -> float:
    """Over thousands of steps, it shows that eager rounds a decay."""
    return array("f", [number])[0]


def _sign(group: Group) -> float:
    return -1.0 if group.get("maximize") else 1.0


@dataclass(frozen=True)
class SGD(Rule):
    momentum: bool = False
    nesterov: bool = False

    counts_steps = False

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()

    @property
    def row_action(self) -> Action | None:
        return None if self.momentum or self.decays else Action.SGD

    def rest(self, group: Group) -> Rest | None:
        return Rest((_float32(group["momentum"]),), group["lr"]) if group["momentum"] < 1 else None

    def coefficients(self, group: Group, step: float) -> tuple[float, ...]:
        kept = 1.0 if step == 1 else 1 - group["dampening"]  # the buffer starts as the whole first gradient
        return _sign(group), group["weight_decay"], group["lr"], group["momentum"], kept

    def row_coefficients(self, group: Group, step: float) -> RowCoefficients:
        return RowCoefficients(group["lr"], sign=_sign(group))

    def apply(self, parameter: Value, grad: Value, state: list[Value], coefficients: list[Value]) -> list[Value]:
        sign, decay, rate, momentum, kept = coefficients
        grad = self._descent(parameter, grad, sign, decay)
        if not self.momentum:
            return [parameter - rate * grad]
        buffer = state[0] * momentum + grad * kept
        return [parameter - rate * (grad + momentum * buffer if self.nesterov else buffer), buffer]


@dataclass(frozen=True)
class Adam(Rule):
    decoupled: bool = False
    amsgrad: bool = False

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if self.amsgrad else []))

    @property
    def may_rest(self) -> bool:
        return self.decoupled or not self.decays

    def rest(self, group: Group) -> Rest | None:
        rate, epsilon, (beta1, beta2) = group["lr"], group["eps"], group["betas"]
        if beta1 * beta1 >= beta2 or epsilon <= 0:  # the divisor would shrink as fast as the first moment
            return None
        decays = (1 - _float32(1 - beta1), _float32(beta2), 1.0)[: len(self.state_names)]
        return Rest(decays, rate, epsilon, 1 - rate * group["weight_decay"])

    def follows_step(self, group: Group) -> bool:
        return True

    def coefficients(self, group: Group, step: float) -> tuple[float, ...]:
        rate, decay, (beta1, beta2) = group["lr"], group["weight_decay"], group["betas"]
        return (
            _sign(group),
            1 - rate * decay if self.decoupled else decay,
            rate / (1 - beta1**step),
            1 / math.sqrt(1 - beta2**step),
            group["eps"],
            1 - beta1,
            beta2,
            1 - beta2,
        )

    def apply(self, parameter: Value, grad: Value, state: list[Value], coefficients: list[Value]) -> list[Value]:
        sign, decay, rate, correction, epsilon, first_share, beta2, second_share = coefficients
        if self.decoupled:
            parameter, grad = parameter * decay, grad * sign
        else:
            grad = self._descent(parameter, grad, sign, decay)
        new = [state[0] + (grad - state[0]) * first_share, state[1] * beta2 + second_share * grad * grad]
        if self.amsgrad:
            new.append(torch.maximum(state[2], new[1]))
        return [parameter - rate * new[0] / (torch.sqrt(new[-1]) * correction + epsilon), *new]


@dataclass(frozen=True)
class Adagrad(Rule):
    rowwise: bool = False

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("sum",)

    @property
    def row_action(self) -> Action | None:
        return None if self.decays else Action.ROWWISE_ADAGRAD if self.rowwise else Action.ADAGRAD

    @property
    def is_elementwise(self) -> bool:
        return not self.rowwise

    def state_shape(self, parameter: Tensor) -> tuple[int, ...]:
        return (len(parameter), 1) if self.rowwise else tuple(parameter.shape)

    def new_state(self, parameter: Tensor, group: Group) -> dict[str, Any]:
        total = parameter.new_full(self.state_shape(parameter), group["initial_accumulator_value"])
        return {"step": torch.zeros((), device="cpu"), "sum": total}

    def follows_step(self, group: Group) -> bool:
        return group["lr_decay"] != 0

    def coefficients(self, group: Group, step: float) -> tuple[float, ...]:
        return _sign(group), group["weight_decay"], group["lr"] / (1 + (step - 1) * group["lr_decay"]), group["eps"]

    def row_coefficients(self, group: Group, step: float) -> RowCoefficients:
        sign, _, rate, epsilon = self.coefficients(group, step)
        return RowCoefficients(rate, epsilon, sign=sign)

    def apply(self, parameter: Value, grad: Value, state: list[Value], coefficients: list[Value]) -> list[Value]:
        sign, decay, rate, epsilon = coefficients
        grad = self._descent(parameter, grad, sign, decay)
        total = state[0] + (torch.mean(grad * grad, 1, keepdim=True) if self.rowwise else grad * grad)
        return [parameter - rate * grad / (torch.sqrt(total) + epsilon), total]


@dataclass(frozen=True)
class RMSprop(Rule):
    momentum: bool = False
    centered: bool = False

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("square_avg", *(["momentum_buffer"] if self.momentum else []), *(["grad_avg"] if self.centered else []))

    def rest(self, group: Group) -> Rest | None:
        alpha, momentum = group["alpha"], group["momentum"]
        decays = (_float32(alpha), *[_float32(momentum)] * self.momentum, *[1 - _float32(1 - alpha)] * self.centered)
        return Rest(decays, group["lr"], group["eps"]) if max(alpha, momentum) < 1 and group["eps"] > 0 else None

    def coefficients(self, group: Group, step: float) -> tuple[float, ...]:
        alpha = group["alpha"]
        return _sign(group), group["weight_decay"], group["lr"], alpha, 1 - alpha, group["eps"], group["momentum"]

    def apply(self, parameter: Value, grad: Value, state: list[Value], coefficients: list[Value]) -> list[Value]:
        sign, decay, rate, alpha, share, epsilon, momentum = coefficients
        grad = self._descent(parameter, grad, sign, decay)
        new = [state[0] * alpha + share * grad * grad, *state[1:]]
        variance = new[0]
        if self.centered:
            new[-1] = state[-1] + (grad - state[-1]) * share
            variance = variance - new[-1] * new[-1]
        move = grad / (torch.sqrt(variance) + epsilon)
        if self.momentum:
            move = new[1] = state[1] * momentum + move
        return [parameter - rate * move, *new]


@dataclass(frozen=True)
class SparseAdam(Rule):
    has_dense_form = False

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq")

    @property
    def row_action(self) -> Action | None:
        return Action.SPARSE_ADAM

    def new_state(self, parameter: Tensor, group: Group) -> dict[str, Any]:
        return {**super().new_state(parameter, group), "step": 0}

    def follows_step(self, group: Group) -> bool:
        return True

    def row_coefficients(self, group: Group, step: float) -> RowCoefficients:
        beta1, beta2 = group["betas"]
        rate = group["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        return RowCoefficients(rate, group["eps"], 1 - beta1, 1 - beta2, _sign(group))


def _decays(group: Group) -> bool:
    return group["weight_decay"] != 0


def _adam(group: Group) -> Rule:
    decoupled = _decays(group) and bool(group.get("decoupled_weight_decay"))
    return Adam(_decays(group), decoupled=decoupled, amsgrad=bool(group["amsgrad"]))


# By exact class: a subclass may step differently. Adapters add their libraries' optimizers.
RULES: dict[type, Callable[[Group], Rule | None]] = {
    torch.optim.SGD: lambda g: SGD(_decays(g), momentum=g["momentum"] != 0, nesterov=bool(g["nesterov"])),
    torch.optim.Adam: _adam,
    torch.optim.AdamW: _adam,
    torch.optim.Adagrad: lambda g: Adagrad(_decays(g)),
    torch.optim.RMSprop: lambda g: RMSprop(_decays(g), momentum=g["momentum"] > 0, centered=bool(g["centered"])),
    torch.optim.SparseAdam: lambda g: SparseAdam(),
}
