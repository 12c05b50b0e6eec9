"""A private copy of a model to trace, so that the model stays untouched and later training changes no export."""

import copy
import functools
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from compilepath._compat.export import TENSOR_REGISTRIES, uncompiled
from compilepath.errors import ExportError, warn_slow
from compilepath.export.fields import torchrec_types
from compilepath.export.tables import PackedTables
from compilepath.frontend.module_lookup import Unfusable
from compilepath.frontend.traced import PACKED
from compilepath.wrapper import eager_module


def unwrap(model: Any) -> Any:
    inner = model.module if isinstance(model, DistributedDataParallel) else uncompiled(eager_module(model))
    return model if inner is model else unwrap(inner)


def replicate(model: Any) -> Any:
    """In evaluation mode. `deepcopy` would copy the tables twice, and optimizer state with them."""
    copier = _Copier()
    with torch.inference_mode(False), torch.no_grad():
        replica = copier.copy(model, borrow=False)
    owner = getattr(replica, "__self__", replica)
    if isinstance(owner, nn.Module):
        owner.eval()
        # TorchRec's fused collections keep their tables in a plain list.
        submodules = set(owner.modules())
        for index, tables in enumerate(each for each in copier.packed if each not in submodules):
            owner.add_module(f"{PACKED}_{index}", tables)
    return replica


def _pack(module: Any) -> PackedTables | None:
    if not hasattr(type(module), "_compilepath"):
        return None
    try:
        return PackedTables(module._compilepath["auto"].exportable(module))
    except Unfusable as obstacle:
        warn_slow(f"{obstacle}, so it is exported one lookup per feature.")
        return None


class _Copier:
    """Below a module whose tables were packed, tensors are borrowed: they become plain attributes, which enter the
    program only if the model also reads them directly."""

    def __init__(self) -> None:
        self.packed: list[PackedTables] = []
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any, borrow: bool) -> Any:
        if isinstance(value, nn.Module):
            return self._module(unwrap(value), borrow)
        if isinstance(value, Tensor):
            return value.detach()
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            owner = self.copy(value.__self__, borrow)
            compiled = type(owner) is not type(value.__self__)
            return getattr(owner, value.__name__) if compiled else MethodType(value.__func__, owner)
        if type(value) is functools.partial:
            return functools.partial(*self.copy((value.func, *value.args), borrow), **self.copy(value.keywords, borrow))
        if type(value) in (list, tuple):
            return type(value)(self.copy(member, borrow) for member in value)
        if isinstance(value, dict):
            result = copy.copy(value)
            for key, member in value.items():
                if (copied := self.copy(member, borrow)) is not member:
                    result[key] = copied
            return result
        return copy.copy(value) if isinstance(value, set) else value

    def _module(self, module: nn.Module, borrow: bool) -> nn.Module:
        if id(module) in self._copies:
            return self._copies[id(module)]
        if isinstance(module, torch.jit.ScriptModule):
            raise ExportError(f"{module.original_name} is a TorchScript module; export the model before scripting it")
        replica = self._copies[id(module)] = object.__new__(type(module))
        if torchrec := torchrec_types():
            torchrec.refuse_sharded(module)
            borrow = borrow or isinstance(module, torchrec.FUSED)
        packed = _pack(module)
        borrow = borrow or packed is not None
        state = nn.Module.__getstate__(module)  # without the compiled call that `module.compile()` stores
        for registry in TENSOR_REGISTRIES:
            tensors = state.pop(registry)
            if borrow:
                state |= tensors
            vars(replica)[registry] = {} if borrow else {name: self._own(name, t) for name, t in tensors.items()}
        vars(replica).update(self.copy(state, borrow))
        if packed is not None:
            replica.add_module(PACKED, packed)
            self.packed.append(packed)
        return replica

    def _own(self, name: str, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ExportError(f"{name!r} has no values yet: load a checkpoint, or call a lazy model once")
        if id(tensor) not in self._copies:
            clone = tensor.detach().clone()
            self._copies[id(tensor)] = nn.Parameter(clone, False) if isinstance(tensor, nn.Parameter) else clone
        return self._copies[id(tensor)]
