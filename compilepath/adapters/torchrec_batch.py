"""TorchRec's `KeyedJaggedTensor` as a tensor-only batch.

Its fields are read directly: the getters cache what they compute on the object, and add a symbol per key.
"""

from collections import deque
from typing import Any

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from compilepath._compat import shapes
from compilepath._compat.tracing import keep_dynamic, read_outside, untraced, while_tracing
from compilepath.adapters import inputs, shim
from compilepath.sparse.batch import RawBags
from compilepath.sparse.keys import KeyOrder

# Guards tell tensors apart by address, so a carrier must outlive the check that made it.
_recent_carriers: deque[Tensor] = deque(maxlen=2048)


def varying_dims(features: Any) -> inputs.Dims:
    fields = (features._values, features._lengths, features._offsets, features._weights)
    dims = [(tensor, 0) for tensor in fields if tensor is not None and tensor.dim()]
    inverse = _inverse(features)
    return dims if inverse is None or inverse.dim() != 2 else [*dims, (inverse, 1)]


def key_order(features: Any) -> KeyOrder:
    return KeyOrder.of(features._keys, () if _inverse(features) is None else features._inverse_indices[0])


def raw_bags(features: Any, weighted: bool) -> RawBags:
    lengths = features._lengths if features._lengths is not None else torch.diff(features._offsets)
    weights = features._weights if weighted else None
    flat = lengths if lengths.dim() == 1 else lengths.reshape(-1)
    return RawBags(features._values, flat, weights, features._stride_per_key_per_rank, _inverse(features))


def _inverse(features: Any) -> Tensor | None:
    if features._inverse_indices is None:
        return None
    inverse = features._inverse_indices[1]
    return None if inverse.dim() == 1 and inverse.numel() == 0 else inverse  # TorchRec's way to say "none"


class _Outside:
    """What a graph takes as inputs besides the batch's own tensors. Guards read it, so it never raises."""

    def __init__(self, features: Any) -> None:
        self._features = features
        self.token = key_order(features).token

    @untraced
    def __getitem__(self, key: str) -> Tensor:
        """A tensor whose length is the key's number of bags, to give that number a symbol of its own."""
        features = self._features
        keys, strides = features._keys, features._stride_per_key_per_rank
        if strides is None:
            bags = features._lengths.numel() if features._lengths is not None else features._offsets.numel() - 1
            count = bags // max(len(keys), 1)
        else:
            count = int(strides[keys.index(key)].sum()) if key in keys and len(strides) == len(keys) else 0
        carrier = torch.empty((max(count, 0), 0), dtype=torch.uint8, device="cpu")
        shapes.mark_dynamic([(carrier, 0)])
        _recent_carriers.append(carrier)
        return carrier


def trace_batch(features: Any, first_key: str, weighted: bool) -> tuple[Tensor, RawBags, Any]:
    """Inside a trace: the key token, the tensors, and the number of samples."""
    while_tracing(_keep_dynamic, features)
    raw = raw_bags(features, weighted)
    token = read_outside(features, ("_compilepath", "token"))
    from_outside = token is not None
    if not from_outside:
        inverse_keys = () if raw.inverse is None else features._inverse_indices[0]
        token = torch.full((1,), _pinned(tuple(features._keys), tuple(inverse_keys)), device="cpu")
    if raw.inverse is not None:
        return token, raw, raw.inverse.size(-1)
    if from_outside:
        return token, raw, read_outside(features, ("_compilepath", (first_key,))).size(0)
    if raw.bags_per_key is None or first_key not in features._keys:
        return token, raw, raw.lengths.size(0) // max(len(features._keys), 1)
    return token, raw, raw.bags_per_key[features._keys.index(first_key)].sum().item()


def _keep_dynamic(features: Any) -> None:
    keep_dynamic(varying_dims(features))


@torch.compiler.assume_constant_result
def _pinned(keys: tuple[str, ...], inverse_keys: tuple[str, ...]) -> int:
    return KeyOrder.of(keys, inverse_keys).pin()


def install() -> None:
    inputs.BATCH_TYPES[KeyedJaggedTensor] = varying_dims
    shim.expose(KeyedJaggedTensor, lambda features: _Outside(features))
