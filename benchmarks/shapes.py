"""The workloads' sizes and ids. Needs no TorchRec."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

DENSE_FEATURES = 13


@dataclass(frozen=True)
class Workload:
    features: int
    rows: int
    width: int
    samples: int
    bag: int  # mean ids in a bag; 1 means exactly one
    user_features: int = 0  # stored once per user, with `user_bag` ids each
    user_bag: int = 0
    dlrm: bool = False  # DLRM under SGD, or else an MLP under Adam with row-wise Adagrad tables
    skewed: bool = True  # the nth hottest id is drawn in proportion to 1/n
    hidden: int = 64  # the width of the MLP


WORKLOADS = {
    "criteo": Workload(26, 100_000, 16, 128, 1, dlrm=True),
    "ranking": Workload(100, 50_000, 32, 256, 5),
    "variable": Workload(48, 50_000, 32, 512, 2, user_features=24, user_bag=40),
    "heavy": Workload(32, 100_000, 64, 1024, 30),
}
SAMPLES_PER_USER = 8


def draw_bags(w: Workload, size: int, random: torch.Generator) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """All the ids, then each feature's lengths and inverse indices."""
    lengths, inverse = [], []
    for index in range(w.features):
        bags, mean = size, w.bag
        if index < w.user_features:
            users = torch.poisson(torch.tensor(size / SAMPLES_PER_USER), generator=random)
            bags, mean = min(size, 1 + int(users)), w.user_bag
        means = torch.full((bags,), float(mean))
        lengths.append((means if mean == 1 else torch.poisson(means, generator=random)).int())
        inverse.append(torch.arange(size) * bags // max(size, 1))
    draws = torch.rand(int(sum(each.sum() for each in lengths)), generator=random, dtype=torch.float64)
    # The multiplier scatters the hot ids over the table.
    ids = ((draws * math.log(w.rows)).exp().long() * 1_000_003 if w.skewed else (draws * w.rows).long()) % w.rows
    return ids, lengths, inverse
