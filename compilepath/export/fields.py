"""How one argument of a model maps to flat tensors."""

import importlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from compilepath.errors import InvalidBatchError


class InputSpec(NamedTuple):
    """One input of the program."""

    name: str
    dtype: torch.dtype
    device: torch.device
    # Each "fixed", "rows" or "ids" (these two must vary with the batch), or "free" (varies if the model allows).
    dims: tuple[str, ...]
    keys: tuple[str, ...] | None = None

    def accept(self, tensor: Any) -> Tensor:
        """The tensor as the program takes it."""
        if not isinstance(tensor, Tensor):
            raise InvalidBatchError(f"{self.name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dim() != len(self.dims):
            raise InvalidBatchError(f"{self.name} must have {len(self.dims)} dimension(s), not {list(tensor.shape)}")
        if tensor.device != self.device:
            raise InvalidBatchError(f"{self.name} is on {tensor.device}, but was exported on {self.device}")
        result = tensor.detach().to(self.dtype).contiguous()
        if tensor.dtype != self.dtype and tensor.numel():
            if not (is_integer(tensor.dtype) and is_integer(self.dtype)):
                raise InvalidBatchError(f"{self.name} is {tensor.dtype}, but was exported as {self.dtype}")
            if not torch.equal(result.long(), tensor.long()):
                raise InvalidBatchError(f"{self.name} has a value that does not fit the exported {self.dtype}")
        return result


class ArgumentSpec(Protocol):
    fields: list[InputSpec]

    def flatten(self, value: Any) -> list[Any]:
        """One tensor per field."""

    def rebuild(self, tensors: Iterator[Tensor]) -> Any:
        """The argument, inside a trace."""


def torchrec_types() -> Any:
    """Our module for them, or None if TorchRec has not been imported: a model then cannot use it."""
    return sys.modules.get("torchrec") and importlib.import_module("compilepath.export.torchrec")


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
