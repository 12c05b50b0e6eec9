"""TorchRec's optimizers."""

import math
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torchrec import optim
from torchrec.distributed.batched_embedding_kernel import EmbeddingFusedOptimizer
from torchrec.distributed.composable.table_batched_embedding_slice import TableBatchedEmbeddingSlice
from torchrec.distributed.types import ShardedTensor
from torchrec.optim.fused import EmptyFusedOptimizer

from compilepath._compat import torchrec_wrappers
from compilepath._compat.torchrec import placeholder_arguments, placeholder_parameters, wrapped_optimizer
from compilepath.optim import rules, slots, wrappers

# FBGEMM's defaults, which is what a placeholder means once TorchRec has sharded its table.
_PLACEHOLDER_DEFAULTS = {
    "lr": 0.01,
    "eps": 1e-8,
    "betas": (0.9, 0.999),
    "weight_decay": 0.0,
    "lr_decay": 0.0,
    "initial_accumulator_value": 0.0,
}


@dataclass(frozen=True)
class FusedAdam(rules.SparseAdam):
    """FBGEMM's Adam: as SparseAdam, but epsilon is added after the bias correction."""

    def row_coefficients(self, group: rules.Group, step: float) -> rules.RowCoefficients:
        numbers = super().row_coefficients(group, step)
        return numbers._replace(epsilon=numbers.epsilon * math.sqrt(1 - group["betas"][1] ** step))


def _set_up(placeholder: Any) -> None:
    """A placeholder only records its arguments. This gives it groups and a state dict, as other optimizers have."""
    if "param_groups" in vars(placeholder):
        return
    given = dict(placeholder_arguments(placeholder))
    if "learning_rate" in given:
        given["lr"] = given.pop("learning_rate")
    betas = given.get("betas", _PLACEHOLDER_DEFAULTS["betas"])
    given["betas"] = (given.pop("beta1", betas[0]), given.pop("beta2", betas[1]))
    Optimizer.__init__(placeholder, placeholder_parameters(placeholder), {**_PLACEHOLDER_DEFAULTS, **given})


def _unless_fbgemm_only(rule: rules.Rule) -> Any:
    def choose(group: rules.Group) -> rules.Rule | None:
        known = {*_PLACEHOLDER_DEFAULTS, "params", "initial_lr"}
        return rule if known.issuperset(group) and not group["weight_decay"] else None

    return choose


def _hand_over_rate(fused: Any) -> None:
    fused.zero_grad()  # which does nothing else


def _clipping(clipper: Any) -> wrappers.Clipping:
    kind, limit, norm_type, is_global, tracks_norm = torchrec_wrappers.clipping_of(clipper)
    name = type(clipper).__name__
    if kind != "norm" and tracks_norm:
        return wrappers.Clipping(obstacle=f"a {name} tracks a norm that it does not clip by")
    if kind == "norm" and (norm_type != 2 or is_global):
        return wrappers.Clipping(obstacle=f"a {name} clips by another norm than this rank's 2-norm")
    return wrappers.Clipping(limit if kind == "norm" else None, limit if kind == "value" else None)


def install() -> None:
    slots.BUILT_IN.update(dict.fromkeys((EmbeddingFusedOptimizer, EmptyFusedOptimizer), _hand_over_rate))
    slots.WITHOUT_GRADIENT.add(ShardedTensor)
    slots.VIEWS.add(TableBatchedEmbeddingSlice)
    rules.RULES[optim.RowWiseAdagrad] = lambda group: rules.Adagrad(group["weight_decay"] != 0, rowwise=True)
    for placeholder, rule in ((optim.SGD, rules.SGD()), (optim.Adagrad, rules.Adagrad()), (optim.Adam, FusedAdam())):
        rules.RULES[placeholder] = _unless_fbgemm_only(rule)
        slots.PLACEHOLDERS[placeholder] = _set_up
    warmup, clipper = optim.WarmupOptimizer, optim.GradientClippingOptimizer
    for kind in (optim.KeyedOptimizerWrapper, optim.OptimizerWrapper, warmup, clipper):
        slots.CONTAINERS[kind] = lambda wrapper: [wrapped_optimizer(wrapper)]
    wrappers.SCHEDULES[warmup] = torchrec_wrappers.step_alone
    wrappers.CLIPPERS[clipper], wrappers.NORM_READERS[clipper] = _clipping, torchrec_wrappers.note_norm
    slots.CONTAINERS[optim.CombinedOptimizer] = lambda combined: [each for _, each in combined.optimizers]
