"""The plan for one `optimizer.step()` that the user calls: which tables it leaves to our kernels."""

from collections import defaultdict
from collections.abc import Sequence
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer

from compilepath.optim import slots
from compilepath.optim.lazy_gradient import Contents, still_fits
from compilepath.optim.planner import Access, Method, Stage, UpdatePlan
from compilepath.optim.rows import RowUpdater
from compilepath.optim.rules import RULES
from compilepath.optim.symbolic import Untraceable
from compilepath.optim.traced import Closure, TracedStep, steps_parameters_apart

Held = list[tuple[Tensor, Contents]]  # tables, each with its lazy gradient

_explained: "WeakSet[Optimizer]" = WeakSet()


def is_torchs(optimizer: Optimizer) -> bool:
    """Then its step may run on some parameters without the others."""
    return type(optimizer) in RULES or steps_parameters_apart(optimizer)


class StepPlan(UpdatePlan):
    """Each of the `groups` came from the same lookups. `others` are traced with them, and stepped by the optimizer."""

    def __init__(self, optimizer: Optimizer, groups: list[Held], others: Sequence[Tensor], closure: Closure) -> None:
        self._closure = closure
        accesses = [_access(*each) for group in groups for each in group]
        accesses += [Access(each, looked_up=False, needs_gradient="it has a dense gradient") for each in others]
        super().__init__(Stage.OPTIMIZER, [optimizer], accesses)
        self._closure = ()  # the plan outlives this step's loss
        found = {id(slot.parameter): slot for slot in self.slots_for(Method.ROWS, in_backward=False)}
        self.by_row = set(found)
        self._updaters = [RowUpdater([found[id(each)] for each, _ in group if id(each) in found]) for group in groups]
        for slot in found.values():
            self.guard.memory(slot.parameter)
        self.trace = next((each for each in self.traced if found and isinstance(each, TracedStep)), None)
        if len(found) < sum(map(len, groups)) and optimizer not in _explained:
            _explained.add(optimizer)
            self.log_dense_gradients(lambda access: access.looked_up)

    def _trace(self, optimizer: Optimizer) -> TracedStep:
        try:
            return TracedStep(optimizer, self._trained, beside_own_step=True, closure=self._closure)
        except Untraceable as cause:
            raise slots.NeedsEager(slots.why_untraced(optimizer, cause)) from None

    def holds(self, closure: Closure) -> bool:
        return (
            self.guard.holds()
            and (self.trace is None or self.trace.holds(closure))
            and all(each.schedule.holds() for each in self._updaters)
        )

    def step(self, groups: list[Held]) -> None:
        for updater, group in zip(self._updaters, groups):
            penalties = {id(table): each.penalty for table, each in group if each.penalty}
            updater.step(group[0][1].called, group[0][1].calls, penalties)
        if self.trace is not None:
            self.trace.commit()


def _access(table: Tensor, gradient: Contents) -> Access:
    changed = "" if still_fits(table, gradient.like) else "a table changed its shape, type or device after backward"
    return Access(table, needs_gradient=changed, penalised=gradient.penalty is not None)


def by_lookups(held: Held) -> list[Held]:
    groups: dict[tuple[int, ...], Held] = defaultdict(list)
    for table, contents in held:
        groups[tuple(map(id, contents.calls))].append((table, contents))
    return list(groups.values())


def plan_for(optimizer: Optimizer, groups: list[Held], closure: Closure) -> StepPlan:
    others = []
    if not is_torchs(optimizer):
        tables = {id(table) for group in groups for table, _ in group}
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        others = [each for each in parameters if each.grad is not None and id(each) not in tables]
    members = (tuple((id(table), each.penalty is None) for table, each in group) for group in groups)
    # Kept with the tables, because a plan refers to its optimizer and so could not be keyed by it weakly.
    home, key = groups[0][0][1].called[0].origin(), (Stage.OPTIMIZER, id(optimizer), *members, *map(id, others))
    plan = home.plans.get(key) if home else None
    if plan is None or not plan.holds(closure):
        plan = StepPlan(optimizer, groups, others, closure)
        if home:
            home.remember(key, plan)
    return plan
