"""Trains TorchRec's DLRM with its whole step in one graph, on batches that change size.

python examples/dlrm.py
"""

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.models.dlrm import DLRM, DLRMTrain

import compilepath

KEYS, ROWS, WIDTH, DENSE_FEATURES = ["user", "history"], 100, 16, 4


def make_batch(samples: int) -> Batch:
    """Users with an even id click."""
    users, history_lengths = torch.randint(ROWS, (samples,)), torch.randint(10, (samples,))
    ids = torch.cat([users, torch.randint(ROWS, (int(history_lengths.sum()),))])
    features = KeyedJaggedTensor(KEYS, ids, lengths=torch.cat([torch.ones_like(users), history_lengths]))
    return Batch(torch.rand(samples, DENSE_FEATURES), features, labels=(users % 2 == 0).float())


def main() -> None:
    torch.manual_seed(0)
    tables = EmbeddingBagCollection([EmbeddingBagConfig(ROWS, WIDTH, key, feature_names=[key]) for key in KEYS])
    model = DLRMTrain(DLRM(tables, DENSE_FEATURES, [32, WIDTH], [32, 1]))
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)

    step = compilepath.compile_step(model, optimizer)  # in place of zero_grad(), forward, backward() and step()

    for number in range(101):
        loss, _ = step(make_batch(samples=64 + number))
        if number % 20 == 0:
            print(f"step {number:3}  loss {loss:.4f}")


if __name__ == "__main__":
    main()
