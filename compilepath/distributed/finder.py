"""Finds each sharded collection's input in the batch, by running the model once with zeros for embeddings.

Real values go through the model, so any Python in it works. Inputs are recognised by identity, and whatever the run
changed is put back.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from compilepath import batches
from compilepath._compat.torchrec_sharded import WRAPPED
from compilepath.distributed import fully_sharded, sources
from compilepath.distributed.collection import ShardedCollection
from compilepath.distributed.local_checks import LocalCheck
from compilepath.distributed.sources import ModelCall, Source
from compilepath.frontend.torchrec.batch import raw_bags
from compilepath.snapshot import Snapshot

CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
# Modules whose argument looked like a constant, until a trace showed it to be one of the batch's sizes.
TAKE_SIZES: "WeakSet[nn.Module]" = WeakSet()
_DEEPEST = 8
_BUILT = (
    "its input is computed in the forward pass. Pass it a part of the batch, or the result of a module without "
    "parameters that takes parts of the batch"
)


class CallSite(NamedTuple):
    """One call of a sharded collection."""

    collection: ShardedCollection
    source: Any  # a `Source`, or a string that says why it has none


class FoundInputs(NamedTuple):
    sites: list[CallSite]
    checks: list[tuple[LocalCheck, Source]]
    error: Exception | None = None  # that ended the run


class _Stop(BaseException):
    """Ends the run at a module that has no stand-in."""


def find_inputs(
    model: nn.Module,
    collections: Mapping[nn.Module, ShardedCollection],
    checks: Mapping[nn.Module, LocalCheck],
    forward: Callable[..., Any],
    call: ModelCall,
    device: torch.device,
) -> FoundInputs:
    finder, undo = _Finder(device), Snapshot()
    undo.add((call.args, call.kwargs), _DEEPEST)
    modules = modules_outside(model, collections)
    for _, module in modules:
        # Instance dicts are put back too, which removes the stand-ins below.
        (undo.add_shallow if module in collections else undo.add)(vars(module))
    undo.add(forward)
    finder.register(call.args, sources.ARGS)
    finder.register(call.kwargs, sources.KWARGS)
    try:
        fully_sharded.make_local([module for _, module in modules if module not in collections])
        for name, module in modules:
            if module in collections:
                vars(module)["forward"] = functools.partial(finder.look_up, collections[module])
            elif module in checks:
                vars(module)["forward"] = functools.partial(finder.check, checks[module], module.forward)
            elif next(module.parameters(), None) is None and collections.keys().isdisjoint(module.modules()):
                vars(module)["forward"] = functools.partial(finder.preprocess, name, module, module.forward)
        with torch.random.fork_rng([] if device.type == "cpu" else [device]), torch.compiler.set_stance("force_eager"):
            forward(*call.args, **call.kwargs)
    except _Stop:
        pass
    except Exception as error:
        return FoundInputs(finder.sites, finder.checks, error)
    finally:
        undo.restore()
    return FoundInputs(finder.sites, finder.checks)


def modules_outside(model: nn.Module, leaves: Any) -> list[tuple[str, nn.Module]]:
    """The model's named modules, without those inside the leaves."""
    found: dict[nn.Module, str] = {model: ""}
    waiting = deque([model])
    while waiting:
        parent = waiting.popleft()
        for name, child in () if parent in leaves else parent.named_children():
            if child not in found:
                found[child] = found[parent] if name == WRAPPED else f"{found[parent]}.{name}".lstrip(".")
                waiting.append(child)
    return [(name, module) for module, name in found.items()]


class _Finder:
    def __init__(self, device: torch.device) -> None:
        self.sites: list[CallSite] = []
        self.checks: list[tuple[LocalCheck, Source]] = []
        self._device = device
        self._known: dict[int, tuple[Any, Source | str]] = {}  # by id: the object, and its source or why it has none
        self._seen = Snapshot()

    def register(self, root: Any, source: Source | str) -> Any:
        """Notes how to reach each part of `root`, by the shortest way. Returns `root`."""
        self._seen.add(root, _DEEPEST)
        waiting, visited = deque([(root, source, 0)]), set()
        while waiting:
            value, source, depth = waiting.popleft()
            if isinstance(value, CONSTANTS) or id(value) in visited or (type(value) is tuple and not value):
                continue
            visited.add(id(value))
            if isinstance(source, Source) or id(value) not in self._known:
                self._known[id(value)] = (value, source)
            for key, member in batches.members(value).items() if depth < _DEEPEST else ():
                way = source if isinstance(source, str) else sources.member(source, key, batches.has_attributes(value))
                waiting.append((member, way, depth + 1))
        return root

    def _source_for(self, value: Any) -> Source | str:
        if isinstance(value, CONSTANTS):
            return sources.constant(value)
        _, source = self._known.get(id(value), (None, _BUILT))
        if isinstance(source, Source):
            unchanged = self._seen.is_unchanged(value)
            return source if unchanged else f"the forward pass changes {source.text} in place first"
        if type(value) not in (list, tuple, dict):
            return source
        items: dict[Any, Any] = {key: self._source_for(item) for key, item in batches.members(value).items()}
        return _first_reason(items.values()) or sources.container(type(value), items)

    def preprocess(
        self, name: str, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        origin = f"its input comes from {name!r}"
        given: list[Any] = [self._source_for(list(args)), self._source_for(kwargs)]
        reason = f"{origin}, which is passed a size of the batch" if module in TAKE_SIZES else _first_reason(given)
        if reason == _BUILT:
            reason = f"{origin}, which takes something that is computed in the forward pass"
        if reason:
            return self.register(forward(*args, **kwargs), reason)
        watched, random_state, buffers = Snapshot(), self._random_state(), list(module.buffers())
        watched.add(everything := [args, kwargs, buffers], _DEEPEST)
        result = forward(*args, **kwargs)
        if not watched.is_unchanged(everything) or list(map(id, module.buffers())) != list(map(id, buffers)):
            reason = f"{origin}, which changes its arguments or buffers"
        elif not all(map(torch.equal, random_state, self._random_state())):
            reason = f"{origin}, which draws random numbers"
        elif any(tensor.requires_grad for tensor in batches.find(result, reach=_DEEPEST)):
            reason = f"{origin}, whose result needs a gradient"
        return self.register(result, reason or sources.result_of(name, module, *given))

    def _random_state(self) -> list[Tensor]:
        on_device = [torch.cuda.get_rng_state(self._device)] if self._device.type == "cuda" else []
        return [torch.get_rng_state(), *on_device]

    def check(self, check: LocalCheck, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.get("input", kwargs.get("features"))
        check(given)
        if isinstance(source := self._source_for(given), Source):
            self.checks.append((check, source))
        return forward(*args, **kwargs)

    def look_up(self, collection: ShardedCollection, /, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        if collection.obstacle or len(given) != 1 or not isinstance(given[0], KeyedJaggedTensor):
            raise _Stop
        self.sites.append(CallSite(collection, self._source_for(given[0])))
        zeros = _zeros_for(collection, given[0])
        return (zeros, None) if collection.placement.collisions else zeros


def _first_reason(found: Iterable[Source | str]) -> str:
    return next((each for each in found if isinstance(each, str)), "")


def _zeros_for(collection: ShardedCollection, features: Any) -> Any:
    """A result of the right shapes. Raises `InvalidBatchError`."""
    placement, raw = collection.placement, raw_bags(features, weighted=False)
    inputs = collection.input_dist.pack_features(features).inputs

    def zeros(*size: int) -> Tensor:
        return torch.zeros(size, dtype=placement.dtype, device=placement.ranks.device, requires_grad=True).clone()

    if placement.pooled:
        values = zeros(len(inputs["gather_index"]), placement.layout.dim)
        return KeyedTensor(list(placement.names), list(placement.dims), values)
    return {
        name: JaggedTensor(
            zeros(len(inputs[f"ids_{index}"]), dim),
            inputs[f"ids_{index}"].to(raw.ids.dtype) if placement.need_indices else None,
            inputs["lengths"][:, index].to(raw.lengths.dtype).contiguous(),
        )
        for index, (name, dim) in enumerate(zip(placement.names, placement.dims))
    }
