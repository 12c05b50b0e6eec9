"""Times a next-item model that pads its histories, attends and unpads, and measures its peak memory. Needs Linux.

    python benchmarks/sequence.py [--attention silu softmax sdpa]

Stock is the faster of eager with its attention compiled and not. The padded form is `compile_step` without the rewrite.
"""

import argparse
import copy
import ctypes
import re
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import fbgemm_gpu  # noqa: F401
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import compilepath
from compilepath.compiler import rewrites

ITEMS, WIDTH, HEADS, NEGATIVES, PADDED_LENGTH = 100_000, 64, 2, 128, 512
WARMUP, ROUNDS, LEARNING_RATE = 2, 7, 0.05

Batch = tuple[Tensor, ...]
Step = Callable[..., Tensor]


class Block(nn.Module):
    def __init__(self, attention: str, length: int) -> None:
        super().__init__()
        self.attention, self.length = attention, length
        self.project, self.mix = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.by_distance = nn.Parameter(torch.randn(length) * 0.02)

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        gate, *sides = F.silu(self.project(F.layer_norm(x, [WIDTH]))).chunk(4, 1)
        padded = (
            torch.ops.fbgemm.jagged_to_padded_dense(each.contiguous(), [offsets], [self.length]) for each in sides
        )
        attended = self.attend(*(each.unflatten(2, (HEADS, -1)).transpose(1, 2) for each in padded))
        jagged = torch.ops.fbgemm.dense_to_jagged(attended.transpose(1, 2).flatten(2), [offsets], x.size(0))[0]
        return x + self.mix(gate * F.layer_norm(jagged, [WIDTH]))

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.attention == "sdpa":
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)
        position = torch.arange(self.length, device=query.device)
        distance = position[:, None] - position
        scores = query @ key.mT + self.by_distance[distance.abs()]
        if self.attention == "softmax":
            return scores.masked_fill(distance < 0, -torch.inf).softmax(-1) @ value
        return (F.silu(scores) / self.length * (distance >= 0)) @ value


class NextItem(nn.Module):
    def __init__(self, attention: str, length: int = PADDED_LENGTH) -> None:
        super().__init__()
        self.items = nn.Embedding(ITEMS, WIDTH, sparse=True)
        self.blocks = nn.ModuleList(Block(attention, length) for _ in range(2))
        nn.init.normal_(self.items.weight, std=0.05)

    def forward(self, history: Tensor, offsets: Tensor, following: Tensor, negatives: Tensor) -> Tensor:
        x = self.items(history)
        for block in self.blocks:
            x = block(x, offsets)
        scores = torch.cat([(x * self.items(following)).sum(1, keepdim=True), x @ self.items(negatives).T], 1)
        return -scores.log_softmax(1)[:, 0].mean()


def batch_of(lengths: Tensor) -> Batch:
    history, following = (torch.randint(ITEMS, (int(lengths.sum()),)) for _ in range(2))
    return history, F.pad(lengths.cumsum(0), (1, 0)), following, torch.randint(ITEMS, (NEGATIVES,))


def long_tailed() -> Tensor:
    """They fill about a fifth of the padded length."""
    return (torch.randn(32) + 4.2).exp().long().clamp(1, PADDED_LENGTH)


def eager_step(model: nn.Module) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)

    def step(*batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def compiled_step(model: nn.Module) -> Step:
    return compilepath.compile_step(model, torch.optim.SGD(model.parameters(), LEARNING_RATE))


def race(steps: dict[str, Step], draw_lengths: Callable[[], Tensor]) -> dict[str, float]:
    """Median milliseconds. The steps take turns, and must agree on every loss."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(WARMUP + ROUNDS):
        batch, losses = batch_of(draw_lengths()), []
        for name, step in steps.items():
            start = time.perf_counter()
            losses.append(float(step(*batch)))
            seconds[name].append(time.perf_counter() - start)
        torch.testing.assert_close(losses, losses[:1] * len(losses), rtol=2e-3, atol=1e-4)
    return {name: statistics.median(taken[WARMUP:]) * 1e3 for name, taken in seconds.items()}


def report_speed(attention: str) -> Step:
    model = NextItem(attention)
    eager, partly, jagged = (copy.deepcopy(model) for _ in range(3))
    for block in partly.blocks:
        block.attend = torch.compile(block.attend, dynamic=True)
    ours = compiled_step(jagged)
    ms = race({"eager": eager_step(eager), "attention compiled": eager_step(partly), "jagged": ours}, long_tailed)
    ratio = min(ms["eager"], ms["attention compiled"]) / ms["jagged"]
    print(f"{attention}, long-tailed: {listed(ms)}; {ratio:.1f} times as fast as stock", flush=True)

    model.load_state_dict(jagged.state_dict())
    with mock.patch.object(rewrites, "attend_jagged"):
        ms = race({"padded": compiled_step(model), "jagged": ours}, lambda: torch.full((8,), PADDED_LENGTH))
    print(f"{attention}, all full: {listed(ms)}; {ms['jagged'] / ms['padded']:.2f} of the padded time", flush=True)
    return ours


def listed(milliseconds: dict[str, float]) -> str:
    return ", ".join(f"{name} {each:.1f} ms" for name, each in milliseconds.items())


def peak_megabytes(step: Step, batch: Batch) -> float:
    """How far one step raises the process's resident memory."""

    def kilobytes(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    step(*batch)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = kilobytes("VmRSS")
    step(*batch)
    return (kilobytes("VmHWM") - before) / 1e3


def report_memory(attention: str, ours: Step) -> None:
    lengths, longer = long_tailed(), compiled_step(NextItem(attention, 10 * PADDED_LENGTH))
    for name, step, length, scale in (
        ("eager", eager_step(NextItem(attention)), PADDED_LENGTH, 1),
        ("jagged", ours, PADDED_LENGTH, 1),
        ("jagged", longer, 10 * PADDED_LENGTH, 1),
        ("jagged", longer, 10 * PADDED_LENGTH, 10),
    ):
        peak = peak_megabytes(step, batch_of(lengths * scale))
        print(f"{attention}, {name}, padded to {length}, {int(lengths.sum()) * scale} items: peak {peak:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attention", nargs="+", choices=["silu", "softmax", "sdpa"], default=["silu", "softmax"])
    attentions = parser.parse_args().attention
    warnings.simplefilter("ignore", FutureWarning)  # from FBGEMM's fake kernels
    torch.manual_seed(0)
    steps = [report_speed(attention) for attention in attentions]
    report_memory(attentions[0], steps[0])


if __name__ == "__main__":
    main()
