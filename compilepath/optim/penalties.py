"""L2 penalties on whole tables. Their gradient is a multiple of the weights, which a sweep adds as it goes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from compilepath._compat.buffers import recycled
from compilepath.embedding.batch import Call
from compilepath.embedding.tables import TableSet
from compilepath.embedding.targets import PenaltyArgs
from compilepath.kernels.cpp.calls import address, plain_kernel, run

_SUMMED_AT_ONCE = 1 << 20  # a longer dot product gathers visible rounding


class Penalty(NamedTuple):
    """What penalties add to one table's gradient: `weights` times `factor`."""

    factor: Tensor
    weights: Tensor  # the table; or a copy, where the table may change before its gradient is read
    squares: Tensor | None = None  # their sum, if it is known

    def plus(self, other: "Penalty") -> "Penalty":
        if other.weights is self.weights:
            return self._replace(factor=self.factor + other.factor)
        return Penalty(torch.ones_like(self.factor), self.gradient().addcmul_(other.weights, other.factor))

    def gradient(self) -> Tensor:
        return torch.mul(self.weights, self.factor, out=recycled(torch.empty_like(self.weights)))

    def squared_norm(self) -> Tensor:
        return self.factor * self.factor * (sum_of_squares(self.weights) if self.squares is None else self.squares)


Penalties = Mapping[int, Penalty]  # by the id of each table that has one


def penalties_on(tables: Sequence[Tensor], factors: Tensor | None) -> Penalties:
    """A table may be listed several times."""
    found: dict[int, Penalty] = {}
    for table, factor in zip(tables, () if factors is None else factors.unbind()):
        known = found.get(id(table))
        found[id(table)] = known._replace(factor=known.factor + factor) if known else Penalty(factor, table.detach())
    return found


def for_sweep(penalties: Penalties, tables: Sequence[Tensor]) -> PenaltyArgs | None:
    own = [penalties.get(id(table)) for table in tables]
    if not any(own):
        return None
    zero = tables[0].new_zeros((), dtype=torch.float32)
    factors = torch.stack([each.factor if each else zero for each in own])
    return PenaltyArgs(factors, [each.weights if each else table for each, table in zip(own, tables)])


def sum_of_squares(table: Tensor, copy: Tensor | None = None) -> Tensor:
    """Of a contiguous float32 table. `copy`, a new tensor like it, gets the weights."""
    if not table.is_cpu:
        flat = (table.detach() if copy is None else copy.copy_(table)).view(-1)
        return torch.stack([part.dot(part) for part in flat.split(_SUMMED_AT_ONCE)]).sum()
    total = table.new_empty(())
    run(plain_kernel("sum_of_squares", 5, "squares.cpp"), address(table), table.numel(), address(copy), address(total))
    return total


def added_squared_norm(
    penalties: Penalties, tables: Sequence[Tensor], called: Sequence[TableSet], calls: Sequence[Call]
) -> Tensor | float:
    """What they add to the squared norm of these tables' gradients: |g + cW|² - |g|² = 2c<g, W> + c²|W|²."""
    total: Tensor | float = 0.0
    products: dict[int, Tensor] = {}  # by call and column. A lookup is linear, so they add up to <g, W>.
    for table in tables:
        if (penalty := penalties.get(id(table))) is None:
            continue
        total += penalty.squared_norm()
        for index, (each, (bags, grad)) in enumerate(zip(called, calls)):
            for _, feature in each.uses.get(id(table), ()):
                if index not in products:
                    each.kernels.pool(each, bags, pooled := grad.new_empty(grad.shape))
                    products[index] = (pooled * grad).sum(0)
                total += 2 * penalty.factor * products[index].narrow(0, feature.column, table.size(1)).sum()
    return total
