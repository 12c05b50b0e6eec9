"""The private parts of TorchRec's `WarmupOptimizer` and `GradientClippingOptimizer`."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor

from compilepath._compat.patches import swapped
from compilepath._compat.torchrec import private

_kind, _limit, _norm_type, _sharded = (
    private("torchrec.optim:GradientClippingOptimizer", name)
    for name in ("_clipping", "_max_gradient", "_norm_type", "_sharded_params")
)
_STEPPED = SimpleNamespace(step=lambda closure=None: None)


def clipping_of(clipper: Any) -> tuple[str, float, float, bool, bool]:
    """Its kind, limit and norm type; whether the norm spans ranks; and whether it is tracked, which 1.6 cannot."""
    tracks_norm = getattr(clipper, "_track_grad_norm", False)
    return _kind(clipper).value, float(_limit(clipper)), _norm_type(clipper), bool(_sharded(clipper)), tracks_norm


def note_norm(clipper: Any, norm: Tensor) -> None:
    clipper._last_total_grad_norm = norm


def step_alone(wrapper: Any) -> None:
    """Runs a wrapper's `step` without that of the optimizer inside."""
    with swapped(wrapper, "_optimizer", _STEPPED):
        wrapper.step()
