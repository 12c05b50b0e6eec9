"""Maps a model's usual arguments to flat, named tensors and back."""

import enum
import inspect
import keyword
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from compilepath import batches
from compilepath.errors import ExportError, InvalidBatchError
from compilepath.export.fields import ArgumentSpec, InputSpec, torchrec_types
from compilepath.export.reads import recording
from compilepath.frontend.traced import numbered_keys, strides_list

_CONSTANTS = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device)


class CallSpec:
    """The structure of the example call, which every later call must have."""

    def __init__(self, model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        owner = getattr(model, "__self__", model)
        classes = {type(module) for module in owner.modules()} if isinstance(owner, nn.Module) else ()
        self._uses_fbgemm = any(base.__module__.startswith("fbgemm_gpu.") for cls in classes for base in cls.__mro__)
        self._names, self._positional = _parameter_names(model, len(args)), len(args)
        self._with_constants: list[_ContainerSpec] = []
        self._specs = {name: self._describe(name, value) for name, value in self._by_name(args, kwargs).items()}
        self.fields = _with_identifiers([field for spec in self._specs.values() for field in spec.fields])

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Tensor, ...]:
        given = self._by_name(args, kwargs)
        if given.keys() != self._specs.keys() or len(given) != len(args) + len(kwargs):
            raise TypeError(f"the model was exported with the arguments ({', '.join(self._specs)})")
        tensors = [tensor for name, spec in self._specs.items() for tensor in spec.flatten(given[name])]
        return tuple(field.accept(tensor) for field, tensor in zip(self.fields, tensors, strict=True))

    def rebuild(self, tensors: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        remaining = iter(tensors)
        values = [(name, spec.rebuild(remaining)) for name, spec in self._specs.items()]
        return [value for _, value in values[: self._positional]], dict(values[self._positional :])

    @contextmanager
    def ignoring_unread(self) -> Iterator[None]:
        """Around a trace. If it succeeds, `flatten` stops checking the constant members that it did not read."""
        for spec in self._with_constants:
            spec.read = set()
        try:
            yield
            for spec in self._with_constants:
                spec.ignored = {key for key, member in spec.specs.items() if not member.fields} - (spec.read or set())
        finally:
            for spec in self._with_constants:
                spec.read = None

    @property
    def has_constant_members(self) -> bool:
        return bool(self._with_constants)

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self._names, args)), **kwargs}

    def _describe(self, name: str, value: Any) -> ArgumentSpec:
        if (torchrec := torchrec_types()) and (spec := torchrec.describe(name, value)):
            return spec
        if self._uses_fbgemm and _is_strides(value):
            return _StridesSpec(name, value)
        if isinstance(value, Tensor) and not value.is_nested and value.layout == torch.strided:
            return _TensorSpec(name, value)
        if isinstance(value, _CONSTANTS):
            return _ConstantSpec(name, value)
        members = _members_of(value)
        if members is None:
            raise ExportError(f"argument {name} is a {type(value).__name__}, which cannot be turned into dense tensors")
        labels = getattr(value, "_fields", members) if isinstance(value, tuple) else members
        specs = {key: self._describe(f"{name}_{label}", members[key]) for key, label in zip(members, labels)}
        container = _ContainerSpec(name, value, specs)
        named = hasattr(value, "_fields") or not isinstance(value, list | tuple)  # unpacking the others reads them all
        if named and not all(spec.fields for spec in specs.values()):
            self._with_constants.append(container)
        return container


class _TensorSpec:
    def __init__(self, name: str, example: Tensor) -> None:
        # A later dimension of one is there to broadcast, unless it is the length of a sequence of ids.
        ids = example.dim() == 2 and example.dtype in (torch.int32, torch.int64)
        dims = tuple("fixed" if dim and size == 1 and not ids else "free" for dim, size in enumerate(example.shape))
        self.fields = [InputSpec(name, example.dtype, example.device, dims)]

    def flatten(self, value: Any) -> list[Any]:
        return [value]

    def rebuild(self, tensors: Iterator[Tensor]) -> Tensor:
        return next(tensors)


class _ConstantSpec:
    def __init__(self, name: str, example: Any) -> None:
        self.name, self.value = name, example
        self.fields: list[InputSpec] = []

    def flatten(self, value: Any) -> list[Any]:
        if not isinstance(value, _CONSTANTS) or value != self.value:
            raise InvalidBatchError(f"{self.name} was exported as the constant {self.value!r}; only tensors can vary")
        return []

    def rebuild(self, tensors: Iterator[Tensor]) -> Any:
        return self.value


class _StridesSpec:
    """FBGEMM's `batch_size_per_feature_per_rank`. It differs from batch to batch, so it becomes an input."""

    def __init__(self, name: str, example: list[list[int]]) -> None:
        self.features = len(example)
        self.fields = [InputSpec(name, torch.int64, torch.device("cpu"), ("fixed", "fixed"))]

    def flatten(self, value: Any) -> list[Any]:
        return [torch.tensor(value, device="cpu") if _is_strides(value) else value]

    def rebuild(self, tensors: Iterator[Tensor]) -> Any:
        return strides_list(next(tensors), numbered_keys(self.features))


def _is_strides(value: Any) -> bool:
    if not isinstance(value, list) or not all(isinstance(row, list) and row for row in value):
        return False
    return len(set(map(len, value))) == 1 and all(type(count) is int for row in value for count in row)


class _ContainerSpec:
    def __init__(self, name: str, example: Any, specs: dict[Any, ArgumentSpec]) -> None:
        self.name, self.specs = name, specs
        self.fields = [field for spec in specs.values() for field in spec.fields]
        self.shell = batches.rebuilt(example, dict.fromkeys(specs))
        self.ignored: set[Any] = set()
        self.read: set[Any] | None = None  # a set while a trace records what the model reads

    def flatten(self, value: Any) -> list[Any]:
        members = _members_of(value)
        if members is None or members.keys() != self.specs.keys():
            raise InvalidBatchError(f"{self.name} must be a {type(self.shell).__name__} with {list(self.specs)}")
        checked = {key: spec for key, spec in self.specs.items() if key not in self.ignored}
        return [tensor for key, spec in checked.items() for tensor in spec.flatten(members[key])]

    def rebuild(self, tensors: Iterator[Tensor]) -> Any:
        members = {key: spec.rebuild(tensors) for key, spec in self.specs.items()}
        return batches.rebuilt(self.shell, members) if self.read is None else recording(self.shell, members, self.read)


def _members_of(value: Any) -> dict[Any, Any] | None:
    """None for what an export cannot rebuild."""
    is_custom_mapping = isinstance(value, Mapping) and not isinstance(value, dict)
    return batches.members(value) if batches.has_members(value) and not (callable(value) or is_custom_mapping) else None


def _parameter_names(model: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(model.forward if isinstance(model, nn.Module) else model).parameters.values()
    except (TypeError, ValueError):
        return [f"arg{i}" for i in range(count)]
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return named + [f"arg{i}" for i in range(len(named), count)]


def _with_identifiers(fields: list[InputSpec]) -> list[InputSpec]:
    """Distinct names that Python and torch.export both leave as they are."""
    taken = {"self"}
    result = []
    for field in fields:
        name = re.sub(r"[^a-z0-9]+", "_", field.name.lower()).strip("_")
        name = name if name.isidentifier() else f"arg_{name}"
        while name in taken or keyword.iskeyword(name):
            name += "_2"
        taken.add(name)
        result.append(field._replace(name=name))
    return result
