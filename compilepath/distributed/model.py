"""TorchRec's `DistributedModelParallel`. Implements `ShardedModel`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.types import Awaitable, ShardedModule

from compilepath import batches, frontend
from compilepath._compat import distributed
from compilepath._compat.patches import swapped
from compilepath._compat.torchrec_sharded import lookups_of, rewrap, wrapped_by
from compilepath.distributed import data_parallel, fully_sharded, streams
from compilepath.distributed.collection import CollectionsByKernels, ShardedCollection
from compilepath.distributed.finder import TAKE_SIZES, FoundInputs, find_inputs, modules_outside
from compilepath.distributed.local_checks import CHECKED, LocalCheck
from compilepath.distributed.placement import ranks_of
from compilepath.distributed.sources import ModelCall
from compilepath.distributed.sparse_data_dist import SparseDataDist
from compilepath.distributed.wrappers import collection_in
from compilepath.errors import InvalidBatchError, warn_slow

_REMEMBERED_CALLS = 8
_running: list[nn.Module] = []


class Sharded:
    """Makes no collective call until its first input dist."""

    def __init__(self, model: nn.Module, wrappers: Sequence[Any], kernels: str, replays: bool) -> None:
        if len(wrappers) > 1:
            raise NotImplementedError("the model holds several DistributedModelParallel modules; compile each alone")
        self.module, self._wrapper, self._kernels = model, wrappers[0], kernels
        if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
            raise NotImplementedError(
                "FullyShardedDataParallel is not supported; shard the dense part with fully_shard"
            )
        self.sharding_group = ranks_of(self._wrapper, self._wrapper.device)
        self.ranks, self._replays = self.sharding_group.everyone, replays
        self.stream, self._copier = streams.SideStream(self.ranks.device), streams.Copier(self.ranks.device)
        frontend.install()
        self._wrapped: Any = None
        self._collections: dict[nn.Module, ShardedCollection] = {}
        self._found: dict[tuple[Any, object], FoundInputs] = {}
        self._explained: set[str] = set()
        self._failure = data_parallel.LoneFailure(self.ranks)
        self._fsdp_units = fully_sharded.units_among(model.modules())
        self.unpipelined: dict[str, str] = {}  # by a collection's name, why

    def _read(self) -> None:
        """Not before the first call: `init_data_parallel` may come after compiling."""
        wrapped = wrapped_by(self._wrapper)
        if wrapped is self._wrapped and all(collection.is_current() for collection in self._collections.values()):
            return
        self._inner = wrapped.module if isinstance(wrapped, DistributedDataParallel) else wrapped
        sharded = {module for module in self._inner.modules() if isinstance(module, ShardedModule)}
        outside = modules_outside(self._inner, sharded)
        self._modules = {module for _, module in outside}
        self._fsdp_units = fully_sharded.units_among(self.module.modules())
        self._checks = {each: LocalCheck(name, each, self._kernels) for name, each in outside if type(each) in CHECKED}
        named = {module: name for name, module in outside if module in sharded}
        self._collections = {module: CollectionsByKernels(module)[self._kernels] for module in named}
        self._reducers = [] if wrapped is self._inner else [wrapped]
        parameters = [parameter for each in self._reducers for parameter in distributed.reduced_parameters(each)]
        self._stock: dict[nn.Module, Callable[..., Any]] = {}
        # A shard's obstacle is known to its rank alone, but all ranks must take the same path.
        everyones = self.ranks.gather([collection.obstacle for collection in self._collections.values()])
        for (module, collection), obstacles in zip(self._collections.items(), zip(*everyones)):
            collection.name = f"sharded module {named[module]!r}"
            collection.obstacle = next(filter(None, obstacles), "")
            if not collection.obstacle and collection.placement.ranks.group is not self.sharding_group.group:
                collection.obstacle = "it has a process group of its own"
            if collection.obstacle:
                collection.explained, self._stock[module] = True, _waiting(module.forward)
                self._explain(f"{collection.why_eager()}.")
            elif shards := collection.local_shards.get("dp"):
                self._reducers += [
                    each for each in lookups_of(collection_in(module)) if isinstance(each, DistributedDataParallel)
                ]
                parameters += [table for lookup in shards.lookups for table in lookup.tables.parameters]
        self._replicas, self._wrapped = data_parallel.Replicas(parameters, self.ranks), wrapped
        self._found.clear()

    def start(
        self,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        arrived: streams.Event = None,
        under_ddp: bool = False,
    ) -> SparseDataDist:
        self._failure.require_none()
        self._read()
        device = self.ranks.device
        if arrived is None and device.type == "cuda":
            if under_ddp or any(tensor.is_cuda for tensor in batches.find((args, kwargs))):
                arrived = streams.mark(device)
            else:  # copied on a side stream, the batch is sent on without waiting for the running step
                (args, kwargs), arrived = self._copier.send((args, kwargs))
        return SparseDataDist(self, forward, args, kwargs, arrived, under_ddp)

    def call(
        self, eager: Callable[..., Any], compiled: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if any(vars(each) is vars(self._wrapper) for each in _running):  # a step's loss_fn calls the compiled model
            return eager(*args, **kwargs)
        with self.start(eager, args, kwargs, under_ddp=True):
            return distributed.run_in_place_of(self._reducers, lambda: compiled(*args, **kwargs))

    @property
    def needs_eager(self) -> str:
        return fully_sharded.NEEDS_EAGER if self._fsdp_units else ""

    @property
    def fused_optimizer(self) -> Any:
        return self._wrapper.fused_optimizer

    def is_replicated(self, parameter: Tensor) -> bool:
        return parameter in self._replicas

    def average(self, parameters: Sequence[Tensor], grads: Sequence[Any]) -> list[Any]:
        self._explain_unused_hooks()
        return self._replicas.average(parameters, grads)

    def finish_backward(self) -> None:
        self._explain_unused_hooks()
        self._replicas.finish_backward()

    def rest(self) -> None:
        """Takes `DistributedDataParallel` off the parameters until its next call, which builds its reducer anew."""
        self._read()
        for reducer in self._reducers:
            data_parallel.suspend(reducer)

    def _explain_unused_hooks(self) -> None:
        if any(map(distributed.communication_hooks, self._reducers)):
            self._explain("gradients are averaged at full precision: a step runs no DDP communication hook.")

    def _explain(self, message: str) -> None:
        if message not in self._explained:
            self._explained.add(message)
            warn_slow(message, always=True)

    # `SparseDataDist` calls the rest.

    def mode(self) -> object:
        """When this changes, the inputs must be found again."""
        return self.module.training, tuple(id(each) for each in TAKE_SIZES if each in self._modules)

    def pads(self) -> bool:
        """Only training is replayed, and evaluation often has larger batches."""
        return self._replays and self.module.training

    def known_inputs(self, forward: Callable[..., Any]) -> FoundInputs | None:
        return self._found.get((forward, self.mode()))

    def find_inputs(self, forward: Callable[..., Any], call: ModelCall) -> FoundInputs:
        """The calls whose input is known ahead, on all ranks alike. If this rank could not tell, only its error."""
        key = (forward, self.mode())
        usable = [collection for collection in self._collections.values() if not collection.obstacle]
        if not usable and not self._checks:
            return FoundInputs([], [])
        with ExitStack() as undo:
            self._bypass_ddp(undo)
            sites, checks, error = find_inputs(
                self.module, self._collections, self._checks, forward, call, self.ranks.device
            )
        unseen = [collection for collection in usable if all(site.collection is not collection for site in sites)]
        is_bad = isinstance(error, InvalidBatchError)
        if not is_bad and not unseen:
            error = None  # what follows the lookups may well object to zeros
        texts = [(site.collection.name, getattr(site.source, "text", None)) for site in sites]
        all_texts, failed, bad = zip(*self.ranks.gather((texts, error is not None, is_bad)))
        if any(bad) or any(failed) != all(failed):
            return FoundInputs([], [], error)

        agreed = []
        for index, site in enumerate(sites):
            if isinstance(site.source, str):
                self._explain_unpipelined(site.collection, site.source)
            elif any(theirs[index : index + 1] != [texts[index]] for theirs in all_texts):
                self._explain_unpipelined(site.collection, "the ranks get its input in different ways")
            elif site not in agreed:
                agreed.append(site)
        for collection in unseen if error is not None else ():
            self._explain_unpipelined(collection, f"the search for its input ended in {error!r}")
        if sites or error is None:
            if len(self._found) >= _REMEMBERED_CALLS:
                del self._found[next(iter(self._found))]
            self._found[key] = FoundInputs(agreed, checks)
        return FoundInputs(agreed, checks)

    def _explain_unpipelined(self, collection: ShardedCollection, reason: str) -> None:
        self.unpipelined[collection.name] = f"runs unpipelined, with its input dist inside the graph, because {reason}"
        self._explain(f"{collection.name} {self.unpipelined[collection.name]}.")

    def take_over(self, undo: ExitStack, under_ddp: bool) -> None:
        self._failure.require_none()
        self._read()
        for reducer in self._reducers:
            (data_parallel.stand_by if under_ddp else data_parallel.suspend)(reducer)
        self._bypass_ddp(undo)
        for collection in self._collections.values():
            collection.managed, collection.under_ddp = True, under_ddp
            undo.callback(setattr, collection, "managed", False)
        for module, forward in self._stock.items():
            undo.enter_context(swapped(module, "forward", forward))

    def _bypass_ddp(self, undo: ExitStack) -> None:
        undo.callback(rewrap, self._wrapper, wrapped_by(self._wrapper))
        rewrap(self._wrapper, self._inner)
        _running.append(self._wrapper)
        undo.callback(_running.remove, self._wrapper)

    def note_failure(self, error: BaseException) -> None:
        is_shared = self.ranks.size == 1 or getattr(error, "on_every_rank", False)
        if not is_shared or not fully_sharded.recover(self._fsdp_units):
            self._failure.note(error)


def _waiting(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Runs outside any graph. It gives real results, since Dynamo cannot trace TorchRec's lazy ones."""

    def waited(result: Any) -> Any:
        if type(result) is tuple:
            return tuple(map(waited, result))
        return result.wait() if isinstance(result, Awaitable) else result

    return torch.compiler.disable(lambda *args, **kwargs: waited(forward(*args, **kwargs)))
