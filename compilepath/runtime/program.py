"""A whole training step, compiled."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import fx

from compilepath._compat import compiler
from compilepath._compat.autograd import below_autograd, calling_directly, is_random
from compilepath.compiler.bounds_checks import hoist_bounds_checks, run_bounds_checks
from compilepath.compiler.capacities import NotReplayable, Roles, find_roles
from compilepath.compiler.gradients import Gradients, NoLoss, trace_gradients
from compilepath.compiler.rewrites import with_rewrites
from compilepath.compiler.settings import Settings
from compilepath.compiler.updates import append_updates
from compilepath.embedding import error_flags
from compilepath.errors import InvalidBatchError, OptimizerStateError, log, warn_slow
from compilepath.guard import Guard
from compilepath.optim.slots import NeedsEager
from compilepath.runtime.cuda_graphs import has_graphs
from compilepath.runtime.pending_checks import AwaitedReports
from compilepath.runtime.replay import Replayer
from compilepath.runtime.updater import Hooks, Plan, Training, UnservedHook

SWITCHED_OFF = "torch.compile is switched off or given another backend"


class Declined(Exception):
    """The graph did not run and changed nothing. Until `guard` sees a change, it would decline again."""

    def __init__(self, reason: str, guard: Guard | None, for_hook: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.guard, self.for_hook = reason, guard, for_hook


class Outdated(Exception):
    """The graph did not run: the optimizers have changed in a way that needs another one."""


def require_tracing() -> None:
    """For a function whose backend adds the training: run as it is, it would train nothing."""
    if not torch.compiler.is_dynamo_compiling():
        raise Declined(SWITCHED_OFF, None)


def raising_when_run(build: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """Raised from a backend, these would reach the user as a compiler failure. So the "graph" raises them."""
    try:
        return build()
    except (Declined, NoLoss, OptimizerStateError) as error:
        failure = error

    def fail(*arguments: Any) -> NoReturn:
        raise failure

    return fail


class StepBackend:
    def __init__(self, settings: Settings, training: Training) -> None:
        self._settings, self._training = settings, training
        self.compilepath_kernels = settings.kernels

    def __call__(self, forward: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return raising_when_run(lambda: with_rewrites(forward, inputs, self._settings, self._compile))

    def _compile(self, forward: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        gradients = trace_gradients(forward, inputs, 1 / self._training.accumulation.steps)
        program = Program(gradients, inputs, self._settings, self._training, forward=forward)
        return lambda *inputs: program.run(inputs, inputs, [])


class Program:
    """`inputs` are the forward graph's. `forward` is that graph, unless `gradients` has the backward pass alone."""

    def __init__(
        self,
        gradients: Gradients,
        inputs: Sequence[Any],
        settings: Settings,
        training: Training,
        forward: fx.GraphModule | None = None,
        hooks: Hooks = Hooks.ABSENT,
    ) -> None:
        self._hooks = hooks
        self._training = training
        self._differentiated = list(gradients.grads)
        self._lookups: list[Any] = [(position, node.args[7]) for position, node in gradients.lookups]
        self._outputs = len(gradients.outputs)
        self._draws_random = any(is_random(node.target) for node in gradients.graph.graph.nodes)
        training.pending_checks.settle(wait=True)  # the steps in flight may have counted other parameters
        plan = self._plan = self._new_plan(inputs)
        if any(grad.meta["val"].layout != torch.strided for grad in gradients.grads.values()):
            raise Declined("a parameter has a sparse gradient", Guard())
        if plan.dense_table_bytes:
            log.warning(
                "compilepath: %.1f MB of tables get a dense gradient every step. Rows are updated in place only for "
                "tables that the loss does not read directly, under plain SGD, Adagrad, row-wise Adagrad or "
                "SparseAdam.",
                plan.dense_table_bytes / 1e6,
            )
        self._bounds_checks = hoist_bounds_checks(gradients.graph.graph) if settings.replays and forward else []
        roles = self._find_roles(forward, inputs, gradients) if settings.replays else None
        append_updates(gradients, plan, training, roles)
        added = [
            plan.handle,
            plan.prepare(),
            *plan.extra_inputs,
            *([Replayer.new_counts(roles, plan.device)] if roles else []),
        ]
        with torch.no_grad(), compiler.autocast_off():
            fakes = [*gradients.fakes, *map(compiler.fake_like, added)]
            self._compiled = settings.compile_step(gradients.graph, fakes)
        if roles:
            awaited = training.accumulation.steps > 1
            self._compiled = Replayer(self._compiled, roles, training.recorder, plan.device, awaited)

    def _find_roles(self, forward: fx.GraphModule | None, inputs: Sequence[Any], gradients: Gradients) -> Roles | None:
        try:
            if forward is None:
                raise NotReplayable("the model has backward hooks")
            trained = {
                each.position for each in self._plan.structure.updates if each.rule and each.position is not None
            }
            stationary = compiler.stationary_inputs(forward, inputs) | trained
            return find_roles(gradients, inputs, stationary, self._plan.device)
        except NotReplayable as obstacle:
            if has_graphs(self._plan.device):
                warn_slow(f"the step runs without a CUDA graph, because {obstacle}.", always=True)
            return None

    def _new_plan(self, inputs: Sequence[Any]) -> Plan:
        guard = Guard()
        try:
            return Plan(self._training, inputs, self._differentiated, self._lookups, guard, self._hooks)
        except NeedsEager as obstacle:
            raise Declined(str(obstacle), guard, isinstance(obstacle, UnservedHook)) from None

    def _current_plan(self, inputs: Sequence[Any]) -> Plan:
        pending_checks = self._training.pending_checks
        if not self._plan.holds(inputs):
            pending_checks.settle(wait=True)
            plan = self._new_plan(inputs)
            if isinstance(self._compiled, Replayer):
                self._compiled.forget()
            if plan.structure != self._plan.structure:
                raise Outdated
            self._plan = plan
        if pending_checks.owner is not self._plan:
            pending_checks.settle(wait=True)  # the steps in flight counted other parameters
            pending_checks.owner = self._plan
            self._plan.holds(inputs)
        return self._plan

    def _take_back(self, plan: Plan) -> None:
        """For a step that the device has refused."""
        plan.commit(-1)
        if self._training.sharded is not None:
            refusal = InvalidBatchError("its device refused a batch after the other ranks had trained on it")
            self._training.sharded.note_failure(refusal)

    def run(self, inputs: Sequence[Any], arguments: Sequence[Any], reports: list[error_flags.Report]) -> Sequence[Any]:
        """`arguments` are for the graph of gradients. `reports` has those of a forward pass that ran apart."""
        plan = self._current_plan(inputs)
        if not plan.continues_window():
            raise Declined("the batches of one accumulation window train different parameters", None)
        if self._bounds_checks:
            arguments = run_bounds_checks(self._bounds_checks, arguments)
        random_state = torch.get_rng_state() if self._draws_random else None
        direct = calling_directly(not isinstance(self._compiled, Replayer))
        if plan.awaits_checks:
            reports = AwaitedReports(reports)
        try:
            with torch.no_grad(), compiler.autocast_off(), below_autograd(), direct, error_flags.collecting(reports):
                results = self._compiled(*arguments, plan.handle, plan.prepare(), *plan.extra_inputs)
            if isinstance(reports, AwaitedReports):
                reports.raise_problem()
                reports = []
        except InvalidBatchError:
            plan.abandon()
            if random_state is not None:
                torch.set_rng_state(random_state)
            raise
        plan.commit()
        if reports:
            self._training.pending_checks.add(reports, functools.partial(self._take_back, plan))
        if plan.unowned:
            tensors = [inputs[each] if isinstance(each, int) else each for each in plan.unowned]
            torch.autograd.backward(tensors, results[self._outputs : self._outputs + len(tensors)])
        return results[: self._outputs]
