"""The routes that a training step can take, and the reasons for leaving one."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NoReturn

import torch

from compilepath._compat.compiler import NOT_ONE_GRAPH
from compilepath.compiler.gradients import NoLoss
from compilepath.errors import CompilerFailed, OptimizerStateError
from compilepath.guard import Guard
from compilepath.optim.hooks import has_accumulation_hooks
from compilepath.optim.planner import Decision, UpdatePlan


class Route(Enum):
    """From the fastest down. After them comes the slow route, which serves every step."""

    ONE_GRAPH = auto()  # both passes and every optimizer
    TWO_GRAPHS = auto()  # the forward pass; then compiled autograd's backward pass, with the hooks and optimizers


class Hooks(Enum):
    """What a graph does with the gradient hooks of parameters."""

    ABSENT = auto()  # it holds both passes, and would skip them
    TRACED = auto()  # compiled autograd has put them into it
    CALLED = auto()  # an operator in it runs their Python


class Cause(Enum):
    NEEDS_EAGER = auto()  # no graph can serve, so the slow route comes next
    HOOK = auto()  # the next kind of `Hooks` would serve
    OUTDATED = auto()  # the optimizers have changed, so the same route compiles again
    GRAPH_BREAK = auto()  # Dynamo refuses some hooks in this way, so the next route is worth a try
    COMPILER_FAILED = auto()
    BACKING_OFF = auto()  # one of the last two happened lately


@dataclass(frozen=True)
class Refusal:
    """Why a graph did not run. It has changed nothing, and while `guard` holds it would refuse again."""

    cause: Cause
    reason: str
    guard: Guard | None = None


SWITCHED_OFF = Refusal(Cause.NEEDS_EAGER, "torch.compile is switched off or given another backend")


def refusal_for(plan: UpdatePlan, hooks: Hooks, accumulates: bool) -> Refusal | None:
    """None if a graph that treats hooks in this way can carry out the plan."""
    if plan.obstacles:
        return Refusal(Cause.NEEDS_EAGER, plan.obstacles[0], plan.guard)
    for each in plan.decisions:
        if not needs_hooks_called(each, hooks, plan.guard):
            continue
        if hooks is not Hooks.CALLED:
            return Refusal(Cause.HOOK, "a parameter has a gradient hook", plan.guard)
        if accumulates and has_accumulation_hooks(each.access.parameter):
            reason = "a post-accumulate-grad hook must see gradients accumulate in .grad"
            return Refusal(Cause.NEEDS_EAGER, reason, plan.guard)
    return None


def needs_hooks_called(decision: Decision, hooks: Hooks, guard: Guard) -> bool:
    if not decision.has_hooks:
        return False
    if decision.slot is None:  # autograd runs them when it is given the gradient, and a traced one would run twice
        return hooks is Hooks.TRACED
    after_accumulation = guard.value(has_accumulation_hooks, decision.access.parameter)
    return hooks is not Hooks.TRACED or decision.access.looked_up or after_accumulation


# Dynamo's own code stands between a route and its graph, and would go on to use the graph's results. So a refusal
# passes through that code as an exception, and `attempt` makes it a value again.


class _Refused(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


def refuse(refusal: Refusal) -> NoReturn:
    """For a backend, or for the function that it returned."""
    raise _Refused(refusal)


def attempt(run: Callable[[], Any], subject: str) -> Any | Refusal:
    """Calls a function that must be one graph. `subject` names it in a reason."""
    try:
        return run()
    except _Refused as refused:
        return refused.refusal
    except CompilerFailed as error:
        return Refusal(Cause.COMPILER_FAILED, str(error))
    except NOT_ONE_GRAPH as error:
        first, *lines = (line.strip() for line in str(error).splitlines())
        details = [line for line in lines if line.startswith(("Explanation:", "File "))]
        explanations = [line for line in details if line.startswith("Explanation:")]
        summary = "; ".join([first, *explanations[:1], *[line for line in details if line not in explanations][-1:]])
        return Refusal(Cause.GRAPH_BREAK, f"{subject} does not trace into one graph ({summary})")


def require_tracing() -> None:
    """For a function whose backend adds the training: run as it is, it would train nothing."""
    if not torch.compiler.is_dynamo_compiling():
        refuse(SWITCHED_OFF)


def raising_when_run(build: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """Raised from a backend, these would reach the user as a compiler failure. So the "graph" raises them."""
    try:
        return build()
    except (_Refused, NoLoss, OptimizerStateError) as error:
        failure = error

    def fail(*arguments: Any) -> NoReturn:
        raise failure

    return fail
