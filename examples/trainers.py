"""Trains a plain `torch.nn` model with Adam under Lightning or Accelerate, at the cost of the rows that move.

pip install lightning accelerate
python examples/trainers.py lightning
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import compilepath

USERS, ITEMS = 20_000, 10_000


class BPR(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, 16), nn.Embedding(ITEMS, 16)

    def forward(self, users: Tensor, liked: Tensor, others: Tensor) -> Tensor:
        margins = (self.users(users) * (self.items(liked) - self.items(others))).sum(1)
        return -nn.functional.logsigmoid(margins).mean()


def with_lightning(model: nn.Module, loader: DataLoader, compile: Callable[..., Any] = compilepath.compile) -> None:
    import lightning

    class Recommender(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = compile(model)

        def training_step(self, batch: list[Tensor]) -> Tensor:
            return self.model(*batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters(), lr=0.01)

    lightning.Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False).fit(Recommender(), loader)


def with_accelerate(model: nn.Module, loader: DataLoader, compile: Callable[..., Any] = compilepath.compile) -> None:
    import accelerate

    accelerator, optimizer = accelerate.Accelerator(), torch.optim.Adam(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(compile(model), optimizer, loader)
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(model(*batch))
        optimizer.step()


TRAINERS = {"lightning": with_lightning, "accelerate": with_accelerate}


def random_triples(count: int) -> DataLoader:
    return DataLoader(TensorDataset(*(torch.randint(rows, (count,)) for rows in (USERS, ITEMS, ITEMS))), batch_size=256)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trainer", choices=list(TRAINERS))
    model, loader = BPR(), random_triples(20_000)
    TRAINERS[parser.parse_args().trainer](model, loader)
    print(f"Training loss: {model.cpu()(*loader.dataset[:]).item():.3f}")
