"""The batches that compiled code tends to get wrong, derived from one example."""

from collections.abc import Callable
from typing import Any

import torch

from compilepath import frontend
from compilepath.compiler.gradients import loss_in
from compilepath.errors import log
from compilepath.explain.calls import CallArgs, CallTarget, copied
from compilepath.explain.samples import Samples
from compilepath.export.replica import unwrap
from compilepath.snapshot import restored
from compilepath.testing.draw import Draw
from compilepath.testing.redraw import redrawn


def awkward_batches(model: Any, example: Any, *, loss_fn: Callable[..., Any] | None = None) -> dict[str, CallArgs]:
    """By name, the arguments of calls: the example, one sample, more samples, empty features, no ids, long bags and
    other per-feature batch sizes, as far as the example has such parts.

    A batch on which the model fails in eager, or has no finite loss, is left out with a logged warning.

    Args:
        model, loss_fn: As for `assert_one_graph`.
        example: One batch, or a tuple with the arguments of one call.
    """
    target = CallTarget(unwrap(model), loss_fn)
    if not target.is_one_batch(example):
        raise TypeError("example must be one batch, or a tuple with the arguments of one call")
    return derive(target, target.calls(example)[0])


def derive(target: CallTarget, arguments: CallArgs) -> dict[str, CallArgs]:
    if target.sharded is not None:
        raise TypeError("the model is sharded, so give every rank a list of batches; none are derived from an example")
    frontend.install()
    example = Samples(target, arguments)
    if not (samples := example.count):
        raise ValueError("the example has no samples to derive other batches from")
    recipes: dict[str, tuple[int, Any]] = {
        "more samples": (2 * samples + 3, ""),
        "one sample": (1, ""),
        "empty features": (samples + 1, "empty features"),
        "no ids": (samples + 2, "no ids"),
        "long bags": (samples + 3, "long bags"),
        "other per-feature batch sizes": (samples + 4, "bag counts"),
    }
    batches = {"example": arguments}
    with restored(target.owner, optimizer_state=False), torch.no_grad():
        was_finite = _is_finite(target.function(*copied(arguments)))
        for name, recipe in recipes.items():
            objection = None
            for keep_fixed in (False, True) if recipe[1] else (False,):
                draw = Draw(samples, *recipe, keep_fixed)
                batch = redrawn(example, draw)
                if (draw.changed or not draw.change) and not (objection := _objection(target, batch, was_finite)):
                    batches[name] = batch
                    break
            if objection:
                log.warning("compilepath: the batch with %s is left out, because in eager %s", name, objection)
    return batches


def _objection(target: CallTarget, arguments: CallArgs, was_finite: bool) -> str | None:
    try:
        output = target.function(*copied(arguments))
    except Exception as error:
        return f"it raises {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return "its result is not finite" if was_finite and not _is_finite(output) else None


def _is_finite(output: Any) -> bool:
    loss = loss_in(output)
    return loss is None or bool(loss.isfinite().all())
