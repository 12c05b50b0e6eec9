"""One sharded collection, as input dists and graphs see it."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import torch
from torch import Tensor, nn
from torchrec.distributed.comm_ops import get_gradient_division

from compilepath._compat.torchrec_sharded import lookups_of
from compilepath._compat.tracing import untraced
from compilepath.distributed.collisions import ShardRemapper
from compilepath.distributed.input_dist import InputDist, Message, Outgoing
from compilepath.distributed.local_shards import LocalShards
from compilepath.distributed.output_dist import Codec
from compilepath.distributed.placement import read_placement
from compilepath.distributed.spans import carrier
from compilepath.distributed.wrappers import collection_in
from compilepath.embedding.launch.select import kernels_for
from compilepath.embedding.ops.exchange import ticket_for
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
    summed: tuple[Any, ...] = ()  # `InputDist.summed`
    divides: bool = False  # some of the summed columns are means
    positions: tuple[str, ...] | None = None  # the keys that have position weights
    remaps: bool = False
    dtype: torch.dtype = torch.float32
    id_type: torch.dtype = torch.int64
    weighted: bool = False
    need_indices: bool = False
    group: str = ""
    ranks: int = 1
    gradient_divisor: int = 1
    codecs: tuple[Any, ...] = ()  # forward and backward, if either is quantized
    mp: tuple[Any, ...] = ()  # a `GroupSpec` for each group of model-parallel shards
    dp: tuple[Any, ...] = ()  # and of data-parallel tables


class ShardedCollection:
    by_number: ClassVar["WeakValueDictionary[int, ShardedCollection]"] = WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, module: Any, choice: str) -> None:
        self.module, self.number, self.name = ref(module), next(self._numbers), type(module).__name__
        self.attribute = attribute_for(self.number)
        self.by_number[self.number] = self
        self.obstacle, self.explained = "", False
        self._lookups = lookups_of(collection_in(module))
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
        return self._lookups == lookups_of(collection_in(self.module()))

    def _read(self, module: Any, choice: str) -> None:
        placement = self.placement = read_placement(module)
        ranks, layout = placement.ranks, placement.layout
        kernels = kernels_for(choice, ranks.device)
        if kernels is None:
            raise Unfusable(f"kernels={choice!r} serves no tables on {ranks.device}")
        self.input_dist = InputDist(placement, kernels)
        for prefix, present in (("mp", any(placement.pieces)), ("dp", placement.replicated)):
            if present:
                self.local_shards[prefix] = LocalShards(collection_in(module), placement, prefix == "dp", choice)
        if placement.collisions:
            self._remapper = ShardRemapper(module, placement)
        self._fixed = CollectionSpec(
            number=self.number,
            pooled=placement.pooled,
            names=placement.names,
            dims=placement.dims,
            first_key=layout.features[0].key,
            unit=placement.unit,
            gather_width=self.input_dist.gather_width,
            summed=self.input_dist.summed,
            divides=self.input_dist.divides,
            positions=None if placement.positions is None else tuple(placement.positions),
            remaps=bool(placement.collisions),
            dtype=placement.dtype,
            id_type=self.input_dist.id_type,
            weighted=placement.sends_weights,
            need_indices=placement.need_indices,
            group="" if ranks.size == 1 else ranks.group.group_name,
            ranks=ranks.size,
            codecs=() if placement.codecs == (Codec(), Codec()) else tuple(map(tuple, placement.codecs)),
        )

    @property
    @untraced
    def spec(self) -> tuple[Any, ...]:
        if self.obstacle or not self.managed:
            return tuple(CollectionSpec(self.why_eager()))
        groups: dict[str, Any] = {prefix: shards.spec(self.under_ddp) for prefix, shards in self.local_shards.items()}
        divisor = self._fixed.ranks if get_gradient_division() else 1
        return tuple(self._fixed._replace(gradient_divisor=divisor, **groups))

    def why_eager(self) -> str:
        return f"{self.name} runs TorchRec's own forward, because {self.obstacle or _UNMANAGED}"

    @untraced
    def __getitem__(self, name: str) -> Tensor:
        """The handle of a local shard's lookup, such as `mp_0`, or the token of the `remapper`."""
        if name == "remapper":
            return self._remapper.token
        prefix, _, index = name.partition("_")
        return self.local_shards[prefix].lookups_for(self.under_ddp)[int(index)].handle

    def inputs(self, outgoing: Outgoing, received: Sequence[Message]) -> dict[str, Tensor]:
        inputs = dict(outgoing.inputs)
        for prefix, shards in self.local_shards.items():
            unpacked, leaving = shards.unpack(received if prefix == "mp" else [outgoing.data_parallel])
            if prefix == "mp":
                inputs["splits"] = carrier(ticket_for(outgoing.arriving, leaving))
            inputs.update({f"{prefix}_{name}": tensor for name, tensor in unpacked.items() if tensor is not None})
        return inputs


def attribute_for(number: int) -> str:
    """Under this name, a batch holds the results of its input dist while its graph runs."""
    return f"_compilepath_received_{number}"


class CollectionsByKernels:
    """One module's `ShardedCollection` for each `kernels` choice."""

    _known: ClassVar["WeakKeyDictionary[nn.Module, dict[str, ShardedCollection]]"] = WeakKeyDictionary()

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    @untraced
    def __getitem__(self, choice: str) -> ShardedCollection:
        known = self._known.setdefault(self._module, {})
        if choice not in known or not known[choice].is_current():
            with torch.inference_mode(False):
                known[choice] = ShardedCollection(self._module, choice)
        return known[choice]
