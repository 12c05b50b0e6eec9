"""Trains a small ranker, exports it, and serves it from a process that imports only torch.

python examples/export_and_serve.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

import compilepath

KEYS, ROWS = ["user", "history"], 100

SERVER = """
import json, sys
import torch, torch._inductor.codecache

model = torch._inductor.aoti_load_package(sys.argv[1])
for entry in json.loads(model.get_metadata()["inputs.json"]):
    print(entry)

# Two samples. Ids come key after key: user 4 with items 1, 2, 3, then user 7 with none.
values = torch.tensor([4, 7, 1, 2, 3])
lengths = torch.tensor([[1, 1], [3, 0]])
print("served:", model(values, lengths))
"""


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = EmbeddingBagCollection([EmbeddingBagConfig(ROWS, 8, key, feature_names=[key]) for key in KEYS])
        self.head = nn.Linear(8 * len(KEYS), 1)

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        return self.head(self.tables(features).values()).squeeze(1)


def make_batch(samples: int) -> tuple[KeyedJaggedTensor, Tensor]:
    """Users with an even id click."""
    users, items_per_user = torch.randint(ROWS, (samples,)), torch.randint(5, (samples,))
    values = torch.cat([users, torch.randint(ROWS, (int(items_per_user.sum()),))])
    lengths = torch.cat([torch.ones_like(users), items_per_user])
    return KeyedJaggedTensor(KEYS, values, lengths=lengths), (users % 2 == 0).float()


def loss_fn(model: nn.Module, features: KeyedJaggedTensor, clicks: Tensor) -> Tensor:
    return nn.functional.binary_cross_entropy_with_logits(model(features), clicks)


def main() -> None:
    torch.manual_seed(0)
    model = Ranker()
    step = compilepath.compile_step(model, torch.optim.Adagrad(model.parameters(), lr=0.2), loss_fn=loss_fn)
    losses = [float(step(*make_batch(64))) for _ in range(50)]
    print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}")

    exported = compilepath.export(model, (make_batch(64)[0],))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ranker.pt2")
        exported.package(path)
        subprocess.run([sys.executable, "-c", SERVER, path], check=True)

    request = KeyedJaggedTensor(KEYS, torch.tensor([4, 7, 1, 2, 3]), lengths=torch.tensor([1, 1, 3, 0]))
    print("eager: ", model(request).detach())


if __name__ == "__main__":
    main()
