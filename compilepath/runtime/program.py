"""Runs one compiled training step, and checks first that the model and its optimizers still fit it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from compilepath._compat import compiler
from compilepath._compat.autograd import below_autograd, calling_directly, is_random
from compilepath.compiler.bounds_checks import run_bounds_checks
from compilepath.compiler.gradients import Gradients
from compilepath.compiler.nodes import arguments_of
from compilepath.compiler.routes import Cause, Hooks, Refusal, refusal_for, refuse
from compilepath.compiler.step import compile_with_updates
from compilepath.embedding import error_flags
from compilepath.errors import InvalidBatchError, log, warn_slow
from compilepath.guard import Guard
from compilepath.kernels.library import owner_of
from compilepath.optim.planner import Stage, UpdatePlan, accesses_in_graph, plain_tables
from compilepath.runtime.cuda_graphs import has_graphs
from compilepath.runtime.pending_checks import AwaitedReports
from compilepath.runtime.replay import Replayer
from compilepath.runtime.training import Training
from compilepath.runtime.updater import Updater


class Program:
    """`inputs` are the forward graph's. `forward` is that graph, unless `gradients` has the backward pass alone."""

    def __init__(
        self,
        gradients: Gradients,
        forward: fx.GraphModule | None,
        inputs: Sequence[Any],
        training: Training,
        hooks: Hooks,
    ) -> None:
        self._training, self._hooks = training, hooks
        self._differentiated, self._outputs = list(gradients.grads), len(gradients.outputs)
        self._lookups = [(position, arguments_of(node)["features"]) for position, node in gradients.lookups]
        self._penalties = [(position, arguments_of(node)["table"]) for position, node in gradients.penalties()]
        self._draws_random = any(is_random(node.target) for node in gradients.graph.graph.nodes)
        training.pending_checks.settle(wait=True)  # the steps in flight may have counted other parameters
        updater = self._updater = self._plan(inputs)
        if any(grad.meta["val"].layout != torch.strided for grad in gradients.grads.values()):
            refuse(Refusal(Cause.NEEDS_EAGER, "a parameter has a sparse gradient", Guard()))
        self._log_dense_gradients([inputs[position] for position, indexed in gradients.trainable.items() if indexed])
        for reason in updater.plan.steps_after:
            log.warning("compilepath: an optimizer runs its own code after the graph, because %s.", reason)

        average = functools.partial(training.sharded.average, updater.dense_parameters) if training.sharded else None
        step = compile_with_updates(
            gradients, forward, inputs, updater.spec, updater.inputs(), average, training.settings
        )
        self._bounds_checks, self._compiled, device = step.bounds_checks, step.run, updater.spec.device
        if step.roles:
            self._compiled = Replayer(step.run, step.roles, training.recorder, device, updater.spec.accumulates)
        elif step.replay_obstacle and has_graphs(device):
            warn_slow(f"the step runs without a CUDA graph, because {step.replay_obstacle}.", always=True)

    def run(self, inputs: Sequence[Any], arguments: Sequence[Any], reports: list[error_flags.Report]) -> Sequence[Any]:
        """`arguments` are for the graph of gradients. `reports` has those of a forward pass that ran apart."""
        updater = self._current_updater(inputs)
        if not updater.continues_window():
            refuse(Refusal(Cause.NEEDS_EAGER, "the batches of one accumulation window train different parameters"))
        if self._bounds_checks:
            arguments = run_bounds_checks(self._bounds_checks, arguments)
        random_state = torch.get_rng_state() if self._draws_random else None
        direct = calling_directly(not isinstance(self._compiled, Replayer))
        if updater.awaits_checks:
            reports = AwaitedReports(reports)
        try:
            with torch.no_grad(), compiler.autocast_off(), below_autograd(), direct, error_flags.collecting(reports):
                results = self._compiled(*arguments, *updater.inputs())
            if isinstance(reports, AwaitedReports):
                reports.raise_problem()
                reports = []
        except InvalidBatchError:
            self._training.accumulation.drop_uncounted()
            if random_state is not None:
                torch.set_rng_state(random_state)
            raise
        accumulation, scaling, overflowed = self._training.accumulation, self._training.scaling, False
        if updater.spec.takes_norm and accumulation.is_last:
            accumulation.grad_norm = results[-1]
            overflowed = scaling is not None and not scaling.update(results[-1])
        updater.commit(1, overflowed)
        if reports:
            self._training.pending_checks.add(reports, functools.partial(self._take_back, updater))
        if updater.unowned:
            tensors = [inputs[each] if isinstance(each, int) else each for each in updater.unowned]
            torch.autograd.backward(tensors, results[self._outputs : self._outputs + len(tensors)])
        return results[: self._outputs]

    def _current_updater(self, inputs: Sequence[Any]) -> Updater:
        checks = self._training.pending_checks
        if not self._updater.holds(inputs):
            checks.settle(wait=True)
            updater = self._plan(inputs)
            if isinstance(self._compiled, Replayer):
                self._compiled.forget()
            if updater.spec != self._updater.spec:
                refuse(Refusal(Cause.OUTDATED, "the optimizers have changed"))
            self._updater = updater
        if checks.owner is not self._updater:
            checks.settle(wait=True)  # the steps in flight counted other parameters
            checks.owner = self._updater
            self._updater.holds(inputs)
        return self._updater

    def _plan(self, inputs: Sequence[Any]) -> Updater:
        training = self._training
        called = [owner_of(inputs[position]).tables.select(features) for position, features in self._lookups]
        differentiated = [inputs[position] for position in self._differentiated]
        penalised = [owner_of(inputs[position]).tables.weights[table] for position, table in self._penalties]
        if not set(map(id, penalised)) <= {key for each in called for key in each.uses}:
            refuse(Refusal(Cause.NEEDS_EAGER, "a table is looked up, but only a penalty gives it a gradient", Guard()))
        accesses = accesses_in_graph(called, differentiated, inputs, training.is_replicated, penalised)
        plan = UpdatePlan(Stage.GRAPH, training.optimizers, accesses)
        if refusal := refusal_for(plan, self._hooks, training.accumulation.steps > 1):
            refuse(refusal)
        updater = Updater(plan, called, penalised, inputs, training, self._hooks)
        if obstacle := updater.obstacle(inputs):
            refuse(Refusal(Cause.NEEDS_EAGER, obstacle, plan.guard))
        return updater

    def _log_dense_gradients(self, indexed: list[Tensor]) -> None:
        tables, is_replicated = plain_tables(self._training.model, indexed), self._training.is_replicated
        self._updater.plan.log_dense_gradients(
            lambda access: (access.looked_up or id(access.parameter) in tables) and not is_replicated(access.parameter)
        )

    def _take_back(self, updater: Updater) -> None:
        """For a step that the device has refused."""
        updater.commit(-1)
        if self._training.sharded is not None:
            refusal = InvalidBatchError("its device refused a batch after the other ranks had trained on it")
            self._training.sharded.note_failure(refusal)
