"""Finds each sharded collection's input in the batch, by running the model once with zeros for embeddings.

Real values go through the model, so any Python in it works. Inputs are recognised by identity, and whatever the run
changed is put back.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from compilepath import batches
from compilepath.distributed.collection import ShardedCollection
from compilepath.distributed.local_checks import LocalCheck
from compilepath.distributed.sources import CallArguments, Constant, Container, Member, Preprocess, Source
from compilepath.frontend.torchrec.batch import key_order, raw_bags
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
    source: Source | None
    reason: str = ""  # why there is no source


class FoundInputs(NamedTuple):
    sites: list[CallSite]
    checks: list[tuple[LocalCheck, Source]]
    error: Exception | None = None  # that ended the run


class _Underivable(Exception):
    pass


class _Stop(BaseException):
    """Ends the run at a module that has no stand-in."""


def find_inputs(
    model: nn.Module,
    collections: Mapping[nn.Module, ShardedCollection],
    checks: Mapping[nn.Module, LocalCheck],
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    device: torch.device,
) -> FoundInputs:
    finder, undo = _Finder(device), Snapshot()
    undo.add((args, kwargs), _DEEPEST)
    modules = modules_outside(model, collections)
    for _, module in modules:
        # Instance dicts are put back too, which removes the stand-ins below.
        (undo.add_shallow if module in collections else undo.add)(vars(module))
    undo.add(forward)
    finder.register(args, CallArguments("args"))
    finder.register(kwargs, CallArguments("kwargs"))
    try:
        for name, module in modules:
            if module in collections:
                vars(module)["forward"] = functools.partial(finder.look_up, collections[module])
            elif module in checks:
                vars(module)["forward"] = functools.partial(finder.check, checks[module], module.forward)
            elif next(module.parameters(), None) is None and collections.keys().isdisjoint(module.modules()):
                vars(module)["forward"] = functools.partial(finder.preprocess, name, module, module.forward)
        with torch.random.fork_rng([] if device.type == "cpu" else [device]), torch.compiler.set_stance("force_eager"):
            forward(*args, **kwargs)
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
                found[child] = found[parent] if name == "_dmp_wrapped_module" else f"{found[parent]}.{name}".lstrip(".")
                waiting.append(child)
    return [(name, module) for module, name in found.items()]


class _Finder:
    def __init__(self, device: torch.device) -> None:
        self.sites: list[CallSite] = []
        self.checks: list[tuple[LocalCheck, Source]] = []
        self._device = device
        self._known: dict[int, tuple[Any, Source | str]] = {}  # by id: the object, and its source or why it has none
        self._seen = Snapshot()

    def register(self, root: Any, source: Source | str) -> None:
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
                inner = source if isinstance(source, str) else Member(source, key, batches.has_attributes(value))
                waiting.append((member, inner, depth + 1))

    def _source_for(self, value: Any) -> Source:
        if isinstance(value, CONSTANTS):
            return Constant(value)
        _, source = self._known.get(id(value), (None, _BUILT))
        if isinstance(source, Source):
            if not self._seen.is_unchanged(value):
                raise _Underivable(f"the forward pass changes {source} in place first")
            return source
        if type(value) in (list, tuple, dict):
            return Container(type(value), {key: self._source_for(item) for key, item in batches.members(value).items()})
        raise _Underivable(source)

    def preprocess(
        self, name: str, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        source: Source | str
        try:
            if module in TAKE_SIZES:
                raise _Underivable(f"its input comes from {name!r}, which is passed a size of the batch")
            source = Preprocess(name, module, self._source_for(list(args)), self._source_for(kwargs))
        except _Underivable as obstacle:
            source = str(obstacle)
            if source == _BUILT:
                source = f"its input comes from {name!r}, which takes something that is computed in the forward pass"
            return self._registered(forward(*args, **kwargs), source)
        watched, random_state = Snapshot(), self._random_state()
        everything = [args, kwargs, list(module.buffers())]
        watched.add(everything, _DEEPEST)
        result = forward(*args, **kwargs)
        if not watched.is_unchanged(everything) or list(map(id, module.buffers())) != list(map(id, everything[2])):
            source = f"its input comes from {name!r}, which changes its arguments or buffers"
        elif not all(map(torch.equal, random_state, self._random_state())):
            source = f"its input comes from {name!r}, which draws random numbers"
        elif any(tensor.requires_grad for tensor in batches.find(result, reach=_DEEPEST)):
            source = f"its input comes from {name!r}, whose result needs a gradient"
        return self._registered(result, source)

    def _registered(self, result: Any, source: Source | str) -> Any:
        self.register(result, source)
        return result

    def _random_state(self) -> list[Tensor]:
        on_device = [torch.cuda.get_rng_state(self._device)] if self._device.type == "cuda" else []
        return [torch.get_rng_state(), *on_device]

    def check(self, check: LocalCheck, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.get("input", kwargs.get("features"))
        check(given)
        with contextlib.suppress(_Underivable):
            self.checks.append((check, self._source_for(given)))
        return forward(*args, **kwargs)

    def look_up(self, collection: ShardedCollection, /, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        if collection.obstacle or len(given) != 1 or not isinstance(given[0], KeyedJaggedTensor):
            raise _Stop
        try:
            self.sites.append(CallSite(collection, self._source_for(given[0])))
        except _Underivable as obstacle:
            self.sites.append(CallSite(collection, None, str(obstacle)))
        return _zeros_for(collection, given[0])


def _zeros_for(collection: ShardedCollection, features: Any) -> Any:
    """A result of the right shapes. Raises `InvalidBatchError`."""
    placement, raw = collection.placement, raw_bags(features, collection.placement.layout.weighted)
    inputs = collection.input_dist.pack(key_order(features), raw).inputs

    def zeros(*size: int) -> Tensor:
        return torch.zeros(size, dtype=placement.dtype, device=collection.device, requires_grad=True).clone()

    if placement.pooled:
        values = zeros(len(inputs["gather_index"]), placement.layout.dim)
        return KeyedTensor(list(placement.names), list(placement.dims), values)
    return {
        name: JaggedTensor(
            zeros(len(inputs[f"ids_{index}"]), dim),
            inputs[f"ids_{index}"].to(raw.ids.dtype) if collection.need_indices else None,
            inputs["lengths"][:, index].to(raw.lengths.dtype).contiguous(),
        )
        for index, (name, dim) in enumerate(zip(placement.names, placement.dims))
    }
