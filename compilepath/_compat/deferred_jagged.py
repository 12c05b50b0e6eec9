"""A `JaggedTensor` whose private fields are computed when they are first read. Importing this imports TorchRec."""

from collections.abc import Callable
from functools import cached_property

from torch import Tensor
from torchrec import JaggedTensor

from compilepath._compat.torchrec import private

for _name in ("_values", "_weights", "_lengths", "_offsets"):
    private("torchrec:JaggedTensor", _name)

PerId = Callable[[], tuple[Tensor, Tensor | None]]  # the values and the weights
Padded = Callable[[int | None, float], Tensor]  # `to_padded_dense`, by a shorter way than through the values


class DeferredJaggedTensor(JaggedTensor):
    def __init__(self, per_id: PerId, lengths: Callable[[], Tensor], padded: Padded | None) -> None:
        self._make_per_id, self._make_lengths, self._padded, self._offsets = per_id, lengths, padded, None

    _per_id = cached_property(lambda self: self._make_per_id())
    _values = cached_property(lambda self: self._per_id[0])
    _weights = cached_property(lambda self: self._per_id[1])
    _lengths = cached_property(lambda self: self._make_lengths())

    def to_padded_dense(self, desired_length: int | None = None, padding_value: float = 0.0) -> Tensor:
        if self._padded is None or "_values" in vars(self):  # the model may have changed them
            return super().to_padded_dense(desired_length, padding_value)
        return self._padded(desired_length, padding_value)
