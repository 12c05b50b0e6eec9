"""One sharded collection, as input dists and graphs see it."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import torch
from torch import Tensor, nn
from torchrec.distributed.comm_ops import get_gradient_division

from compilepath._compat.tracing import untraced
from compilepath.distributed.input_dist import InputDist, Message, Outgoing
from compilepath.distributed.local_shards import LocalShards
from compilepath.distributed.placement import read_placement
from compilepath.embedding.launch.select import kernels_for
from compilepath.frontend.module_lookup import Unfusable

_UNMANAGED = "only compile(model), compile_step and the pipeline send ids, when given the DistributedModelParallel"


class CollectionSpec(NamedTuple):
    """All that a graph depends on. It is guarded as a plain tuple."""

    obstacle: str = ""
    number: int = 0
    pooled: bool = True
    names: tuple[str, ...] = ()
    dims: tuple[int, ...] = ()
    first_key: str = ""
    unit: int = 0
    gather_width: int = 0
    summed: tuple[Any, ...] = ()
    dtype: torch.dtype = torch.float32
    id_type: torch.dtype = torch.int64
    weighted: bool = False
    need_indices: bool = False
    group: str = ""
    ranks: int = 1
    gradient_divisor: int = 1
    model_parallel: tuple[Any, ...] = ()  # `LocalShards.spec`s; empty if no table is of that kind
    data_parallel: tuple[Any, ...] = ()


class ShardedCollection:
    by_number: ClassVar["WeakValueDictionary[int, ShardedCollection]"] = WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, module: Any, choice: str) -> None:
        self.module, self.number, self.name = ref(module), next(self._numbers), type(module).__name__
        self.attribute = attribute_for(self.number)
        self.by_number[self.number] = self
        self.obstacle, self.explained = "", False
        self._lookups = list(getattr(module, "_lookups", ()))
        # Set for the length of a call, by whatever averages the replicated gradients of that call.
        self.managed, self.under_ddp = False, False
        self.local_shards: dict[str, LocalShards] = {}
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
        self.input_dist = InputDist(placement, kernels, self.device)
        for replicated, present in ((False, any(placement.pieces)), (True, placement.replicated)):
            if present:
                shards = LocalShards(module, placement, replicated, choice, self.device)
                self.local_shards[shards.prefix] = shards
                if obstacle := shards.obstacle():
                    raise Unfusable(f"a shard's {obstacle}")
        self._fixed = CollectionSpec(
            *("", self.number, placement.pooled, placement.names, placement.dims, placement.layout.features[0].key),
            *(
                placement.unit,
                self.input_dist.gather_width,
                self.input_dist.summed,
                placement.dtype,
                self.input_dist.id_type,
            ),
            *(placement.layout.weighted, self.need_indices),
            *("" if self.ranks == 1 else self.group.group_name, self.ranks),
        )[:-3]

    @property
    @untraced
    def spec(self) -> tuple[Any, ...]:
        if self.obstacle or not self.managed:
            return tuple(
                CollectionSpec(f"{self.name} runs TorchRec's own forward, because {self.obstacle or _UNMANAGED}")
            )
        local_shards = (self.local_shards.get(prefix) for prefix in ("mp", "dp"))
        divisor = self.ranks if get_gradient_division() else 1
        return (*self._fixed, divisor, *(() if each is None else each.spec(self.under_ddp) for each in local_shards))

    @untraced
    def __getitem__(self, name: str) -> Tensor:
        """The handle of a local shard's lookup, such as `mp_0`."""
        shards = self.local_shards[name[:2]]
        return (shards.flat_lookups if self.under_ddp else shards.lookups)[int(name[3:])].handle

    def inputs(self, outgoing: Outgoing, received: Sequence[Message]) -> dict[str, Tensor]:
        inputs = dict(outgoing.inputs)
        for prefix, shards in self.local_shards.items():
            inputs.update(shards.unpack(received if prefix == "mp" else [outgoing.data_parallel]))
        return inputs


def attribute_for(number: int) -> str:
    """Under this name, a batch holds the results of its input dist while its graph runs."""
    return f"_compilepath_received_{number}"


class CollectionsByKernels:
    """One module's collections, by `kernels` choice."""

    _of_module: ClassVar["WeakKeyDictionary[nn.Module, CollectionsByKernels]"] = WeakKeyDictionary()

    def __init__(self, module: nn.Module) -> None:
        self._module = ref(module)
        self._by_choice: dict[str, ShardedCollection] = {}

    @classmethod
    def of(cls, module: nn.Module) -> "CollectionsByKernels":
        if module not in cls._of_module:
            cls._of_module[module] = cls(module)
        return cls._of_module[module]

    @untraced
    def __getitem__(self, choice: str) -> ShardedCollection:
        if choice not in self._by_choice or not self._by_choice[choice].is_current():
            with torch.inference_mode(False):
                self._by_choice[choice] = ShardedCollection(self._module(), choice)
        return self._by_choice[choice]
