"""Says how each embedding module of a model will be traced. It reads the model and changes nothing."""

import sys
from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple

from torch import nn

from compilepath import frontend
from compilepath.frontend.module_lookup import ModuleLookup, ModuleSpec
from compilepath.frontend.shim import KEPT_EAGER, REDIRECTED

_PLAIN = (nn.Embedding, nn.EmbeddingBag)
_LIBRARIES = ("torchrec.modules.", "torchrec.distributed.", "torchrec.quant.", "fbgemm_gpu.")
_EMBEDDING_WORDS = ("Embedding", "Collision", "Pool")


class Support(Enum):
    ADAPTED = "adapted"
    SUBCLASS = "subclass"  # of an adapted class, with a `forward` of its own
    OBSTRUCTED = "obstructed"  # of an adapted class, but set up in a way that the adapter cannot serve
    UNSUPPORTED = "stranger"  # an embedding module of TorchRec or FBGEMM that has no adapter


class Finding(NamedTuple):
    path: str
    module: nn.Module
    support: Support
    reason: str
    lookup: ModuleLookup | None  # `.tables` has its tables and kernels; FBGEMM's also has `.fbgemm_reason`


def survey(model: nn.Module, kernels: str = "auto") -> list[Finding]:
    frontend.install()
    return list(_findings("", model, kernels))


def _findings(path: str, module: nn.Module, kernels: str) -> Iterator[Finding]:
    finding = _finding(path, module, kernels)
    if finding:
        yield finding
    if hasattr(module, "_compilepath_remapper") or _is_sharded(module):  # its adapter runs the modules inside it
        return
    if not finding or (finding.lookup is None and finding.support != Support.OBSTRUCTED):
        for name, child in module.named_children():
            yield from _findings(f"{path}.{name}" if path else name, child, kernels)


def _finding(path: str, module: nn.Module, kernels: str) -> Finding | None:
    name = type(module).__name__
    base: Any = next((cls for cls in type(module).__mro__ if cls in _PLAIN or cls in REDIRECTED), None)
    if base is None:
        if any(_is_embedding_class(cls) for cls in type(module).__mro__):
            return Finding(path, module, Support.UNSUPPORTED, f"{name} has no adapter, so its own forward runs", None)
        return None
    if base in KEPT_EAGER:
        return Finding(path, module, Support.UNSUPPORTED, KEPT_EAGER[base], None)
    if (remapper := getattr(module, "_compilepath_remapper", None)) and remapper.obstacle:
        return Finding(path, module, Support.OBSTRUCTED, remapper.obstacle, None)
    lookups = getattr(module, "_compilepath", None)
    lookup = None if lookups is None else lookups[kernels]
    if lookup and _is_sharded(module):
        support = Support.OBSTRUCTED if lookup.obstacle else Support.ADAPTED
        return Finding(path, module, support, lookup.obstacle and lookup.why_eager(), None)
    if lookup and (obstacle := ModuleSpec(*lookup.spec).obstacle):
        return Finding(path, module, Support.OBSTRUCTED, obstacle, None)
    if type(module).forward is not base.forward or "forward" in vars(module):
        return Finding(
            path, module, Support.SUBCLASS, f"{name} overrides {base.__name__}.forward, and keeps it", lookup
        )
    return Finding(path, module, Support.ADAPTED, "", lookup)


def _is_sharded(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torchrec.distributed.types"), "ShardedModule", ()))


def _is_embedding_class(cls: type) -> bool:
    return cls.__module__.startswith(_LIBRARIES) and any(word in cls.__name__ for word in _EMBEDDING_WORDS)
