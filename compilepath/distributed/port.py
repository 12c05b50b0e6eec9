"""One sharded collection, as exchanges and graphs see it."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import torch
from torch import Tensor, nn
from torchrec.distributed.comm_ops import get_gradient_division

from compilepath._compat.tracing import untraced
from compilepath.distributed.holder import Holder
from compilepath.distributed.placement import read_placement
from compilepath.distributed.sender import Message, Outgoing, Sender
from compilepath.embedding.launch.select import kernels_for
from compilepath.frontend.module_lookup import Unfusable

_UNMANAGED = "only compile(model), compile_step and the pipeline exchange ids, when given the DistributedModelParallel"


class PortForm(NamedTuple):
    """All that a graph depends on. It is guarded as a plain tuple."""

    obstacle: str = ""
    number: int = 0
    pooled: bool = True
    names: tuple[str, ...] = ()
    dims: tuple[int, ...] = ()
    first_key: str = ""
    unit: int = 0
    picks_width: int = 0
    summed: tuple[Any, ...] = ()
    dtype: torch.dtype = torch.float32
    id_type: torch.dtype = torch.int64
    weighted: bool = False
    need_indices: bool = False
    group: str = ""
    ranks: int = 1
    gradient_divisor: int = 1
    held: tuple[Any, ...] = ()  # `Holder.form`s; empty if no table is of that kind
    kept: tuple[Any, ...] = ()


class Port:
    by_number: ClassVar["WeakValueDictionary[int, Port]"] = WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, module: Any, choice: str) -> None:
        self.module, self.number, self.name = ref(module), next(self._numbers), type(module).__name__
        self.attribute = attribute_for(self.number)
        self.by_number[self.number] = self
        self.obstacle, self.explained = "", False
        self._lookups = list(getattr(module, "_lookups", ()))
        # Set for the length of a call, by whatever averages the replicated gradients of that call.
        self.managed, self.under_ddp = False, False
        self.holders: dict[str, Holder] = {}
        try:
            self._read(module, choice)
        except Unfusable as obstacle:
            self.obstacle = str(obstacle)

    @untraced
    def is_current(self) -> bool:
        """False after `reshard`."""
        return self._lookups == list(getattr(self.module(), "_lookups", ()))

    def _read(self, module: Any, choice: str) -> None:
        placement = self.placement = read_placement(module)
        self.group, self.ranks, self.rank = module._env.process_group, module._env.world_size, module._env.rank
        self.need_indices = not placement.pooled and module._need_indices
        self.device = torch.empty(0, device=module._device).device
        kernels = kernels_for(choice, self.device)
        if kernels is None:
            raise Unfusable(f"kernels={choice!r} serves no tables on {self.device}")
        self.sender = Sender(placement, kernels, self.device)
        for replicated, present in ((False, any(placement.pieces)), (True, placement.replicated)):
            if present:
                holder = Holder(module, placement, replicated, choice, self.device)
                self.holders[holder.prefix] = holder
                if obstacle := holder.obstacle():
                    raise Unfusable(f"a shard's {obstacle}")
        self._fixed = PortForm(
            *("", self.number, placement.pooled, placement.names, placement.dims, placement.layout.features[0].key),
            *(placement.unit, self.sender.picks_width, self.sender.summed, placement.dtype, self.sender.id_type),
            *(placement.layout.weighted, self.need_indices),
            *("" if self.ranks == 1 else self.group.group_name, self.ranks),
        )[:-3]

    @property
    @untraced
    def form(self) -> tuple[Any, ...]:
        if self.obstacle or not self.managed:
            return tuple(PortForm(f"{self.name} runs TorchRec's own forward, because {self.obstacle or _UNMANAGED}"))
        holders = (self.holders.get(prefix) for prefix in ("held", "kept"))
        divisor = self.ranks if get_gradient_division() else 1
        return (*self._fixed, divisor, *(() if each is None else each.form(self.under_ddp) for each in holders))

    @untraced
    def __getitem__(self, name: str) -> Tensor:
        """The handle of a holder's lookup, such as `held_0`."""
        holder = self.holders[name[:4]]
        return (holder.flat_lookups if self.under_ddp else holder.lookups)[int(name[5:])].handle

    def inputs(self, outgoing: Outgoing, received: Sequence[Message]) -> dict[str, Tensor]:
        inputs = dict(outgoing.inputs)
        for prefix, holder in self.holders.items():
            inputs.update(holder.unpack(received if prefix == "held" else [outgoing.kept]))
        return inputs


def attribute_for(number: int) -> str:
    """Under this name, a batch holds what was exchanged for it while its graph runs."""
    return f"_compilepath_received_{number}"


class Ports:
    """One module's ports, by `kernels` choice."""

    _of_module: ClassVar["WeakKeyDictionary[nn.Module, Ports]"] = WeakKeyDictionary()

    def __init__(self, module: nn.Module) -> None:
        self._module = ref(module)
        self._by_choice: dict[str, Port] = {}

    @classmethod
    def of(cls, module: nn.Module) -> "Ports":
        if module not in cls._of_module:
            cls._of_module[module] = cls(module)
        return cls._of_module[module]

    @untraced
    def __getitem__(self, choice: str) -> Port:
        if choice not in self._by_choice or not self._by_choice[choice].is_current():
            with torch.inference_mode(False):
                self._by_choice[choice] = Port(self._module(), choice)
        return self._by_choice[choice]
