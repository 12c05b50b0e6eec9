"""TorchRec's modules that remap ids. They count steps in Python, so traced, they would compile again on every one."""

from collections.abc import Callable
from typing import Any

from torchrec.modules.itep_modules import GenericITEPModule

from compilepath.frontend import shim
from compilepath.frontend.torchrec import collisions
from compilepath.frontend.traced import run_eagerly

_REASON = "GenericITEPModule runs its own forward, because it keeps state in Python"


def _forward(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    return run_eagerly(_REASON, original, module, *args, **kwargs)


def install() -> None:
    shim.KEPT_EAGER[GenericITEPModule] = _REASON
    shim.redirect(GenericITEPModule, "forward", _forward)
    collisions.install()
