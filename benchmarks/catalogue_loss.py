"""Step time and peak memory of models whose loss is a cross entropy over a whole catalogue, on a CPU.

python benchmarks/catalogue_loss.py loss          # 1,024 samples and a million items; eager needs 14 GB
python benchmarks/catalogue_loss.py sasrec        # a loss at every position of padded histories
python benchmarks/catalogue_loss.py sasrec-last   # a loss at the last position
"""

import argparse
import resource
import statistics
import sys
import time
from typing import NamedTuple

import torch
from processes import in_new_process
from torch import Tensor, nn
from torch.nn import functional as F

import compilepath
from compilepath.demo.timing import loop_step

WIDTH, LONGEST = 64, 50
# `compile_step`'s options, or None for eager.
CONTENDERS = {
    "eager": None,
    "compiled": {},
    "no-dense-kernels": {"dense_kernels": False},
    "inductor-random": {"fallback_random": False},
}


class Workload(NamedTuple):
    model: str
    samples: int
    items: int
    steps: int


WORKLOADS = [
    Workload("loss", 1024, 1_000_000, 2),
    Workload("sasrec", 32, 100_000, 3),
    Workload("sasrec-last", 256, 100_000, 10),
]


class Result(NamedTuple):
    losses: list[float]
    milliseconds: float
    peak_mebibytes: float


class LossAlone(nn.Module):
    def __init__(self, items: int) -> None:
        super().__init__()
        self.project, self.table = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.randn(items, WIDTH).mul_(0.05))

    def forward(self, features: Tensor, target: Tensor) -> tuple[Tensor]:
        return (F.cross_entropy(self.project(features) @ self.table.T, target),)


class SASRec(nn.Module):
    """Item 0 is the padding, which comes first."""

    def __init__(self, items: int) -> None:
        super().__init__()
        self.items, self.positions = nn.Embedding(items, WIDTH, padding_idx=0), nn.Embedding(LONGEST, WIDTH)
        nn.init.normal_(self.items.weight[1:], std=0.05)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout=0.2, batch_first=True)
        self.dropout, self.encoder = nn.Dropout(0.2), nn.TransformerEncoder(layer, 2)
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(LONGEST))

    def forward(self, history: Tensor, target: Tensor) -> tuple[Tensor]:
        hidden = self.dropout(self.items(history) + self.positions.weight) * (history != 0)[..., None]
        hidden = self.encoder(hidden, self.causal, is_causal=True)
        logits = (hidden if target.dim() == 2 else hidden[:, -1]) @ self.items.weight.T
        return (F.cross_entropy(logits.view(-1, logits.size(-1)), target.reshape(-1), ignore_index=0),)


def make_batch(w: Workload, seed: int) -> tuple[Tensor, Tensor]:
    random = torch.Generator().manual_seed(seed)
    if w.model == "loss":
        return torch.randn(w.samples, WIDTH, generator=random), torch.randint(w.items, (w.samples,), generator=random)
    lengths = (torch.randn(w.samples, 1, generator=random) + 2.5).exp().ceil()  # a third of the places are filled
    is_real = torch.arange(LONGEST, 0, -1) <= lengths
    history, following = (torch.randint(1, w.items, is_real.shape, generator=random) * is_real for _ in range(2))
    return history, following if w.model == "sasrec" else following[:, -1].clone()


def peak_mebibytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10))


def measure(w: Workload, contender: str) -> Result:
    """The peak is that of the process, less what its imports took. So it includes the model and the compiler."""
    imported = peak_mebibytes()
    torch.manual_seed(0)
    model = LossAlone(w.items) if w.model == "loss" else SASRec(w.items)
    optimizer = torch.optim.SGD(model.parameters(), 0.1) if w.model == "loss" else torch.optim.Adam(model.parameters())
    options = CONTENDERS[contender]
    step = (
        loop_step(model, optimizer) if options is None else compilepath.compile_step(model, optimizer, options=options)
    )
    losses, seconds = [], []
    for seed in range(1 + w.steps):
        batch, start = make_batch(w, seed), time.perf_counter()
        losses.append(float(step(*batch)[0]))
        seconds.append(time.perf_counter() - start)
    return Result(losses, 1e3 * statistics.median(seconds[1:]), peak_mebibytes() - imported)


def main() -> None:
    workloads = {w.model: w for w in WORKLOADS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=workloads)
    for name in ("samples", "items", "steps"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--also", nargs="+", default=[], choices=list(CONTENDERS)[2:], help="more ways to compile")
    given = vars(parser.parse_args())
    w = workloads[given["model"]]._replace(
        **{name: given[name] for name in Workload._fields if given[name] is not None}
    )
    if min(w.samples, w.steps) < 1 or w.items < 2:
        parser.error("--samples and --steps must be 1 or more, and --items 2 or more")
    print(f"{w.model}: {w.samples:,} samples, {w.items:,} items, {torch.get_num_threads()} threads")
    results = {}
    for name in ("eager", "compiled", *given["also"]):
        result = results[name] = in_new_process(measure, w, name)
        eager = results["eager"]
        if name != "inductor-random":
            torch.testing.assert_close(result.losses, eager.losses, rtol=1e-4, atol=0)
        print(
            f"{name:17} {result.milliseconds:8.1f} ms a step ({eager.milliseconds / result.milliseconds:.2f}x), "
            f"peak {result.peak_mebibytes:6.0f} MiB ({result.peak_mebibytes / eager.peak_mebibytes:.0%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
