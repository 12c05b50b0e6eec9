"""A whole training step, compiled."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import fx

from compilepath._compat import compiler
from compilepath._compat.autograd import is_random
from compilepath._compat.watch import Watch
from compilepath.errors import InvalidBatchError, OptimizerStateError, log
from compilepath.graph.gradients import NoLoss, trace_gradients
from compilepath.graph.plan import Plan, Training
from compilepath.graph.settings import Settings
from compilepath.graph.updates import append_updates
from compilepath.optim.slots import NeedsEager


class Declined(Exception):
    """The graph did not run and changed nothing. Until `watch` sees a change, it would decline again."""

    def __init__(self, reason: str, watch: Watch | None) -> None:
        self.reason, self.watch = reason, watch


class Outdated(Exception):
    """The graph did not run: the optimizers have changed in a way that needs another one."""


class StepBackend:
    def __init__(self, settings: Settings, training: Training) -> None:
        self._settings, self._training = settings, training
        self.compilepath_kernels = settings.kernels

    def __call__(self, forward: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        # Raised from here, these would reach the user as a compiler failure. So the "graph" raises them.
        try:
            return Program(forward, inputs, self._settings, self._training)
        except (Declined, NoLoss, OptimizerStateError) as error:
            failure = error

        def fail(*arguments: Any) -> NoReturn:
            raise failure

        return fail


class Program:
    def __init__(self, forward: fx.GraphModule, inputs: Sequence[Any], settings: Settings, training: Training) -> None:
        gradients = trace_gradients(forward, inputs, 1 / training.accumulation.steps)
        self._training = training
        self._differentiated = list(gradients.grads)
        self._handles = [position for position, _ in gradients.lookups]
        self._outputs = len(gradients.outputs)
        self._draws_random = any(is_random(node.target) for node in gradients.graph.graph.nodes)
        plan = self._plan = self._new_plan(inputs)
        if any(grad.meta["val"].layout != torch.strided for grad in gradients.grads.values()):
            raise Declined("a parameter has a sparse gradient", Watch())
        if plan.dense_table_bytes:
            log.warning(
                "compilepath: %.1f MB of tables get a dense gradient every step. Rows are updated in place only for "
                "tables that the loss does not read directly, under plain SGD, Adagrad, row-wise Adagrad or SparseAdam.",
                plan.dense_table_bytes / 1e6,
            )
        append_updates(gradients, plan.structure, training)
        added = map(compiler.fake_like, [plan.handle, plan.coefficients(), *plan.extra_inputs])
        with torch.no_grad(), compiler.autocast_off():
            self._compiled = settings.compile(gradients.graph, [*gradients.fakes, *added])

    def _new_plan(self, inputs: Sequence[Any]) -> Plan:
        watch = Watch()
        try:
            return Plan(self._training, inputs, self._differentiated, self._handles, watch)
        except NeedsEager as obstacle:
            raise Declined(str(obstacle), watch) from None

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        plan = self._plan
        if not plan.holds(inputs):
            plan = self._new_plan(inputs)
            if plan.structure != self._plan.structure:
                raise Outdated
            self._plan = plan
        if not plan.continues_window():
            raise Declined("the batches of one accumulation window train different parameters", None)
        random_state = torch.get_rng_state() if self._draws_random else None
        try:
            with torch.no_grad(), compiler.autocast_off():
                results = self._compiled(*inputs, plan.handle, plan.coefficients(), *plan.extra_inputs)
        except InvalidBatchError:
            if random_state is not None:
                torch.set_rng_state(random_state)
            raise
        plan.commit()
        if plan.unowned:
            tensors = [inputs[each] if isinstance(each, int) else each for each in plan.unowned]
            torch.autograd.backward(tensors, results[self._outputs :])
        return results[: self._outputs]
