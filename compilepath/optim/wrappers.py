"""Optimizers that do something around another's step: clip its gradients before, or move a schedule on after."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from compilepath.guard import Guard
from compilepath.optim.slots import CONTAINERS


class Clipping(NamedTuple):
    max_norm: float | None = None
    max_value: float | None = None
    obstacle: str = ""


# Filled by adapters, by exact class. Each class is among the `CONTAINERS` too.
SCHEDULES: dict[type, Callable[[Any], None]] = {}  # what its `step` does after the inner one
CLIPPERS: dict[type, Callable[[Any], Clipping]] = {}
NORM_READERS: dict[type, Callable[[Any, Tensor], None]] = {}  # gives a clipper the norm that it would have found


class Wrappers:
    """Those of one step. Its optimizers update the `stepped` parameters, some of them `by_row` or none."""

    def __init__(self, optimizers: Sequence[Optimizer], stepped: list[Tensor], by_row: bool, guard: Guard) -> None:
        found = list(_containers(optimizers))
        self.schedules = [each for each in found if type(each) in SCHEDULES]
        wanted = [(each, guard.value(CLIPPERS[type(each)], each)) for each in found if type(each) in CLIPPERS]
        wanted = [(each, clipping) for each, clipping in wanted if clipping != Clipping()]
        self._clipper: Any = wanted[0][0] if wanted else None
        self.clipping: Clipping = wanted[0][1] if wanted else Clipping()
        self.obstacle, name = self.clipping.obstacle, type(self._clipper).__name__
        if self._clipper is None or self.obstacle:
            return
        clipped = {id(parameter) for group in self._clipper.param_groups for parameter in group["params"]}
        if len(wanted) > 1 or not clipped.issuperset(map(id, stepped)):
            self.obstacle = f"a {name} clips only some of the parameters"
        elif by_row and self.clipping.max_value is not None:
            self.obstacle = f"a {name} clips the values of a table's gradient"
        elif not stepped:
            self.clipping = Clipping()

    def finish_step(self, norm: Tensor | None) -> None:
        if norm is not None and self.clipping.max_norm is not None:
            NORM_READERS[type(self._clipper)](self._clipper, norm.clone())
        for each in self.schedules:
            SCHEDULES[type(each)](each)


def _containers(optimizers: Iterable[Any]) -> Iterator[Any]:
    """In the order in which their steps end."""
    for each in optimizers:
        if type(each) in CONTAINERS:
            yield from _containers(CONTAINERS[type(each)](each))
            yield each
