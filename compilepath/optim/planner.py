"""Decides how each parameter is updated, and why. Steps, the user's own loop, the log and `explain` all ask here."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from compilepath._compat.modules import attached_hooks, attached_optimizers
from compilepath.embedding.tables import TableSet
from compilepath.errors import in_bytes, log
from compilepath.guard import Guard
from compilepath.optim import rows, slots
from compilepath.optim.own_step import OwnStep
from compilepath.optim.rules import Rule
from compilepath.optim.symbolic import Untraceable
from compilepath.optim.traced import TracedStep
from compilepath.optim.twins import Delegates
from compilepath.optim.wrappers import Wrappers

BY_ROW = "SGD, Adagrad, row-wise Adagrad, Adam, AdamW, RMSprop and SparseAdam go by row"
NO_OPTIMIZER = "no optimizer has it"
SHARED_MEMORY = "a table shares its memory with another tensor"


class Stage(Enum):
    """Where the updates happen."""

    GRAPH = auto()  # in a compiled step: every optimizer
    BACKWARD = auto()  # in the user's `backward()`: in-backward optimizers
    OPTIMIZER = auto()  # in the user's `optimizer.step()`


class Method(Enum):
    ROWS = auto()  # a kernel changes the rows that move, in place
    DENSE = auto()  # the graph applies a rule to the whole gradient
    EAGER = auto()  # autograd delivers the gradient, and any optimizer runs its own code


class Access(NamedTuple):
    """How a model reaches one trainable tensor."""

    parameter: Tensor
    looked_up: bool = True  # by our kernels
    needs_gradient: str = ""  # why the whole gradient must exist, whatever the optimizer
    sparse: bool = False  # eager's gradient is
    penalised: bool = False  # the loss holds the sum of its squares


@dataclass
class Decision:
    access: Access
    reason: str  # why the method is not `ROWS`
    method: Method = Method.EAGER
    owner: slots.Owner | None = None
    rule: Rule | None = None
    slot: slots.Slot | None = None  # unless the method is `EAGER`
    has_hooks: bool = False


def accesses_in_graph(
    called: Sequence[TableSet],
    differentiated: Iterable[Tensor],
    inputs: Iterable[object],
    is_replicated: Callable[[Tensor], bool] = lambda parameter: False,
    penalised: Iterable[Tensor] = (),
) -> list[Access]:
    """For a graph that looks up `called`, and whose own operators give gradients to `differentiated`."""
    tables = {id(table): table for each in called for table in each.parameters if table.requires_grad}
    sparse, read = {key for each in called for key in each.sparse}, set(map(id, inputs))
    accesses, with_penalty = [], set(map(id, penalised))
    for key, parameter in ({id(each): each for each in differentiated} | tables).items():
        if key not in tables:
            reason = "the model reads it directly, or in a way that no kernel of ours serves"
        elif key in read:  # only a write by the graph itself is kept in order with that read
            reason = "the model also reads it directly"
        else:
            reason = "other ranks hold copies of it" if is_replicated(parameter) else ""
        accesses.append(Access(parameter, key in tables, reason, key in sparse, key in with_penalty))
    return accesses


def plain_tables(model: object, indexed: Iterable[Tensor]) -> dict[int, Tensor]:
    """By id: the weights of `torch.nn`'s tables, and the tensors whose rows torch's own operators look up."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    plain = [module for module in modules if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    weights = [weight for module in plain for name, weight in module.named_parameters() if name == "weight"]
    return {id(table): table for table in (*weights, *indexed)}


class UpdatePlan:
    """A decision for each access. It stands while `guard` holds and no optimizer's options call for another rule."""

    def __init__(self, stage: Stage, optimizers: Sequence[Optimizer], accesses: Iterable[Access]) -> None:
        self.guard, self._stage = Guard(), stage
        self.owners: dict[int, slots.Owner] = {}  # by the id of each parameter of `optimizers`
        self.obstacles: list[str] = []  # what only autograd's or the optimizers' own code can do
        self._refused: dict[int, str] = {}
        self._has_step_hooks = slots.has_global_hooks(self.guard)
        accesses = list(accesses)
        self._trained = {id(each.parameter) for each in accesses if not attached_optimizers(each.parameter)}
        for optimizer in optimizers:
            self._read(optimizer)
        self.traced = list(dict.fromkeys(each.traced for each in self.owners.values() if each.traced))
        self.decisions = [self._decide(access) for access in accesses]
        by_row = [each for each in self.decisions if each.method is Method.ROWS]
        if rows.overlap([each.access.parameter for each in by_row]):
            for each in by_row:
                self._refuse(each, SHARED_MEMORY)
        by_rows, dense = (self.slots_for(method, in_backward=False) for method in (Method.ROWS, Method.DENSE))
        self.wrappers = Wrappers(optimizers, [slot.parameter for slot in (*by_rows, *dense)], bool(by_rows), self.guard)
        self.obstacles += filter(None, [self.wrappers.obstacle])

    def slots_for(self, method: Method, in_backward: bool) -> list[slots.Slot]:
        found = (each.slot for each in self.decisions if each.method is method)
        return [slot for slot in found if slot and slot.owner.in_backward == in_backward]

    @property
    def steps_after(self) -> list[str]:
        """For each optimizer that steps after the graph, why."""
        return [each.reason for each in self.traced if isinstance(each, OwnStep)]

    def log_dense_gradients(self, is_table: Callable[[Access], bool]) -> None:
        dense = [each for each in self.decisions if each.method is not Method.ROWS and is_table(each.access)]
        if dense:
            size = in_bytes(sum(each.access.parameter.nbytes for each in dense))
            reasons = "; and ".join(dict.fromkeys(each.reason for each in dense))
            log.warning("compilepath: %s of tables get a dense gradient every step, because %s.", size, reasons)

    def _read(self, optimizer: Optimizer) -> None:
        try:
            self._require_no_step_hooks()
            slots.read_owners(optimizer, self.guard, self.owners, self._trace)
        except slots.NeedsEager as obstacle:
            self.obstacles.append(str(obstacle))
            for group in getattr(optimizer, "param_groups", ()):
                self._refused.update(dict.fromkeys(map(id, group["params"]), str(obstacle)))

    def _trace(self, optimizer: Optimizer) -> TracedStep | OwnStep:
        try:
            return TracedStep(optimizer, self._trained)
        except Delegates as cause:
            raise slots.NeedsEager(slots.why_untraced(optimizer, cause)) from None
        except Untraceable as cause:
            return OwnStep(optimizer, self._trained, slots.why_untraced(optimizer, cause))

    def _decide(self, access: Access) -> Decision:
        decision = Decision(access, access.needs_gradient or NO_OPTIMIZER)
        try:
            decision.owner = self._owner_of(access.parameter)
            if self._stage is Stage.GRAPH or (self._stage is Stage.BACKWARD and decision.owner):
                decision.has_hooks = self.guard.gradient_hooks(access.parameter)
            if decision.owner is not None:
                self._choose_method(decision, decision.owner)
        except slots.NeedsEager as obstacle:
            self._refuse(decision, str(obstacle))
        if self._stage is Stage.GRAPH and access.sparse and decision.method is not Method.ROWS:
            self.obstacles.append("a sparse=True table has an update that needs its sparse gradient")
        return decision

    def _owner_of(self, parameter: Tensor) -> slots.Owner | None:
        if not parameter.is_leaf and type(parameter) not in slots.VIEWS:
            raise slots.NeedsEager("the batch holds a tensor that was computed from trainable ones")
        attached = None if self._stage is Stage.OPTIMIZER else slots.attached_owner(parameter, self.guard)
        if attached is None:
            if id(parameter) in self._refused:
                raise slots.NeedsEager(self._refused[id(parameter)])
            return self.owners.get(id(parameter))
        if self._stage is Stage.BACKWARD and not self._steps_in_backward(parameter):
            return None
        self._require_no_step_hooks()
        return attached

    def _steps_in_backward(self, parameter: Tensor) -> bool:
        """Not under `DistributedDataParallel`. And a `.grad` that is there must be added to, this once."""
        return bool(self.guard.size(attached_hooks(parameter))) and not self.guard.value(_has_gradient, parameter)

    def _choose_method(self, decision: Decision, owner: slots.Owner) -> None:
        name, rule = type(owner.optimizer).__name__, owner.rule(decision.access.parameter)
        if rule is None:
            raise slots.NeedsEager(f"{name} has options that do not run in a graph")
        decision.rule, decision.reason = rule, decision.access.needs_gradient
        if isinstance(owner.traced, OwnStep):
            decision.reason = owner.traced.reason
        if decision.has_hooks and not decision.reason:
            decision.reason = "a parameter has a gradient hook"
        access = decision.access
        swept = rule.row_action is None or access.penalised
        if swept and not decision.reason and not (rule.is_elementwise and _is_one_table(access)):
            cause = "the penalty on it" if access.penalised else owner
            decision.reason = (
                f"{cause} moves rows that the batch did not touch, and no sweep serves this table under {name}"
            )
        if decision.reason and self._stage is not Stage.GRAPH:
            return
        swept = swept and not decision.reason
        may_rest = swept and rule.may_rest and not access.penalised
        slot = slots.read_slot(access.parameter, owner, rule, self.guard, may_rest)
        slot.swept, slot.may_rest = swept, may_rest
        if decision.reason and not rule.has_dense_form:
            raise slots.NeedsEager(f"{name} would get a dense gradient")
        if not decision.reason and not all(tensor.is_contiguous() for tensor in slot.tensors):
            raise slots.NeedsEager("a table's optimizer state is not contiguous")
        decision.method, decision.slot = Method.DENSE if decision.reason else Method.ROWS, slot

    def _require_no_step_hooks(self) -> None:
        if self._has_step_hooks:
            raise slots.NeedsEager("a global optimizer step hook is registered")

    def _refuse(self, decision: Decision, obstacle: str) -> None:
        decision.method, decision.slot, decision.reason = Method.EAGER, None, obstacle
        self.obstacles.append(obstacle)


def _is_one_table(access: Access) -> bool:
    """With a dense gradient in eager. A flat parameter holds several, of which the batch may read only some."""
    return access.parameter.dim() == 2 and not access.sparse and type(access.parameter) not in slots.VIEWS


def _has_gradient(parameter: Tensor) -> bool:
    return parameter.grad is not None
