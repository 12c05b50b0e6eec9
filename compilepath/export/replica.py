"""A private copy of a model to trace, so that the model stays untouched and later training changes no export."""

import copy
import functools
import warnings
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.nn.parallel import DistributedDataParallel

from compilepath._compat.export import TENSOR_REGISTRIES, uncompiled
from compilepath._compat.modules import parameters_of
from compilepath.errors import ExportError, warn_slow
from compilepath.export import plain_tables
from compilepath.export.conversion import TableReport
from compilepath.export.fields import torchrec_types
from compilepath.export.tables import PackedTables
from compilepath.frontend.module_lookup import Exportable, Unfusable
from compilepath.frontend.traced import PACKED
from compilepath.wrapper import eager_module


def unwrap(model: Any) -> Any:
    inner = model.module if isinstance(model, DistributedDataParallel) else uncompiled(eager_module(model))
    return model if inner is model else unwrap(inner)


class Replica(NamedTuple):
    model: Any
    packed: list[PackedTables]
    plain: list[nn.Module]  # its `nn.Embedding` and `nn.EmbeddingBag` modules that have packed tables
    copied: set[int]  # the addresses of the tensors that it has a copy of

    @property
    def reports(self) -> list[TableReport]:
        return [report for tables in self.packed for _, report in sorted(tables.reports.items())]

    def quantised(self) -> dict[int, PackedTables]:
        """As `Trace.quantised`."""
        return {id(module.weight): getattr(module, PACKED) for module in self.plain}

    def warn_of_float_tables(self, program: ExportedProgram) -> None:
        """For the quantised tables that the model also reads in another way, as a tied output layer does."""
        constants = (each for each in program.constants.values() if isinstance(each, Tensor))
        kept = self.copied | {each.data_ptr() for each in constants if each.layout == torch.strided}
        for report in self.reports:
            if report.bytes and report.address in kept:
                message = (
                    f"the model reads table {report.name!r} outside its lookups, so the export also keeps it whole"
                )
                warnings.warn(f"compilepath: {message}", stacklevel=3)


def replicate(model: Any, stored_type: torch.dtype | None) -> Replica:
    """In evaluation mode. `deepcopy` would copy the tables twice, and optimizer state with them."""
    copier = _Copier(stored_type)
    with torch.inference_mode(False), torch.no_grad():
        replica = copier.copy(model, borrow=False)
    owner = getattr(replica, "__self__", replica)
    if isinstance(owner, nn.Module):
        owner.eval()
        # TorchRec's fused collections keep their tables in a plain list.
        submodules = set(owner.modules())
        for index, tables in enumerate(each for each in copier.packed if each not in submodules):
            owner.add_module(f"{PACKED}_{index}", tables)
    elif stored_type is not None:
        raise ExportError("`tables` needs a module or a module's method: a function's tables cannot be found")
    return Replica(replica, copier.packed, copier.plain, copier.copied)


class _Copier:
    """Below a module whose tables were packed, tensors are borrowed: they become plain attributes, which enter the
    program only if the model also reads them directly."""

    def __init__(self, stored_type: torch.dtype | None) -> None:
        self.packed: list[PackedTables] = []
        self.plain: list[nn.Module] = []
        self.copied: set[int] = set()
        self._stored_type = stored_type
        self._paths: dict[int, str] = {}
        self._covered: set[int] = set()  # the modules whose tables are packed with those of a module above them
        self._of_weight: dict[int, PackedTables] = {}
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
        if not self._paths:
            self._paths = {id(each): path for path, each in module.named_modules()}
        packed = None if id(module) in self._covered else self._pack(module)
        borrow = borrow or packed is not None
        state = nn.Module.__getstate__(module)  # without the compiled call that `module.compile()` stores
        if packed is not None or id(module) in self._covered:  # FBGEMM's counters and queues, which cannot be traced
            state = {name: value for name, value in state.items() if not isinstance(value, torch.ScriptObject)}
        for registry in TENSOR_REGISTRIES:
            tensors = state.pop(registry)
            if borrow:
                state |= tensors
            vars(replica)[registry] = {} if borrow else {name: self._own(name, t) for name, t in tensors.items()}
        vars(replica).update(self.copy(state, borrow))
        if packed is not None:
            replica.add_module(PACKED, packed)
            self.plain += [replica] if isinstance(module, plain_tables.PLAIN) else []
        return replica

    def _pack(self, module: Any) -> PackedTables | None:
        if isinstance(module, plain_tables.PLAIN):
            weight = parameters_of(module).get("weight")  # absent if something computes it
            if self._stored_type is None or weight is None or not weight.size(1):
                return None
            if id(weight) not in self._of_weight:
                self._of_weight[id(weight)] = self._packed(module, plain_tables.exportable(weight))
            return self._of_weight[id(weight)]
        if not hasattr(type(module), "_compilepath"):
            return None
        try:
            source = module._compilepath["auto"].exportable(module)
        except Unfusable as obstacle:
            warn_slow(f"{obstacle}, so it is exported one lookup per feature.")
            return None
        weights = set(map(id, source.weights))
        self._covered.update(id(each) for each in module.modules() if id(parameters_of(each).get("weight")) in weights)
        self._covered.update(map(id, source.parts))
        return self._packed(module, source)

    def _packed(self, module: nn.Module, source: Exportable) -> PackedTables:
        self.packed.append(PackedTables(source, self._paths.get(id(module), ""), self._stored_type))
        return self.packed[-1]

    def _own(self, name: str, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ExportError(f"{name!r} has no values yet: load a checkpoint, or call a lazy model once")
        if id(tensor) not in self._copies:
            clone = tensor.detach().clone()
            if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
                self.copied.add(tensor.data_ptr())
            self._copies[id(tensor)] = nn.Parameter(clone, False) if isinstance(tensor, nn.Parameter) else clone
        return self._copies[id(tensor)]
