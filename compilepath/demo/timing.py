"""Times training steps side by side."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

# A step, and the function that gives its arguments for batch 0, 1, ...
Contender = tuple[Callable[..., Any], Callable[[int], tuple[Any, ...]]]


def loop_step(model: nn.Module, optimizer: torch.optim.Optimizer) -> Callable[..., tuple[Tensor]]:
    def step(*batch: Any) -> tuple[Tensor]:
        optimizer.zero_grad()
        loss = model(*batch)[0]
        loss.backward()
        optimizer.step()
        return (loss.detach(),)

    return step


def take_turns(
    contenders: Mapping[str, Contender], rounds: int, steps: int = 8, first: int = 0, device: torch.device | None = None
) -> dict[str, float]:
    """Median milliseconds per step. Turns spread the machine's noise evenly; batches are built outside the timer."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name, (step, arguments_of) in contenders.items():
            for arguments in [arguments_of(first + turn * steps + index) for index in range(steps)]:
                start = time.perf_counter()
                step(*arguments)
                if device is not None and device.type == "cuda":
                    torch.cuda.synchronize(device)
                seconds[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(taken) for name, taken in seconds.items()}
