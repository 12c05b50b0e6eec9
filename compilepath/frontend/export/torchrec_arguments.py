"""TorchRec's batch types as a program's inputs and outputs."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from compilepath.errors import InvalidBatchError
from compilepath.frontend.export import Adapters
from compilepath.frontend.export.forms import Field, Form
from compilepath.frontend.export.scope import forbid
from compilepath.frontend.export.segments import Segments, bounded_strides, constant, take
from compilepath.frontend.export.torchrec_jagged import bound_sizes, inverse_of


def _lengths(name: str, jagged: Any) -> Tensor:
    """Read from the fields: the getters would cache on the caller's object."""
    if jagged._lengths is not None:
        return jagged._lengths.reshape(-1)
    if jagged._offsets.numel() and jagged._offsets[0] != 0:
        raise InvalidBatchError(f"the offsets of {name} do not begin at zero")
    if (jagged._offsets[1:] < jagged._offsets[:-1]).any():  # their differences could wrap around
        raise InvalidBatchError(f"the offsets of {name} fall, so some lengths are negative")
    return jagged._offsets.diff()


def _expect(name: str, value: Any, cls: type) -> None:
    if not isinstance(value, cls):
        raise InvalidBatchError(f"{name} must be a {cls.__name__}, not {type(value).__name__}")


def positions_in(owner: str, keys: Sequence[str], wanted: Sequence[str]) -> list[int]:
    positions = {key: position for position, key in enumerate(keys)}
    if len(positions) != len(keys):
        key, count = Counter(keys).most_common(1)[0]
        raise InvalidBatchError(f"duplicate key: feature {key!r} appears {count} times in {owner}")
    for key in wanted:
        if key not in positions:
            raise InvalidBatchError(f"feature {key!r} is missing from the keys of {owner}")
    return [positions[key] for key in wanted]


class _JaggedForm:
    """values, lengths and, if the example has them, weights."""

    def __init__(self, name: str, example: Any, keys: tuple[str, ...] | None = None) -> None:
        self.name, self.weighted = name, example._weights is not None
        values, lengths = example._values, _lengths(name, example)
        # `torch.tensor([])` is a float, whatever it stands for.
        no_ids = values.dim() == 1 and not values.numel() and values.is_floating_point()
        self.fields = [
            self._field("values", values, keys)._replace(dtype=torch.int64 if no_ids else values.dtype),
            self._field("lengths", lengths, keys),
        ]
        if self.weighted:
            self.fields.append(self._field("weights", example._weights, keys))

    def _field(self, part: str, tensor: Tensor, keys: tuple[str, ...] | None) -> Field:
        dims = ("rows" if part == "lengths" else "ids", *["fixed"] * (tensor.dim() - 1))
        return Field(f"{self.name}_{part}", tensor.dtype, tensor.device, dims, keys)

    def _parts(self, value: Any) -> list[Tensor]:
        values, weights = value._values, value._weights
        if not self.weighted:
            # Whether the model would have read them is not known here.
            if weights is not None:
                raise InvalidBatchError(f"{self.name} has weights, but was exported without")
            return [values, _lengths(self.name, value)]
        if weights is None:
            raise InvalidBatchError(f"{self.name} was exported with weights, but the batch has none")
        if len(weights) != len(values):
            raise InvalidBatchError(f"{self.name} has {len(values)} ids, but {len(weights)} weights")
        return [values, _lengths(self.name, value), weights]

    def _next(self, tensors: Iterator[Tensor]) -> dict[str, Any]:
        parts = {"values": next(tensors), "lengths": next(tensors).flatten()}
        if self.weighted:
            # The expansion ties the two sizes to one symbol.
            weights = next(tensors)
            parts["weights"] = weights.view(parts["values"].size(0), *weights.shape[1:])
        return parts

    def flatten(self, value: Any) -> list[Any]:
        _expect(self.name, value, JaggedTensor)
        return self._parts(value)

    def rebuild(self, tensors: Iterator[Tensor]) -> Any:
        parts = self._next(tensors)
        parts["lengths"] = Segments(parts["lengths"], parts["values"].size(0), 1).bounded_lengths()
        return JaggedTensor(**parts)


class _KeyedJaggedForm(_JaggedForm):
    """A fixed batch has lengths of shape [keys, samples]. A variable one has them flat, and one or two more inputs."""

    def __init__(self, name: str, example: Any) -> None:
        self.keys = tuple(example._keys)
        positions_in(name, self.keys, ())
        super().__init__(name, example, self.keys)
        strides, inverse = example._stride_per_key_per_rank, inverse_of(example)
        self.ranks = None if strides is None else strides.size(-1)
        self.inverse_keys = None if inverse is None else tuple(inverse[0])
        if strides is None:
            self.fields[1] = self.fields[1]._replace(dims=("fixed", "rows"))
        else:
            self.fields.append(self._field("stride_per_key_per_rank", strides, self.keys)._replace(dims=("fixed",) * 2))
        if inverse is not None:
            field = self._field("inverse_indices", inverse[1], self.inverse_keys)
            self.fields.append(field._replace(dims=("fixed", "rows")))

    def flatten(self, value: Any) -> list[Any]:
        _expect(self.name, value, KeyedJaggedTensor)
        keys, strides, inverse = value._keys, value._stride_per_key_per_rank, inverse_of(value)
        in_order = tuple(keys) == self.keys
        positions = [] if in_order else positions_in(self.name, keys, self.keys)
        if (strides is not None and self.ranks is None) or (inverse is not None and self.inverse_keys is None):
            raise InvalidBatchError(
                f"{self.name} has batch sizes per key or inverse_indices, but the exported example had none"
            )
        values, lengths, *weights = self._parts(value)
        samples, left_over = divmod(lengths.numel(), max(len(keys), 1))
        if strides is None and left_over:
            raise InvalidBatchError(f"{lengths.numel()} lengths cannot be shared equally by {len(keys)} keys")
        if strides is not None and (strides.dim() != 2 or len(strides) != len(keys)):
            raise InvalidBatchError(f"stride_per_key_per_rank needs a row for each of {len(keys)} keys")
        if strides is not None:
            strides = bounded_strides(strides, lengths.numel())
        if not in_order:
            counts = None if strides is None else strides.sum(1).to(lengths.device)
            part, index = Segments(lengths, len(values), len(keys), counts).select(positions)
            values, lengths, weights = take(values, index), part.lengths, [take(w, index) for w in weights]
            strides = None if strides is None else strides[positions]
        flat = [values, lengths.view(len(self.keys), samples) if self.ranks is None else lengths, *weights]
        if self.ranks is not None:
            if strides is None:
                strides = torch.zeros(len(self.keys), self.ranks, dtype=torch.int64)
                strides[:, 0] = samples
            flat.append(strides)
        if self.inverse_keys is not None:
            flat.append(self._inverse(self.inverse_keys, inverse, strides, samples, values.device))
        return flat

    def _inverse(self, keys: Sequence[str], inverse: Any, strides: Any, samples: int, device: torch.device) -> Tensor:
        if inverse is not None:
            if len(inverse[1]) != len(inverse[0]):
                raise InvalidBatchError(f"inverse_indices has {len(inverse[1])} rows for {len(inverse[0])} keys")
            return take(inverse[1], constant(positions_in("inverse_indices", inverse[0], keys), inverse[1]))
        if strides is not None:
            counts = strides.sum(1)
            forbid(counts != counts[0], "features differ in batch size, and there are no inverse_indices")
            samples = int(counts[0])
        return torch.arange(samples, device=device).expand(len(keys), -1)

    def rebuild(self, tensors: Iterator[Tensor]) -> Any:
        parts = self._next(tensors)
        if self.ranks is not None:
            parts["stride_per_key_per_rank"] = next(tensors)
        if self.inverse_keys is not None:
            parts["inverse_indices"] = (list(self.inverse_keys), next(tensors))
        features = KeyedJaggedTensor(list(self.keys), **parts)
        bound_sizes(features)
        return features


class _KeyedForm:
    def __init__(self, name: str, example: Any) -> None:
        self.name, self.layout, values = name, self._layout(example), example.values()
        dims = tuple("fixed" if dim == example.key_dim() else "free" for dim in range(values.dim()))
        self.fields = [Field(f"{name}_values", values.dtype, values.device, dims, tuple(example.keys()))]

    @staticmethod
    def _layout(value: Any) -> tuple[list[str], list[int], int]:
        return list(value.keys()), list(value.length_per_key()), value.key_dim()

    def flatten(self, value: Any) -> list[Any]:
        _expect(self.name, value, KeyedTensor)
        if self._layout(value) != self.layout:
            raise InvalidBatchError(f"{self.name} must have the exported keys and widths, {self.layout[:2]}")
        return [value.values()]

    def rebuild(self, tensors: Iterator[Tensor]) -> Any:
        keys, widths, dim = self.layout
        return KeyedTensor(list(keys), list(widths), next(tensors), dim)


def _argument(name: str, value: Any, modules: Iterable[nn.Module]) -> Form | None:
    if isinstance(value, KeyedJaggedTensor):
        return _KeyedJaggedForm(name, value)
    if isinstance(value, JaggedTensor):
        return _JaggedForm(name, value)
    return _KeyedForm(name, value) if isinstance(value, KeyedTensor) else None


def _output(value: Any) -> Any:
    if isinstance(value, KeyedTensor):
        return value.values()
    if not isinstance(value, JaggedTensor | KeyedJaggedTensor):
        return None
    parts = {"values": value.values(), "weights": value.weights_or_none(), "lengths": value.lengths()}
    if isinstance(value, KeyedJaggedTensor):
        inverse = inverse_of(value)
        parts["stride_per_key_per_rank"] = value._stride_per_key_per_rank
        parts["inverse_indices"] = None if inverse is None else inverse[1]
    return {name: part for name, part in parts.items() if part is not None}


def register(adapters: Adapters) -> None:
    adapters.arguments.append(_argument)
    adapters.outputs.append(_output)
