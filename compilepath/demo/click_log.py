"""A seeded, learnable click log. Each user's features are stored once, however many items the user saw."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

USER_KEYS = [f"user_{index}" for index in range(8)]
ITEM_KEYS = [f"item_{index}" for index in range(16)]
KEYS = USER_KEYS + ITEM_KEYS
ROWS, WIDTH, DENSE_FEATURES = 20_000, 16, 13
CPU = torch.device("cpu")


class Clicks(NamedTuple):
    dense: Tensor
    ids: Tensor
    lengths: Tensor
    bags_per_key: list[list[int]]
    inverse: Tensor  # [keys, samples]: the bag of each sample
    labels: Tensor

    def bag_of_each_sample(self) -> Tensor:
        return bags_across_keys(self.inverse, [count for (count,) in self.bags_per_key])


def bags_across_keys(inverse: Tensor, bags_per_key: Sequence[int]) -> Tensor:
    """`inverse` counts bags within each key. This counts them from the start of the batch."""
    counts = torch.tensor(bags_per_key, device=inverse.device)
    return inverse + (counts.cumsum(0) - counts)[:, None]


def copy_bags(ids: Tensor, lengths: Tensor, bags: Tensor) -> tuple[Tensor, Tensor]:
    """The ids and lengths of these bags, in this order."""
    starts, lengths = (lengths.cumsum(0) - lengths)[bags], lengths[bags]
    shift = starts - (lengths.cumsum(0) - lengths)
    return ids[torch.arange(int(lengths.sum()), device=ids.device) + shift.repeat_interleave(lengths)], lengths


class ClickLog:
    """Every id has a hidden appeal, and a click is likelier when a sample's ids have more of it."""

    def __init__(self, seed: int = 0, device: torch.device = CPU) -> None:
        self._seed, self._device = seed, device
        self._appeal = torch.randn(len(KEYS), ROWS, generator=torch.Generator().manual_seed(seed))

    def batch(self, number: int) -> Clicks:
        random = torch.Generator().manual_seed(1_000_003 * self._seed + number + 1)
        items_per_user = torch.randint(1, 16, (int(torch.randint(24, 40, (), generator=random)),), generator=random)
        users = torch.repeat_interleave(items_per_user)
        dense = torch.randn(len(users), DENSE_FEATURES, generator=random)
        score = dense[:, 0].clone()
        ids, lengths, inverse = [], [], []
        for key, appeal in zip(KEYS, self._appeal):
            per_user = key in USER_KEYS
            bags = len(items_per_user) if per_user else len(users)
            lengths.append(torch.randint(0, 40 if per_user else 3, (bags,), generator=random))
            ids.append((ROWS ** torch.rand(int(lengths[-1].sum()), generator=random)).long() - 1)  # a few are hot
            inverse.append(users if per_user else torch.arange(bags))
            total = torch.zeros(bags).index_add_(0, torch.repeat_interleave(lengths[-1]), appeal[ids[-1]])
            score += (total / lengths[-1].clamp(min=1))[inverse[-1]]
        labels = torch.bernoulli(score.sigmoid(), generator=random)
        bags_per_key = [[len(each)] for each in lengths]
        parts = (dense, torch.cat(ids), torch.cat(lengths), bags_per_key, torch.stack(inverse), labels)
        return Clicks._make(part.to(self._device) if isinstance(part, Tensor) else part for part in parts)
