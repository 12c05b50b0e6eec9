"""Trains tables in a backward pass that the user runs.

Each lookup's backward only hands over its batch and gradient. Tables with an in-backward optimizer that can work
by row are updated once, when the pass ends. All others get a gradient through autograd, as in eager.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar
from weakref import WeakValueDictionary, finalize

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from compilepath._compat import autograd
from compilepath._compat.modules import attached_optimizers
from compilepath.embedding.batch import Call
from compilepath.embedding.ops.lookup import Lookup
from compilepath.embedding.tables import TableSet
from compilepath.errors import warn_slow
from compilepath.interrupts import deferred_interrupts
from compilepath.optim import rows
from compilepath.optim.lazy_gradient import lazy_gradients
from compilepath.optim.planner import Access, Method, Stage, UpdatePlan
from compilepath.optim.user_step import watch_optimizers


class _BackwardPlan(UpdatePlan):
    def __init__(self, called: Sequence[TableSet]) -> None:
        tables = {id(table): table for each in called for table in each.parameters if table.requires_grad}
        super().__init__(Stage.BACKWARD, (), map(Access, tables.values()))
        self.updater = rows.RowUpdater(self.slots_for(Method.ROWS, in_backward=True))
        self.eager_tables = [each.access.parameter for each in self.decisions if each.method is Method.EAGER]


def _plan_for(called: Sequence[TableSet]) -> _BackwardPlan:
    key = (Stage.BACKWARD, *dict.fromkeys(called))
    plan = called[0].plans.get(key)
    if plan is None or not (plan.guard.holds() and plan.updater.schedule.holds()):
        plan = called[0].remember(key, _BackwardPlan(called))
    return plan


@dataclass(eq=False)
class _Received:
    lookup: "TrainedLookup"
    features: Sequence[int]
    call: Call
    node: Node | None  # of the graph that made the lookup
    withheld: frozenset[int] = frozenset()  # ids of the tables that only its unused outputs read
    delivered: frozenset[int] | None = None  # ids of the tables that a link has given this gradient to

    @property
    def tables(self) -> TableSet:
        return self.lookup.tables.select(self.features)

    def reaches(self, table: Tensor) -> bool:
        return id(table) in self.tables.uses and id(table) not in self.withheld


class _Pass:
    """What one backward pass has handed over. The engine's callback keeps it alive, so a failed pass leaves nothing."""

    _running: ClassVar["WeakValueDictionary[int, _Pass]"] = WeakValueDictionary()

    def __init__(self) -> None:
        self.received: list[_Received] = []
        self.keeper = rows.CallKeeper()
        self.accumulating: set[Lookup] = set()  # `torch.autograd.grad` reaches none, and so trains nothing
        self.direct: dict[int, tuple[Tensor, Tensor]] = {}

    @classmethod
    def current(cls) -> "_Pass":
        this = cls._running.get(autograd.current_backward_id())
        if this is None:
            this = cls._running[autograd.current_backward_id()] = cls()
            autograd.after_backward(this._finish)
        return this

    def _finish(self) -> None:
        by_device: dict[torch.device, list[_Received]] = defaultdict(list)
        for each in self.received:
            if each.lookup in self.accumulating:
                by_device[each.tables.device].append(each)
        with torch.no_grad(), deferred_interrupts():
            left = [pair for received in by_device.values() for pair in self._train(received)]
        left += self.direct.values()
        if left:
            torch.autograd.backward([table for table, _ in left], [grad for _, grad in left])

    def _train(self, received: list[_Received]) -> list[tuple[Tensor, Tensor]]:
        """Updates what can be fused. Returns the gradients that autograd must still deliver."""
        called, calls = [each.tables for each in received], [each.call for each in received]
        rows.run_own_updates(called, calls)
        plan = _plan_for(called)
        updater, unfused = plan.updater, plan.eager_tables
        taken = set(self.direct).union(*(each.delivered or () for each in received))
        if taken and not taken.isdisjoint(map(id, updater.tables)):
            unfused = unfused + [table for table in updater.tables if id(table) in taken]
            updater = rows.RowUpdater([slot for slot in updater.slots if id(slot.parameter) not in taken])
        if any(each.withheld for each in received):
            slots = [slot for slot in updater.slots if any(each.reaches(slot.parameter) for each in received)]
            updater = rows.RowUpdater(slots)
        updater.step(called, calls)
        left = []
        for table in unfused:
            owed = [e for e in received if id(table) not in (e.delivered or ()) and e.reaches(table)]
            if owed:
                left.append((table, _gradients([table], owed)[0]))
        return left


def withhold_gradients(node: Node, is_unreached: Callable[[int], bool], takes_none: Callable[[Tensor], bool]) -> None:
    """After a graph's backward node has run. `is_unreached` takes the id of one of the graph's original inputs."""
    this = _Pass.current()
    for each in [each for each in this.received if each.node is node]:
        lookup, tables = each.lookup, each.tables.parameters
        is_idle = is_unreached(id(lookup.handle))
        unreached = (table for table in tables if (is_unreached(id(table)) if lookup.tables_are_inputs else is_idle))
        each.withheld = frozenset(map(id, filter(takes_none, unreached)))
        if (len(each.withheld) == len(tables)) if tables else is_idle:  # none, if the module updates them itself
            this.received.remove(each)


def _gradients(tables: Sequence[Tensor], received: Sequence[_Received]) -> list[Tensor]:
    called, calls = [each.tables for each in received], [each.call for each in received]
    watch_optimizers()
    grads = lazy_gradients(tables, called, calls)
    for index, table in enumerate(tables):
        attached = attached_optimizers(table)
        if all(id(table) in each.sparse for each in called if id(table) in each.uses) or any(
            isinstance(optimizer, torch.optim.SparseAdam) for optimizer in attached
        ):
            grads[index] = rows.sparse_gradient(id(table), table, called, calls)
        elif attached:
            grads[index] = rows.dense_gradients({id(table): table}, called, calls)[0]
    return grads


class _Link(torch.autograd.Function):
    """Makes a lookup's handle depend on tables, so that hooks, DDP and `torch.autograd.grad` reach them."""

    @staticmethod
    def forward(ctx: Any, lookup: "TrainedLookup", handle: Tensor, *tables: Tensor) -> Tensor:
        ctx.lookup, ctx.tables = lookup, tables
        return handle.clone()

    @staticmethod
    @torch.compiler.disable  # compiled autograd would trace it
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        own = [each for each in _Pass.current().received if each.lookup is ctx.lookup and each.delivered is None]
        linked = frozenset(map(id, ctx.tables))
        for each in own:
            each.delivered = linked
        # As in eager, the others get no gradient.
        read = {key for each in own for key in each.tables.uses if key not in each.withheld}
        grads = iter(_gradients([table for table in ctx.tables if id(table) in read], own))
        return None, grad, *(next(grads) if id(table) in read else None for table in ctx.tables)


class TrainedLookup(Lookup):
    tables_are_inputs = False  # whether Dynamo's graph takes the tables themselves, and only a rewrite the handle

    def __init__(self) -> None:
        super().__init__()
        self._warned = False
        self._intercepted: _BackwardPlan | None = None
        self._release: Any = None
        self._looked_up: TableSet | None = None  # as they were in the last forward pass
        with torch.inference_mode(False), torch.enable_grad():
            self._accumulator = get_gradient_edge(self.handle).node

    def linked_handle(self) -> Tensor:
        """The handle to give a graph that autograd will differentiate."""
        self._looked_up, plan = self.tables, _plan_for([self.tables])
        if plan is not self._intercepted:
            self._intercept(plan)
        if not plan.eager_tables:
            return self.handle
        return _Link.apply(self, self.handle, *plan.eager_tables)

    def receive(self, features: Sequence[int], call: Call) -> None:
        self._refresh_for_backward()
        this = _Pass.current()
        kept = this.keeper.keep(self.tables.select(features), call)
        this.received.append(_Received(self, features, kept, autograd.current_node()))
        if self.is_being_trained():
            this.accumulating.add(self)

    def _refresh_for_backward(self) -> None:
        """The ids were checked against the tables of the forward pass, and kernels trust them."""
        self.refresh()
        before = self._looked_up or self.tables
        if before is not self.tables and before.layout != self.tables.layout:
            raise RuntimeError("a table changed its shape between the forward and the backward pass")

    def is_being_trained(self) -> bool:
        """Whether the running backward pass is one that would accumulate into these tables."""
        return autograd.will_accumulate(self._accumulator)

    def _intercept(self, plan: _BackwardPlan) -> None:
        reasons = plan.obstacles + [each.reason for each in plan.decisions if each.owner and each.reason]
        if reasons and not self._warned:
            self._warned = True
            warn_slow(f"tables get dense gradients and their own optimizer's step, because {reasons[0]}.")
        if self._release is not None:
            self._release()
        hooks = [_hold_direct_gradient(table, self._accumulator) for table in plan.updater.tables]
        self._intercepted, self._release = plan, finalize(self, _remove_all, hooks)


def _hold_direct_gradient(table: Tensor, lookup_accumulator: Node) -> tuple[Node, Any]:
    """If the loss also reads a fused table directly, that gradient must join the lookups' in one update."""
    accumulator = get_gradient_edge(table).node

    def hold(grads: tuple[Tensor | None, ...]) -> tuple[None] | None:
        if grads[0] is None or not autograd.will_accumulate(lookup_accumulator):
            return None
        _Pass.current().direct[id(table)] = (table, grads[0])
        return (None,)

    return accumulator, accumulator.register_prehook(hold)


def _remove_all(hooks: list[tuple[Node, Any]]) -> None:
    for _, hook in hooks:
        hook.remove()
