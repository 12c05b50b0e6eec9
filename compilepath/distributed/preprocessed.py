"""Hands a graph the results of the preprocessing modules that ran ahead of it."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.fx.experimental.symbolic_shapes import has_static_value

from compilepath._compat import shapes
from compilepath._compat.patches import swapped
from compilepath._compat.tracing import while_tracing
from compilepath.distributed.finder import CONSTANTS, TAKE_SIZES
from compilepath.distributed.sources import Preprocessed
from compilepath.frontend.inputs import varying_dims


def install_results(results: Iterable[Preprocessed], undo: ExitStack) -> None:
    by_module: dict[nn.Module, list[Preprocessed]] = {}
    for result in results:
        by_module.setdefault(result.module, []).append(result)
    for module, calls in by_module.items():
        undo.callback(shapes.unmark, shapes.mark_dynamic(varying_dims(calls)))
        undo.enter_context(swapped(module, "forward", _stand_in(module, module.forward, calls)))


def _stand_in(module: nn.Module, original: Callable[..., Any], calls: list[Preprocessed]) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        if _holds_size([args, kwargs]):
            while_tracing(_note_size, module)
            return original(*args, **kwargs)
        for call in calls:
            if _is_same(list(args), call.args) and _is_same(kwargs, call.kwargs):
                return call.value
        return original(*args, **kwargs)

    return forward


def _note_size(module: nn.Module) -> None:
    TAKE_SIZES.add(module)


def _holds_size(given: Any) -> bool:
    if type(given) in (list, tuple, dict):
        return any(_holds_size(each) for each in (given.values() if type(given) is dict else given))
    return isinstance(given, int) and not has_static_value(given)


def _is_same(given: Any, known: Any) -> bool:
    """Inside a trace. The model may have taken another turn than when its inputs were found."""
    if isinstance(known, CONSTANTS):
        return isinstance(given, CONSTANTS) and given == known
    if type(known) in (list, tuple):
        return type(given) is type(known) and len(given) == len(known) and all(map(_is_same, given, known))
    if type(known) is dict:
        return type(given) is dict and list(given) == list(known) and all(_is_same(given[k], known[k]) for k in known)
    return given is known
