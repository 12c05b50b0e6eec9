"""TorchRec's modules that remap ids. They count steps in Python, so traced, they would compile again on every one."""

from collections.abc import Callable
from typing import Any

from torchrec.modules.itep_modules import GenericITEPModule
from torchrec.modules.mc_modules import ManagedCollisionCollection

from compilepath.frontend import shim
from compilepath.frontend.traced import run_eagerly


def _keep_eager(cls: type) -> None:
    reason = shim.KEPT_EAGER[cls] = f"{cls.__name__} runs its own forward, because it keeps state in Python"

    def forward(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        return run_eagerly(reason, original, module, *args, **kwargs)

    shim.redirect(cls, "forward", forward)


def install() -> None:
    for cls in (ManagedCollisionCollection, GenericITEPModule):
        _keep_eager(cls)
