"""Turns a graph of gradients into a compiled training step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from compilepath._compat import compiler
from compilepath.compiler import progress
from compilepath.compiler.bounds_checks import BoundsCheck, hoist_bounds_checks
from compilepath.compiler.capacities import NotReplayable, Roles, find_roles
from compilepath.compiler.gradients import Gradients
from compilepath.compiler.settings import Settings
from compilepath.compiler.updates import Average, UpdateSpec, append_updates


class CompiledStep(NamedTuple):
    """`run` takes the inputs of the graph of gradients, then the updates', then the true counts if it has `roles`."""

    run: Callable[..., Sequence[Any]]
    bounds_checks: list[BoundsCheck]  # to run ahead of it
    roles: Roles | None  # if it is to be replayed
    replay_obstacle: str


def compile_with_updates(
    gradients: Gradients,
    forward: fx.GraphModule | None,
    inputs: Sequence[Any],
    spec: UpdateSpec,
    update_inputs: Sequence[Tensor],
    average: Average | None,
    settings: Settings,
) -> CompiledStep:
    """`inputs` are the forward graph's. `forward` is that graph, unless `gradients` has the backward pass alone."""
    bounds_checks, roles, obstacle = [], None, ""
    if settings.replays and forward is None:
        obstacle = "the model has backward hooks"
    elif settings.replays and forward is not None:
        bounds_checks = hoist_bounds_checks(gradients.graph.graph)
        trained = {each.position for each in spec.dense if each.rule and each.position is not None}
        try:
            roles = find_roles(gradients, inputs, compiler.stationary_inputs(forward, inputs) | trained, spec.device)
        except NotReplayable as error:
            obstacle = str(error)
    append_updates(gradients, spec, average, roles)
    added = [*update_inputs, *([roles.new_counts(spec.device)] if roles else [])]
    progress.now_at("generating and building the step's kernels")
    with torch.no_grad(), compiler.autocast_off():
        run = settings.compile_step(gradients.graph, [*gradients.fakes, *map(compiler.fake_like, added)])
    return CompiledStep(run, bounds_checks, roles, obstacle)
