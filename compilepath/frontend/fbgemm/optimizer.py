"""Reads the optimizer that is built into a `SplitTableBatchedEmbeddingBagsCodegen`."""

from collections import Counter
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)
from torch import Tensor

from compilepath._compat.modules import tensor_holder
from compilepath.embedding.targets import Target
from compilepath.errors import log
from compilepath.frontend.module_lookup import read_weight
from compilepath.guard import Guard
from compilepath.kernels.variant import STATES, Action, Decay, Options
from compilepath.optim.built_in import BuiltInUpdate, Counts, Hyperparameters

_ACTIONS = {
    OptimType.EXACT_SGD: Action.SGD,
    OptimType.EXACT_ADAGRAD: Action.ADAGRAD,
    OptimType.EXACT_ROWWISE_ADAGRAD: Action.ROWWISE_ADAGRAD,
    OptimType.ADAM: Action.SPARSE_ADAM,
    OptimType.PARTIAL_ROWWISE_ADAM: Action.PARTIAL_ROWWISE_ADAM,
}
_ADAMS = (Action.SPARSE_ADAM, Action.PARTIAL_ROWWISE_ADAM)
_DECAYS = {
    WeightDecayMode.NONE.value: Decay.NONE,
    WeightDecayMode.L2.value: Decay.L2,
    WeightDecayMode.DECOUPLE.value: Decay.DECOUPLED,
}
_PRECISIONS = (SparseType.FP32, SparseType.FP16, SparseType.BF16)


def buffer_of(module: Any, prefix: str, guard: Guard) -> Tensor:
    name = f"{prefix}_{'host' if module.use_cpu else 'dev'}"
    return guard.item(tensor_holder(module, name), name)


def _state_names(module: Any) -> list[str]:
    return ["momentum1", "momentum2"][: len(STATES.get(_ACTIONS[module.optimizer], ()))]


def beyond_our_kernels(module: Any, guard: Guard) -> str:
    args = module.optimizer_args
    if module.optimizer not in _ACTIONS:
        return f"its optimizer is {module.optimizer}"
    if module.weights_precision not in _PRECISIONS:
        return f"its tables are {module.weights_precision}"
    if any(spec[2] not in (EmbeddingLocation.HOST, EmbeddingLocation.DEVICE) for spec in module.embedding_specs):
        return "it has UVM or cached tables"
    if not module.use_cpu and any(getattr(module, f"{name}_uvm").numel() for name in _state_names(module)):
        return "its optimizer state is in UVM"
    if any(buffer_of(module, name, guard).dtype != torch.float32 for name in _state_names(module)):
        return "its optimizer state is not float32"
    if args.regularization_mode not in _DECAYS or getattr(args, "use_rowwise_bias_correction", False):
        return "its optimizer keeps a count for each row"
    return ""


def read_update(module: Any, weights: Tensor, guard: Guard) -> BuiltInUpdate:
    """As in FBGEMM, only row-wise Adagrad has a mode of decay and `max_norm`, and SGD and Adagrad have no decay."""
    action, args = _ACTIONS[module.optimizer], module.optimizer_args
    is_adam, is_rowwise = action in _ADAMS, action == Action.ROWWISE_ADAGRAD
    decay = Decay.DECOUPLED if is_adam else _DECAYS[args.regularization_mode] if is_rowwise else Decay.NONE
    options = Options(
        stochastic=bool(args.stochastic_rounding) and weights.dtype != torch.float32,
        decay=decay if args.weight_decay else Decay.NONE,
        limits_norm=is_rowwise and args.max_norm > 0 and not module.use_cpu,
    )
    undecayed = _undecayed_on_a_cpu(module) if is_rowwise and options.decay and module.use_cpu else frozenset()
    if undecayed:
        log.warning("compilepath: FBGEMM ignores weight_decay for a float32 CPU table with one feature, and so do we")
    if is_rowwise and args.max_norm > 0 and module.use_cpu:
        log.warning("compilepath: FBGEMM ignores max_norm on the CPU, and so do we")
    state = [read_weight(name, buffer_of(module, name, guard), guard) for name in _state_names(module)]
    target = Target(id(weights), action, read_weight("weights", weights, guard), state, None, options, undecayed)
    betas = (args.beta1, args.beta2) if is_adam else None
    numbers = Hyperparameters(module.learning_rate_tensor, args.eps, args.weight_decay, args.max_norm, betas)
    if not (is_adam or options.stochastic):
        return BuiltInUpdate(target, numbers)
    counts = Counts(guard.item(tensor_holder(module, "iter"), "iter"), guard.item(vars(module), "iter_cpu"))
    guard.memory(counts.on_device)
    return BuiltInUpdate(target, numbers, counts)


def _undecayed_on_a_cpu(module: Any) -> frozenset[int]:
    """The offsets of the tables that take the fast path of FBGEMM's CPU kernel, which passes a decay of zero."""
    is_float = module.weights_precision == SparseType.from_int(module.output_dtype) == SparseType.FP32
    if not is_float or module.pooling_mode == PoolingMode.NONE:
        return frozenset()
    readers = Counter(module.feature_table_map)
    return frozenset(offset for table, offset in enumerate(module.weights_physical_offsets) if readers[table] == 1)
