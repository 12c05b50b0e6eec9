"""Makes a rule from the `step` of an optimizer that has none of ours.

Before each step, the optimizer's own code runs on a twin with symbolic tensors. That gives each parameter's formula
and this step's numbers for it. What the twin did to counts and other plain values is kept once the step has succeeded.
"""

import copy
import operator
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from compilepath import batches
from compilepath.kernels.formula import MAX_STATES, OPERATIONS
from compilepath.optim.rules import Group, Rule, Value
from compilepath.optim.symbolic import Symbolic, Term, Untraceable

_MAX_CHANGES = 4  # of formula. Each costs a compilation.
_changes: "WeakKeyDictionary[Optimizer, int]" = WeakKeyDictionary()
_SWAPPED = ("state", "param_groups", "params")


class Delegates(Untraceable):
    """Other code does the optimizer's work, and may need autograd's own backward pass."""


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

    Unless it `is_whole`, the optimizer itself steps the other parameters.
    """

    def __init__(self, optimizer: Optimizer, trained: Collection[int], is_whole: bool) -> None:
        self._optimizer, self._trained, self._is_whole = optimizer, trained, is_whole
        holders = (vars(optimizer), *optimizer.param_groups)
        held = [value for holder in holders for key, value in holder.items() if key not in _SWAPPED]
        found = batches.find(held, (Optimizer, nn.Module), 2)
        if not all(isinstance(each, Tensor) for each in found):
            raise Delegates("it holds a module or another optimizer")
        if any(each.dim() for each in found):
            raise Untraceable("it holds tensors outside its state")
        if _changes.get(optimizer, 0) > _MAX_CHANGES:
            raise Untraceable("its formula keeps changing")
        self.rules = self._trace()

    def holds(self) -> bool:
        """Works out the coming step. False if that takes other rules."""
        try:
            if self._trace() == self.rules:
                return True
        except Untraceable:
            return False
        _changes[self._optimizer] = _changes.get(self._optimizer, 0) + 1
        return False

    def commit(self) -> None:
        optimizer, twin = self._optimizer, self._twin
        for real, own in zip((vars(optimizer), *optimizer.param_groups), (vars(twin), *twin.param_groups)):
            _keep({key: value for key, value in own.items() if key not in (*_SWAPPED, "foreach")}, real)
        for key, state in twin.state.items():
            if isinstance(key, Symbolic):
                plain = {name: value for name, value in state.items() if not isinstance(value, Symbolic)}
                if plain:
                    _keep(plain, optimizer.state[key.parameter])
            else:
                optimizer.state[key] = state

    def _trace(self) -> dict[int, TracedRule]:
        twin = self._twin = self._new_twin()
        stand_ins = [each for group in twin.param_groups for each in group["params"]]
        try:
            with torch.no_grad():
                twin.step()
        except Untraceable:
            raise
        except Exception as error:  # if eager raises it too, the user gets it from there
            raise Untraceable(f"it does more than arithmetic ({type(error).__name__}: {error})") from None
        self.coefficients: dict[int, list[float]] = {}
        rules = {}
        for each in stand_ins:
            rule, numbers = _rule_of(each, twin.state.get(each, {}), self._optimizer.state.get(each.parameter, {}))
            if id(each.parameter) in self._trained:
                rules[id(each.parameter)], self.coefficients[id(each.parameter)] = rule, numbers
            elif rule.instructions or rule.results != (0, *range(2, 2 + len(rule.names))):
                raise Untraceable("it steps parameters that have no gradient")
        if rules and not any(rule.instructions for rule in rules.values()):
            raise Delegates("its step leaves the parameters to other code")
        return rules

    def _new_twin(self) -> Any:
        optimizer = self._optimizer
        twin: Any = object.__new__(type(optimizer))
        vars(twin).update(
            _copied(vars(optimizer), skipped=(*_SWAPPED, "step")), state=defaultdict(dict), param_groups=[]
        )
        twin.state.update(_copied({key: each for key, each in optimizer.state.items() if isinstance(key, str)}))
        states = [state for key, state in optimizer.state.items() if isinstance(key, Tensor)]
        wide = {name for state in states for name, each in state.items() if isinstance(each, Tensor) and each.dim()}
        for group in optimizer.param_groups:
            parameters = (each for each in group["params"] if self._is_whole or id(each) in self._trained)
            stand_ins = [Symbolic(parameter, Term("parameter")) for parameter in parameters]
            one_by_one = {"foreach": False} if "foreach" in group else {}
            twin.param_groups.append(_copied(group, skipped=("params",)) | one_by_one | {"params": stand_ins})
            for each in stand_ins:
                parameter = each.parameter
                each.grad = Symbolic(parameter, Term("grad")) if id(parameter) in self._trained else None
                if state := optimizer.state.get(parameter):
                    symbolic = {name: Symbolic(parameter, Term(("state", name))) for name in wide & state.keys()}
                    if any(getattr(state[name], "shape", None) != parameter.shape for name in symbolic):
                        raise Untraceable("its state has another shape than its parameter")
                    twin.state[each] = _copied(state, skipped=wide) | symbolic
        return twin


def _copied(values: dict[Any, Any], skipped: Collection[str] = ()) -> dict[Any, Any]:
    kept = ((key, each) for key, each in values.items() if key not in skipped)
    return {
        key: each.clone() if isinstance(each, Tensor) else copy.copy(each) if type(each) in (list, dict) else each
        for key, each in kept
    }


def _keep(values: dict[Any, Any], real: dict[Any, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, Tensor) and isinstance(real.get(key), Tensor):
            real[key].copy_(value)  # others may hold it
        else:
            real[key] = value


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
