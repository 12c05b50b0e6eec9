"""TorchRec's batch types as a program's inputs and outputs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.distributed.types import ShardedModule
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection, FusedEmbeddingCollection
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from compilepath.embedding.batch import RawBags
from compilepath.embedding.checks import check_keys
from compilepath.embedding.keys import positions_in
from compilepath.errors import ExportError, InvalidBatchError
from compilepath.export.fields import ArgumentSpec, InputSpec
from compilepath.export.structure import bounded_sizes
from compilepath.frontend.torchrec.batch import inverse_keys, key_order, lengths_of, raw_bags
from compilepath.frontend.torchrec.jagged import select_keys

FUSED = (FusedEmbeddingBagCollection, FusedEmbeddingCollection)


def refuse_sharded(module: nn.Module) -> None:
    if isinstance(module, ShardedModule):
        raise ExportError(
            f"{type(module).__name__} holds only this rank's shards. Load its checkpoint into an unsharded model "
            "and export that: see 'Sharded checkpoints' in docs/export.md"
        )


def _expect(name: str, value: Any, cls: type) -> None:
    if not isinstance(value, cls):
        raise InvalidBatchError(f"{name} must be a {cls.__name__}, not {type(value).__name__}")


class _JaggedSpec:
    """values, lengths and, if the example has them, weights."""

    def __init__(self, name: str, example: Any, keys: tuple[str, ...] | None = None) -> None:
        values, weights = example.values(), example.weights_or_none()
        self.name, self.weighted = name, weights is not None
        # `torch.tensor([])` is a float, whatever it stands for.
        no_ids = values.dim() == 1 and not values.numel() and values.is_floating_point()
        self.fields = [
            self._field("values", values.long() if no_ids else values, keys, "ids"),
            self._field("lengths", lengths_of(example).reshape(-1), keys, "rows"),
        ]
        if self.weighted:
            self.fields.append(self._field("weights", weights, keys, "ids"))

    def _field(self, part: str, tensor: Tensor, keys: tuple[str, ...] | None, *dims: str) -> InputSpec:
        dims += ("fixed",) * (tensor.dim() - len(dims))
        return InputSpec(f"{self.name}_{part}", tensor.dtype, tensor.device, dims, keys)

    def _check(self, value: Any) -> None:
        values, weights, offsets = value.values(), value.weights_or_none(), value.offsets_or_none()
        if weights is not None and not self.weighted:  # whether the model would have read them is not known here
            raise InvalidBatchError(f"{self.name} has weights, but was exported without")
        if weights is None and self.weighted:
            raise InvalidBatchError(f"{self.name} was exported with weights, but the batch has none")
        if weights is not None and len(weights) != len(values):
            raise InvalidBatchError(f"{self.name} has {len(values)} ids, but {len(weights)} weights")
        # Their differences could wrap around.
        if value.lengths_or_none() is None and (offsets[:1].any() or (offsets[1:] < offsets[:-1]).any()):
            raise InvalidBatchError(f"the offsets of {self.name} fall, or do not begin at zero")

    def _next(self, tensors: Iterator[Tensor]) -> tuple[Tensor, Tensor, Tensor | None]:
        values, lengths, weights = next(tensors), next(tensors).flatten(), next(tensors) if self.weighted else None
        # The view ties the two sizes to one symbol.
        return values, lengths, None if weights is None else weights.view(values.size(0), *weights.shape[1:])

    def flatten(self, value: Any) -> list[Any]:
        _expect(self.name, value, JaggedTensor)
        self._check(value)
        return [value.values(), lengths_of(value).reshape(-1), value.weights_or_none()][: len(self.fields)]

    def rebuild(self, tensors: Iterator[Tensor]) -> Any:
        values, lengths, weights = self._next(tensors)
        return JaggedTensor(values, weights, bounded_sizes(values, lengths, None, 1)[0])


class _KeyedJaggedSpec(_JaggedSpec):
    """A fixed batch has lengths of shape [keys, samples]. A variable one has them flat, and one or two more inputs."""

    def __init__(self, name: str, example: Any) -> None:
        self.keys, self.inverse_keys = tuple(example.keys()), tuple(inverse_keys(example))
        positions_in(name, self.keys, ())
        super().__init__(name, example, self.keys)
        _, _, _, strides, inverse = raw_bags(example, weighted=False)
        self.ranks = None if strides is None else strides.size(-1)
        if strides is None:
            self.fields[1] = self.fields[1]._replace(dims=("fixed", "rows"))
        else:
            self.fields.append(self._field("stride_per_key_per_rank", strides, self.keys))
        if inverse is not None:
            self.fields.append(self._field("inverse_indices", inverse, self.inverse_keys, "fixed", "rows"))

    def flatten(self, value: Any) -> list[Any]:
        _expect(self.name, value, KeyedJaggedTensor)
        keys, raw = value.keys(), raw_bags(value, weighted=True)
        in_order = tuple(keys) == self.keys
        positions = [] if in_order else positions_in(self.name, keys, self.keys)
        if (raw.bags_per_key is not None and self.ranks is None) or (raw.inverse is not None and not self.inverse_keys):
            raise InvalidBatchError(
                f"{self.name} has batch sizes per key or inverse_indices, but the exported example had none"
            )
        self._check(value)
        check_keys(key_order(value), raw)
        if raw.bags_per_key is not None and (raw.bags_per_key.clamp(0, len(raw.lengths)) != raw.bags_per_key).any():
            raise InvalidBatchError("a batch size is negative, or the keys' bag counts exceed the number of lengths")
        if not in_order:
            raw = raw_bags(select_keys(value, positions), weighted=True)._replace(inverse=raw.inverse)
        ids, lengths, weights, strides, _ = raw
        samples = lengths.numel() // max(len(self.keys), 1)
        if self.ranks is None:
            lengths = lengths.view(len(self.keys), samples)
        elif strides is None:
            strides = torch.tensor([[samples] + [0] * (self.ranks - 1)] * len(self.keys), device="cpu")
        inverse = self._inverse(inverse_keys(value), raw, samples) if self.inverse_keys else None
        return [each for each in (ids, lengths, weights, strides, inverse) if each is not None]

    def _inverse(self, keys: list[str], raw: RawBags, samples: int) -> Tensor:
        if raw.inverse is not None:
            in_order = tuple(keys) == self.inverse_keys
            return raw.inverse if in_order else raw.inverse[positions_in("inverse_indices", keys, self.inverse_keys)]
        if raw.bags_per_key is not None and (raw.bags_per_key.sum(1) != samples).any():
            raise InvalidBatchError("features differ in batch size, and there are no inverse_indices")
        return torch.arange(samples, device=raw.ids.device).expand(len(self.inverse_keys), -1)

    def rebuild(self, tensors: Iterator[Tensor]) -> Any:
        values, lengths, weights = self._next(tensors)
        lengths, strides = bounded_sizes(values, lengths, None if self.ranks is None else next(tensors), len(self.keys))
        inverse = (list(self.inverse_keys), next(tensors)) if self.inverse_keys else None
        return KeyedJaggedTensor(
            list(self.keys), values, weights, lengths, stride_per_key_per_rank=strides, inverse_indices=inverse
        )


class _KeyedSpec:
    def __init__(self, name: str, example: Any) -> None:
        self.name, self.layout, values = name, self._layout(example), example.values()
        dims = tuple("fixed" if dim == example.key_dim() else "free" for dim in range(values.dim()))
        self.fields = [InputSpec(f"{name}_values", values.dtype, values.device, dims, tuple(example.keys()))]

    @staticmethod
    def _layout(value: Any) -> tuple[list[str], list[int], int]:
        return list(value.keys()), list(value.length_per_key()), value.key_dim()

    def flatten(self, value: Any) -> list[Any]:
        _expect(self.name, value, KeyedTensor)
        if self._layout(value) != self.layout:
            raise InvalidBatchError(f"{self.name} must have the exported keys and lengths, {self.layout[:2]}")
        return [value.values()]

    def rebuild(self, tensors: Iterator[Tensor]) -> Any:
        keys, lengths, dim = self.layout
        return KeyedTensor(list(keys), list(lengths), next(tensors), dim)


def describe(name: str, value: Any) -> ArgumentSpec | None:
    if isinstance(value, KeyedJaggedTensor):
        return _KeyedJaggedSpec(name, value)
    if isinstance(value, JaggedTensor):
        return _JaggedSpec(name, value)
    return _KeyedSpec(name, value) if isinstance(value, KeyedTensor) else None


def plain_output(value: Any) -> Any:
    if isinstance(value, KeyedTensor):
        return value.values()
    if not isinstance(value, JaggedTensor | KeyedJaggedTensor):
        return None
    parts = {"values": value.values(), "weights": value.weights_or_none(), "lengths": value.lengths()}
    if isinstance(value, KeyedJaggedTensor):
        raw = raw_bags(value, weighted=False)
        parts |= {"stride_per_key_per_rank": raw.bags_per_key, "inverse_indices": raw.inverse}
    return {name: part for name, part in parts.items() if part is not None}
