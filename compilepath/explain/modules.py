"""Finds the modules that keep their own behaviour, because no adapter stands in for them."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from compilepath.adapters import shim
from compilepath.adapters.module_lookup import Form
from compilepath.explain.report import Fallback

_PLAIN_TABLES = (nn.Embedding, nn.EmbeddingBag)
_NO_ADAPTER = "None is needed unless it breaks the graph or its tables get dense gradients; then add an adapter."


def unadapted(modules: Sequence[tuple[str, nn.Module]], kernels: str) -> Iterator[Fallback]:
    covered: set[int] = set()  # the parts of a module that is adapted, or already reported as unknown
    for path, module in modules:
        path, name = path or "model", type(module).__name__
        bases = [cls for cls in type(module).__mro__ if "forward" in vars(cls)]
        known = next(filter(_is_adapted, bases), None)
        if known is not None and (known is not bases[0] or "forward" in vars(module)):
            reason = f"{name} overrides the forward of {known.__name__}, and is traced as it is written"
            yield Fallback(path, reason, "Its calls of super().forward() use our kernels. Look up rows only that way.")
        if (lookup := lookup_of(module, kernels)) and (obstacle := Form(*lookup.form).obstacle):
            yield Fallback(path, obstacle, "Remove that cause, and the module's lookups join the graph.")
        elif known is None and id(module) not in covered and _handles_ids(bases[0]):
            yield Fallback(path, f"{name} has no adapter, and is traced as it is written", _NO_ADAPTER)
        elif known is None:
            continue
        covered.update(map(id, module.modules()))


def lookup_of(module: Any, kernels: str) -> Any:
    return module._compilepath[kernels] if hasattr(type(module), "_compilepath") else None


def _is_adapted(cls: type) -> bool:
    code = getattr(vars(cls)["forward"], "__code__", None)
    return cls in _PLAIN_TABLES or (code is not None and code.co_filename == shim.__file__)


def _handles_ids(cls: Any) -> bool:
    """Whether this is a library's own building block for sparse features. Its models only put such blocks together."""
    if cls.__module__.startswith("fbgemm_gpu."):
        return True
    if not cls.__module__.startswith("torchrec.") or cls.__module__.startswith("torchrec.models."):
        return False
    return "JaggedTensor" in str(inspect.signature(cls.forward))
