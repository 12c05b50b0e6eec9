"""Finds which optimizer steps a parameter, by which rule, and where its state is."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from compilepath._compat import modules
from compilepath.errors import OptimizerStateError
from compilepath.guard import Guard
from compilepath.optim.own_step import OwnStep
from compilepath.optim.rules import RULES, Group, Rule
from compilepath.optim.symbolic import Untraceable
from compilepath.optim.traced import TracedStep

# Filled by adapters, by exact class: optimizers that only pass `step` on, and ones that need setting up first.
CONTAINERS: dict[type, Callable[[Any], list[Optimizer]]] = {}
PLACEHOLDERS: dict[type, Callable[[Any], None]] = {}
# Optimizers that a module's backward pass applies by itself, with the function that gives the module their rate.
BUILT_IN: dict[type, Callable[[Any], None]] = {}
WITHOUT_GRADIENT: set[type] = set()  # what such optimizers list in place of parameters
VIEWS: set[type] = set()  # parameters that view a flat one, and are trained as any other
OWN_STEP_HOOKS: set[Callable[..., Any]] = set()


class NeedsEager(Exception):
    """Only the optimizer's or autograd's own code gives eager's result here. The message says why."""


@dataclass(frozen=True, eq=False)
class Owner:
    """An optimizer and its group for one parameter."""

    optimizer: Optimizer
    group: Group
    in_backward: bool
    traced: TracedStep | OwnStep | None = None  # for an optimizer that has no rule of ours

    def rule(self, parameter: Tensor) -> Rule | None:
        if self.traced is not None:
            return self.traced.rules[id(parameter)]
        return RULES[type(self.optimizer)](plain_numbers(self.group))

    def __str__(self) -> str:
        options = [name for name in ("momentum", "weight_decay") if self.group.get(name)]
        name = type(self.optimizer).__name__ + (f" with {' and '.join(options)}" if options else "")
        return f"in-backward {name}" if self.in_backward else name


@dataclass(eq=False)
class Slot:
    """One parameter's update. Until the first one succeeds, `state` is `fresh`: the optimizer has not seen it."""

    parameter: Tensor
    owner: Owner
    rule: Rule
    state: dict[str, Any]
    fresh: bool
    swept: bool = False  # a kernel steps the whole table, where others step only the batch's rows
    may_rest: bool = False  # and can skip the rows that no longer move

    @property
    def tensors(self) -> list[Tensor]:
        return [self.state[name] for name in self.rule.state_names]

    @property
    def coefficient_count(self) -> int:
        """Of its rule's `apply`."""
        return len(self.rule.coefficients(plain_numbers(self.owner.group), 1))


def plain_numbers(group: Group) -> Group:
    """The group with any tensor hyperparameter read out."""
    plain: Group = {key: value.item() if isinstance(value, Tensor) else value for key, value in group.items()}
    if "betas" in plain:
        plain["betas"] = tuple(map(float, plain["betas"]))
    return plain


def read_owners(
    outermost: Optimizer, guard: Guard, owners: dict[int, Owner], trace: Callable[[Optimizer], TracedStep | OwnStep]
) -> None:
    """Adds to `owners`, by the id of each parameter of this ordinary optimizer. `trace` is for one without a rule."""
    for optimizer in _innermost([outermost], guard):
        traced, is_wrapper = None, isinstance(optimizer, tuple(CONTAINERS)) or "param_groups" not in vars(optimizer)
        if is_wrapper or not isinstance(optimizer, Optimizer):
            _require_rule(optimizer)
        elif type(optimizer) not in RULES:
            traced = trace(optimizer)
        for group in _groups(optimizer, guard):
            for parameter in guard.members(guard.item(group, "params")):
                if id(parameter) in owners:
                    raise NeedsEager("a parameter belongs to two optimizers or groups")
                owners[id(parameter)] = Owner(optimizer, group, in_backward=False, traced=traced)


def why_untraced(optimizer: Optimizer, cause: Untraceable) -> str:
    return f"the step of {type(optimizer).__name__} cannot be traced: {cause}"


def attached_owner(parameter: Tensor, guard: Guard) -> Owner | None:
    """The optimizer that `_apply_optimizer_in_backward` gave this parameter."""
    if guard.item(vars(parameter), modules.ATTACHED_OPTIMIZERS) is None:
        return None
    attached = modules.attached_optimizers(parameter)
    if len(guard.members(attached)) > 1:
        raise NeedsEager("a parameter has several in-backward optimizers")
    if not attached:
        return None
    optimizer = attached[0]
    if type(optimizer) in PLACEHOLDERS:
        PLACEHOLDERS[type(optimizer)](optimizer)
    _require_rule(optimizer)
    _require_no_hooks(optimizer, guard)
    return Owner(optimizer, _groups(optimizer, guard)[0], in_backward=True)


def has_global_hooks(guard: Guard) -> bool:
    return any(
        guard.size(hooks) and not OWN_STEP_HOOKS.issuperset(hooks.values()) for hooks in modules.GLOBAL_STEP_HOOKS
    )


def has_step_hooks(optimizer: Optimizer) -> bool:
    return any(modules.step_hooks_of(optimizer)) or has_global_hooks(Guard())


def _innermost(optimizers: Iterable[Optimizer], guard: Guard) -> Iterator[Optimizer]:
    for optimizer in optimizers:
        _require_no_hooks(optimizer, guard)
        if type(optimizer) in BUILT_IN:
            guard.value(BUILT_IN[type(optimizer)], optimizer)  # so it runs before every step, as `zero_grad` does
        elif type(optimizer) in CONTAINERS:
            yield from _innermost(guard.value(CONTAINERS[type(optimizer)], optimizer), guard)
        else:
            yield optimizer


def hand_over_rates(optimizers: Iterable[Optimizer]) -> None:
    """For a step outside the graph, where any subclass of a container may hold a built-in optimizer."""
    for optimizer in optimizers:
        if type(optimizer) in BUILT_IN:
            BUILT_IN[type(optimizer)](optimizer)
        for kind, inner in CONTAINERS.items():
            if isinstance(optimizer, kind):
                hand_over_rates(inner(optimizer))


def _require_rule(optimizer: Optimizer) -> None:
    if type(optimizer) not in RULES:
        raise NeedsEager(f"{type(optimizer).__name__} is not among the optimizers that run in a graph")


def _require_no_hooks(optimizer: Optimizer, guard: Guard) -> None:
    name = type(optimizer).__name__
    guard.item(vars(optimizer), "step")
    if any([guard.size(hooks) for hooks in modules.step_hooks_of(optimizer)]) or modules.has_own_step(optimizer):  # noqa: C419
        raise NeedsEager(f"the {name} optimizer has a step hook")


def _groups(optimizer: Optimizer, guard: Guard) -> list[Group]:
    groups = guard.members(guard.item(vars(optimizer), "param_groups"))
    if any(group.get("differentiable") for group in groups):
        raise NeedsEager("the optimizer is differentiable")
    return groups


def read_slot(parameter: Tensor, owner: Owner, rule: Rule, guard: Guard, may_rest: bool = False) -> Slot:
    """Unless its rows `may_rest`, checking the guard brings state that has been resting up to date."""
    name = type(owner.optimizer).__name__
    if type(parameter) not in (Tensor, torch.nn.Parameter, *VIEWS) or not parameter.is_floating_point():
        raise NeedsEager(f"a parameter is a {type(parameter).__name__} of {parameter.dtype}")
    if isinstance(owner.traced, OwnStep):
        return Slot(parameter, owner, rule, owner.traced.new_state(parameter), fresh=False)
    if not rule.state_names:
        return Slot(parameter, owner, rule, {}, fresh=False)
    state = guard.item(guard.item(vars(owner.optimizer), "state"), parameter)
    if state is None or guard.item(state, rule.state_names[0]) is None:
        with torch.no_grad():
            return Slot(parameter, owner, rule, rule.new_state(parameter, owner.group), fresh=True)
    if isinstance(state.get("step"), Tensor):
        guard.memory(guard.item(state, "step"))
    for index, key in enumerate(rule.state_names):
        tensor = guard.item(state, key) if index else state[key]
        if tensor is None or tensor.layout != torch.strided:
            raise NeedsEager(f"{name} holds no dense {key!r} for a parameter")
        guard.memory(tensor, uses_it=not may_rest)
        found, needed = (tensor.device, tuple(tensor.shape)), (parameter.device, rule.state_shape(parameter))
        if found != needed:
            raise OptimizerStateError(
                f"{name} holds {key!r} on {found[0]} with shape {found[1]}, but its parameter needs it on {needed[0]} "
                f"with shape {needed[1]}. Move or resize the model first and create its optimizers afterwards."
            )
        if tensor.dtype != parameter.dtype:
            raise NeedsEager(f"{name} holds {tensor.dtype} state for a {parameter.dtype} parameter")
    return Slot(parameter, owner, rule, state, fresh=False)
