"""A jagged batch as tensors alone."""

from typing import NamedTuple

from torch import Tensor


class RawBags(NamedTuple):
    """As the user sent it: nothing here can be trusted yet."""

    ids: Tensor
    lengths: Tensor  # per bag, key after key
    weights: Tensor | None = None
    bags_per_key: Tensor | None = None  # [keys, ranks]; None when every key has as many
    inverse: Tensor | None = None  # [inverse keys, samples]


class Bags(NamedTuple):
    """Checked against one layout, so kernels index with it freely."""

    ids: Tensor
    offsets: Tensor  # int64 [bags + 1]: where each bag begins in `ids`
    extents: Tensor  # int64 [features, 3]: first bag, bag count, and row of `inverse` or start in a flat output
    weights: Tensor | None
    inverse: Tensor | None


Checked = tuple[Tensor, Tensor, Tensor]  # from a check: two results, and whether the batch is valid


class Call(NamedTuple):
    """One lookup as its backward pass sees it."""

    bags: Bags
    grad: Tensor  # float32 [samples, `Layout.dim`], or flat

    def clone(self) -> "Call":
        """For keeping: a graph reuses its buffers, and a loader may refill the batch."""
        return Call(Bags._make(part if part is None else part.clone() for part in self.bags), self.grad.clone())
