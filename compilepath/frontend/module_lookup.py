"""Keeps a lookup in step with the module that owns its tables."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from compilepath._compat.modules import GLOBAL_MODULE_HOOKS, children_of, hooks_of, parameters_of
from compilepath._compat.tracing import untraced
from compilepath.embedding.launch import Kernels
from compilepath.embedding.launch.select import kernels_for
from compilepath.embedding.spec import Layout
from compilepath.embedding.tables import TableSet
from compilepath.frontend import shim
from compilepath.guard import Guard
from compilepath.kernels.variant import TABLE_TYPES
from compilepath.optim.backward import TrainedLookup

WIDEST = 1 << 16  # kernels keep several rows on a thread's stack
_PLAIN_OPTIONS = {"max_norm": None, "padding_idx": None, "scale_grad_by_freq": False}


class Unfusable(Exception):
    """The module must run its own `forward`. The message says why."""


class ModuleSpec(NamedTuple):
    """All that a graph depends on. It is guarded as a plain tuple."""

    obstacle: str = ""
    dim: int = 0
    features: int = 0
    first_key: str = ""
    weighted: bool = False
    trainable: bool = False
    details: tuple[Any, ...] = ()  # the adapter's own

    @classmethod
    def of(cls, layout: Layout, trainable: bool, details: tuple[Any, ...]) -> "ModuleSpec":
        return cls("", layout.dim, len(layout.features), layout.features[0].key, layout.weighted, trainable, details)


class Exportable(NamedTuple):
    """What export copies from a module."""

    layout: Layout
    weights: Sequence[Tensor]  # a matrix for each table; of bytes if it has a `TableSpec.storage`
    details: tuple[Any, ...]
    parts: Sequence[nn.Module] = ()  # table modules inside it that these tables stand for


class ModuleLookup(TrainedLookup):
    def __init__(self, module: object, choice: str) -> None:
        super().__init__()
        self.module, self.choice = ref(module), choice
        self._guard: Guard | None = None
        self._spec: tuple[Any, ...] = ()
        self.explained = False

    @abstractmethod
    def read(self, module: Any, guard: Guard) -> TableSet:
        """Everything that it reads from the module goes through `guard`. Raises `Unfusable`."""

    def details(self, module: Any) -> tuple[Any, ...]:
        """Constants that the adapter's traced code needs. Called after `read`."""
        return ()

    def exportable(self, module: Any) -> Exportable:
        """Raises `Unfusable`."""
        spec = ModuleSpec(*self.spec)
        if spec.obstacle:
            raise Unfusable(spec.obstacle)
        return Exportable(self.tables.layout, self.tables.weights, spec.details)

    def kernels_on(self, weights: Sequence[Tensor]) -> Kernels:
        devices = {weight.device for weight in weights}
        kernels = kernels_for(self.choice, weights[0].device) if len(devices) == 1 else None
        if kernels is None:
            raise Unfusable(f"kernels={self.choice!r} serves no tables on {sorted(map(str, devices))}")
        return kernels

    @property
    def spec(self) -> tuple[Any, ...]:
        self.refresh()
        return self._spec

    def refresh(self) -> None:
        module = self.module()
        if module is None or (self._guard is not None and self._guard.holds()):
            return
        guard = Guard()
        try:
            with torch.inference_mode(False):
                self.tables = self.read(module, guard)
            trainable = any([guard.trainable(weight) for weight in self.tables.parameters])  # noqa: C419
            trainable = trainable or self.tables.own_update is not None
            self._spec = tuple(ModuleSpec.of(self.tables.layout, trainable, self.details(module)))
        except Unfusable as obstacle:
            self._spec = tuple(ModuleSpec(f"{type(module).__name__} runs its own forward, because {obstacle}"))
        self._guard = guard


def read_tables(tables: nn.Module, expected: type[nn.Module], guard: Guard) -> dict[str, Tensor]:
    """The weights in a `ModuleDict` of tables."""
    if any([guard.size(hooks) for hooks in GLOBAL_MODULE_HOOKS]):  # noqa: C419
        raise Unfusable("a global module hook is registered")
    if not guard.values(children_of(tables)):
        raise Unfusable("it has no tables")
    return {name: _read_table(name, table, expected, guard) for name, table in children_of(tables).items()}


def read_weight(name: str, weight: Any, guard: Guard) -> Tensor:
    if type(weight) not in (nn.Parameter, Tensor) or not weight.is_leaf:
        raise Unfusable(f"the weight of table {name!r} is not a plain parameter")
    guard.memory(weight)
    if weight.dtype not in TABLE_TYPES or not weight.is_contiguous() or not weight.size(-1):
        raise Unfusable(f"table {name!r} is not a contiguous float32, float16 or bfloat16 matrix")
    if weight.dim() == 2 and weight.size(1) > WIDEST:
        raise Unfusable(f"table {name!r} has more than {WIDEST} columns")
    return weight


def _read_table(name: str, table: nn.Module, expected: type[nn.Module], guard: Guard) -> Tensor:
    if guard.class_of(table) is not expected or guard.item(vars(table), "forward") is not None:
        raise Unfusable(f"table {name!r} is not a plain {expected.__name__}")
    if any([guard.size(hooks) for hooks in hooks_of(table)]):  # noqa: C419
        raise Unfusable(f"table {name!r} has a module hook")
    for option in (*_PLAIN_OPTIONS, "sparse", "mode"):
        guard.item(vars(table), option)
    for option, plain in _PLAIN_OPTIONS.items():
        if getattr(table, option) != plain:
            raise Unfusable(f"table {name!r} sets {option}")
    return read_weight(name, guard.item(parameters_of(table), "weight"), guard)


class Lookups:
    """One module's lookups, by `kernels` choice."""

    def __init__(self, module: nn.Module, kind: type[ModuleLookup]) -> None:
        self._module, self._kind = ref(module), kind
        self._by_choice: dict[str, ModuleLookup] = {}

    @untraced
    def __getitem__(self, choice: str) -> ModuleLookup:
        if choice not in self._by_choice:
            self._by_choice[choice] = self._kind(self._module(), choice)  # type: ignore[arg-type]
        return self._by_choice[choice]


def adapt(cls: type[nn.Module], kind: type[ModuleLookup], forward: Callable[..., Any]) -> None:
    """Gives a class of table modules its lookup, and `forward(original, module, ...)` as its stand-in."""
    known: WeakKeyDictionary[nn.Module, Lookups] = WeakKeyDictionary()
    shim.expose(cls, lambda module: known.get(module) or known.setdefault(module, Lookups(module, kind)))
    shim.redirect(cls, "forward", forward)
