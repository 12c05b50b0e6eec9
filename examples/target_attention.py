"""Trains a ranker that attends over each user's history, with the candidate item as the query.

The model is ordinary TorchRec. Run it with `python examples/target_attention.py`.
"""

import argparse
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor

import compilepath

USERS, ITEMS, GENRES, WIDTH = 500, 64, 4, 16
ATTENDED = 12  # longer histories are cut


class Batch(NamedTuple):
    features: KeyedJaggedTensor
    clicked: Tensor


class TargetAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users = EmbeddingBagCollection([EmbeddingBagConfig(USERS, WIDTH, "users", feature_names=["user"])])
        self.items = EmbeddingCollection([EmbeddingConfig(ITEMS, WIDTH, "item", feature_names=["target", "history"])])
        self.score = nn.Sequential(nn.Linear(3 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1, bias=False))
        self.head = nn.Sequential(nn.Linear(3 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        items = self.items(batch.features)
        history = items["history"].to_padded_dense(ATTENDED)
        target = items["target"].to_padded_dense(1)
        query = target.expand_as(history)
        scores = self.score(torch.cat([query, history, query * history], dim=2)).squeeze(2)
        present = torch.arange(ATTENDED, device=scores.device) < items["history"].lengths()[:, None]
        attention = scores.masked_fill(~present, -1e9).softmax(dim=1)
        interest = (attention[:, :, None] * history).sum(1)
        user = self.users(batch.features).values()
        logits = self.head(torch.cat([user, interest, interest * target[:, 0]], dim=1)).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(logits, batch.clicked), logits


def make_batch(seed: int, samples: int) -> Batch:
    """Made-up data: a history holds items of one genre, and an item of that genre gets a click."""
    generator = torch.Generator().manual_seed(seed)

    def draw(end: int, count: int) -> Tensor:
        return torch.randint(0, end, (count,), generator=generator)

    user, target, genre, lengths = (draw(end, samples) for end in (USERS, ITEMS, GENRES, 20))
    history = draw(ITEMS // GENRES, int(lengths.sum())) * GENRES + genre.repeat_interleave(lengths)
    features = KeyedJaggedTensor(
        keys=["user", "target", "history"],
        values=torch.cat([user, target, history]),
        lengths=torch.cat([torch.ones(2 * samples, dtype=torch.int64), lengths]),
    )
    return Batch(features, (target % GENRES == genre).float())


def main(steps: int) -> None:
    torch.manual_seed(0)
    model = TargetAttention()
    step = compilepath.compile_step(model, torch.optim.Adagrad(model.parameters(), lr=0.1))
    for number in range(1, steps + 1):
        loss, _ = step(make_batch(number, samples=200 + number % 50))
        if number % max(steps // 10, 1) == 0:
            print(f"step {number:4d}  loss {loss:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    main(parser.parse_args().steps)
