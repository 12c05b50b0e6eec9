"""Makes a rule from the `step` of an optimizer that has none of ours.

Before each step, the optimizer's own code runs on a twin with symbolic tensors. That gives each parameter's formula
and this step's numbers for it. What the twin did to counts and other plain values is kept once the step has succeeded.
"""

import contextlib
import operator
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from compilepath import batches
from compilepath.kernels.formula import MAX_STATES, OPERATIONS
from compilepath.optim import twins
from compilepath.optim.rules import Group, Rule, Value
from compilepath.optim.symbolic import Symbolic, Term, Untraceable

_MAX_CHANGES = 4  # of formula. Each costs a compilation.
_changes: "WeakKeyDictionary[Optimizer, int]" = WeakKeyDictionary()

Closure = tuple[()] | tuple[Any]  # the loss, if a closure has already given it


@dataclass(frozen=True)
class TracedRule(Rule):
    """Values are numbered: the parameter, the gradient, the state, then the result of each instruction."""

    names: tuple[str, ...] = ()
    instructions: tuple[tuple[Any, ...], ...] = ()  # an operation and its operands; None takes the next coefficient
    results: tuple[int, ...] = ()
    fills: tuple[float, ...] = field(default=(), compare=False)  # of new state

    counts_steps = False

    @property
    def state_names(self) -> tuple[str, ...]:
        return self.names

    @property
    def is_elementwise(self) -> bool:
        return len(self.names) <= MAX_STATES and all(each[0] in OPERATIONS for each in self.instructions)

    @property
    def may_rest(self) -> bool:
        return False

    def new_state(self, parameter: Tensor, group: Group) -> dict[str, Any]:
        return {name: torch.full_like(parameter.detach(), fill) for name, fill in zip(self.names, self.fills)}

    def coefficients(self, group: Group, step: float) -> tuple[float, ...]:
        """Only their number. `TracedStep` has their values."""
        return (0.0,) * sum(each.count(None) for each in self.instructions)

    def apply(self, parameter: Value, grad: Value, state: list[Value], coefficients: list[Value]) -> list[Value]:
        values, numbers = [parameter, grad, *state], iter(coefficients)
        for operation, *operands in self.instructions:
            values.append(operation(*(next(numbers) if each is None else values[each] for each in operands)))
        return [values[each] for each in self.results]


def steps_parameters_apart(optimizer: Optimizer) -> bool:
    """Whether it is known to keep nothing that one parameter's step passes to another's, as torch's own do."""
    return type(optimizer).__module__.startswith("torch.optim.") and type(optimizer) is not torch.optim.LBFGS


class TracedStep:
    """`trained` has the ids of the parameters that get a gradient. Raises `Untraceable`.

    It is `beside_own_step` in the user's loop, where the optimizer itself steps what is no table.
    """

    def __init__(
        self, optimizer: Optimizer, trained: Collection[int], beside_own_step: bool = False, closure: Closure = ()
    ) -> None:
        self._optimizer, self._trained, self._beside_own_step = optimizer, trained, beside_own_step
        twins.require_own_work(optimizer)
        if _changes.get(optimizer, 0) > _MAX_CHANGES:
            raise Untraceable("its formula keeps changing")
        self.rules = self._trace(closure)

    def holds(self, closure: Closure = ()) -> bool:
        """Works out the coming step. False if that takes other rules."""
        try:
            if self._trace(closure) == self.rules:
                return True
        except Untraceable:
            return False
        _changes[self._optimizer] = _changes.get(self._optimizer, 0) + 1
        return False

    def twin_with_stand_ins(self, tables: Collection[int]) -> Any:
        """For the optimizer's own step, which then meets every parameter in its place. `commit` keeps what that did."""
        self._twin = twins.new_twin(self._optimizer, tables, others="kept")
        return self._twin

    def commit(self) -> None:
        twins.adopt(self._optimizer, self._twin)

    def _trace(self, closure: Closure) -> dict[int, TracedRule]:
        is_part = self._beside_own_step and steps_parameters_apart(self._optimizer)
        twin = self._twin = twins.new_twin(self._optimizer, self._trained, "dropped" if is_part else "replaced")
        stand_ins = [(each, each.grad) for group in twin.param_groups for each in group["params"]]
        losses = list(closure)
        _run_step(twin, **({"closure": lambda: _only(losses)} if closure else {}))
        self.coefficients: dict[int, list[float]] = {}
        rules = {}
        for each, grad in stand_ins:
            rule, numbers = _rule_of(each, twin.state.get(each, {}), self._optimizer.state.get(each.parameter, {}))
            if id(each.parameter) in self._trained:
                rules[id(each.parameter)], self.coefficients[id(each.parameter)] = rule, numbers
            elif rule.instructions or rule.results != (0, *range(2, 2 + len(rule.names))):
                raise Untraceable("it steps parameters that have no gradient")
            if self._beside_own_step and not _has_gradient_as_given(each, grad):
                raise Untraceable("it changes the gradients")
        if rules and not any(rule.instructions for rule in rules.values()):
            raise twins.Delegates("its step leaves the parameters to other code")
        return rules


def calls_closure_first(optimizer: Optimizer) -> bool:
    """Whether its step does so before it changes any parameter or gradient."""
    parameters = {id(each) for group in optimizer.param_groups for each in group["params"]}
    is_first: list[bool] = []

    def closure() -> None:
        is_first.append(
            all(each.term is each.first_term and _has_gradient_as_given(each, grad) for each, grad in given)
        )
        raise Untraceable

    with contextlib.suppress(Untraceable):
        twin = twins.new_twin(optimizer, parameters, "replaced")
        given = [(each, each.grad) for group in twin.param_groups for each in group["params"]]
        _run_step(twin, closure=closure)
    return is_first == [True]


def _run_step(twin: Optimizer, **arguments: Any) -> None:
    try:
        with torch.no_grad(), contextlib.nullcontext() if steps_parameters_apart(twin) else twins.without_effects():
            twin.step(**arguments)
    except Untraceable:
        raise
    except Exception as error:  # if eager raises it too, the user gets it from there
        raise Untraceable(f"it does more than arithmetic ({type(error).__name__}: {error})") from None


def _only(losses: list[Any]) -> Any:
    if not losses:
        raise Untraceable("it calls its closure twice")
    return losses.pop()


def _has_gradient_as_given(parameter: Symbolic, grad: Symbolic | None) -> bool:
    return parameter.grad is grad and (grad is None or grad.term is grad.first_term)


def _rule_of(parameter: Symbolic, state: dict[str, Any], before: dict[str, Any]) -> tuple[TracedRule, list[float]]:
    names = sorted(name for name, each in state.items() if isinstance(each, Symbolic))
    tensors, plain = [state[name] for name in names], [state[name] for name in state.keys() - names]
    if any(not isinstance(each, Tensor) or each.dim() for each in batches.find(plain, (Symbolic,))):
        raise Untraceable("its state has another shape than its parameter")
    is_new = [name not in before for name in names]
    if before.keys() - state.keys() or len({id(each) for each in (parameter, *tensors)}) <= len(tensors):
        raise Untraceable("it drops or shares state")
    if any(is_new) and not all(is_new):
        raise Untraceable("it adds state after its first step")
    places: dict[Any, int] = {"parameter": 0, "grad": 1, **{("state", name): 2 + at for at, name in enumerate(names)}}
    # New state that began as a constant is read like any other, so that the first step has the same formula.
    fresh = [(at, each) for at, each in enumerate(tensors) if is_new[at] and each.fill is not None]
    known = {id(each.first_term): 2 + at for at, each in fresh}
    instructions: list[tuple[Any, ...]] = []
    numbers: list[float] = []

    def place(term: Term) -> int:
        if not term.operands:
            return places[term.operation]
        if id(term) not in known:
            operands = [None if isinstance(each, float) else place(each) for each in term.operands]
            numbers.extend(each for each in term.operands if isinstance(each, float))
            known[id(term)] = len(places) + len(instructions)
            instructions.append((term.operation, *operands))
        return known[id(term)]

    def result(term: Term, own: int) -> int:
        """Another input's old value is copied, as that input may be written first."""
        if place(term) == own or place(term) >= len(places):
            return place(term)
        instructions.append((operator.mul, place(term), None))
        numbers.append(1.0)
        return len(places) + len(instructions) - 1

    results = (result(parameter.term, 0), *(result(each.term, 2 + at) for at, each in enumerate(tensors)))
    fills = tuple(each.fill or 0.0 for each in tensors)
    return TracedRule(False, tuple(names), tuple(instructions), results, fills), numbers
