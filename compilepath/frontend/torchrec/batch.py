"""TorchRec's `KeyedJaggedTensor` as a tensor-only batch.

Only getters that compute nothing are used: the others cache on the object, and add a symbol per key.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from compilepath._compat import shapes
from compilepath._compat.torchrec import stride_tensor
from compilepath._compat.tracing import keep_dynamic, read_outside, untraced, while_tracing
from compilepath.embedding.batch import RawBags
from compilepath.embedding.keys import KeyOrder
from compilepath.embedding.ops.jagged import read_size
from compilepath.frontend import inputs, shim
from compilepath.frontend.traced import constant_token

_REMEMBERED_CARRIERS = 2048


def varying_dims(features: Any) -> inputs.Dims:
    fields = (features.values(), features.lengths_or_none(), features.offsets_or_none(), features.weights_or_none())
    dims = [(tensor, 0) for tensor in fields if tensor is not None and tensor.dim()]
    inverse = _inverse(features)
    return dims if inverse is None or inverse.dim() != 2 else [*dims, (inverse, 1)]


def key_order(features: Any) -> KeyOrder:
    return KeyOrder.of(features.keys(), inverse_keys(features))


def inverse_keys(features: Any) -> list[str]:
    return [] if _inverse(features) is None else features.inverse_indices_or_none()[0]


def lengths_of(jagged: Any) -> Tensor:
    lengths = jagged.lengths_or_none()
    return jagged.offsets_or_none().diff() if lengths is None else lengths


def raw_bags(features: Any, weighted: bool) -> RawBags:
    lengths, weights = lengths_of(features), features.weights_or_none() if weighted else None
    flat = lengths if lengths.dim() == 1 else lengths.reshape(-1)
    return RawBags(features.values(), flat, weights, stride_tensor(features), _inverse(features))


def _inverse(features: Any) -> Tensor | None:
    pair = features.inverse_indices_or_none()
    if pair is None:
        return None
    inverse = pair[1]
    return None if inverse.dim() == 1 and inverse.numel() == 0 else inverse  # TorchRec's way to say "none"


@functools.lru_cache(_REMEMBERED_CARRIERS)  # guards tell tensors apart by address, so one must outlive its check
@untraced
def _carrier(batch: int, key: str, length: int) -> Tensor:
    # torch 2.14 traces outside inference mode, but checks the guards inside it.
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
        carrier = torch.empty((length, 0), dtype=torch.uint8, device="cpu")
    shapes.mark_dynamic([(carrier, 0)])
    return carrier


class _Outside:
    """What a graph takes as inputs besides the batch's own tensors. Guards read it, so it never raises."""

    def __init__(self, features: Any) -> None:
        self._features = features
        self.token = key_order(features).token

    @untraced
    def __getitem__(self, key: str) -> Tensor:
        """A tensor whose length is the key's number of bags, to give that number a symbol of its own."""
        features = self._features
        keys, strides = features.keys(), stride_tensor(features)
        if strides is None:
            lengths = features.lengths_or_none()
            bags = features.offsets_or_none().numel() - 1 if lengths is None else lengths.numel()
            count = bags // max(len(keys), 1)
        else:
            count = int(strides[keys.index(key)].sum()) if key in keys and len(strides) == len(keys) else 0
        return _carrier(id(features), key, max(count, 0))


# The rest runs inside a trace.


def trace_keys(features: Any) -> Tensor:
    """The key token. Call it before reading the batch's tensors: it gives their sizes symbols."""
    while_tracing(_keep_dynamic, features)
    token = read_outside(features, ("_compilepath", "token"))
    return constant_token(tuple(features.keys()), tuple(inverse_keys(features))) if token is None else token


def trace_bag_count(features: Any, key: str) -> int:
    carrier = read_outside(features, ("_compilepath", (key,)))
    if carrier is not None:
        return carrier.size(0)
    raw, keys = raw_bags(features, weighted=False), features.keys()
    if raw.bags_per_key is None or key not in keys:
        return raw.lengths.size(0) // max(len(keys), 1)
    return read_size(raw.bags_per_key[keys.index(key)].sum().clamp(max=raw.lengths.size(0)), f"bags[{key}]")


def trace_samples(features: Any, key: str) -> int:
    inverse = _inverse(features)
    return trace_bag_count(features, key) if inverse is None else inverse.size(-1)


def _keep_dynamic(features: Any) -> None:
    keep_dynamic(varying_dims(features))


def install() -> None:
    inputs.BATCH_TYPES[KeyedJaggedTensor] = varying_dims
    shim.expose(KeyedJaggedTensor, lambda features: _Outside(features))
