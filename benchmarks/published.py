"""Times published models beside eager with fused Adam: in `compile_step`, and in a plain loop with `compile`.

pip install torch-rechub deepctr-torch recbole
python benchmarks/published.py [MODEL ...]
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from contenders import describe_machine
from processes import in_new_process
from published_models import CASES, Case

import compilepath

BATCH, WARM_UP, ROUNDS, STEPS = 512, 200, 4, 4


def adam(case: Case, model: torch.nn.Module, **options: Any) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), weight_decay=case.weight_decay, **options)


def loop(case: Case, model: torch.nn.Module, **options: Any) -> Callable[..., Any]:
    optimizer = adam(case, model, **options)

    def step(*batch: Any) -> torch.Tensor:
        optimizer.zero_grad()
        loss = case.loss(model, *batch)
        loss.backward()
        optimizer.step()
        return loss

    return step


def seconds(step: Callable[..., Any], case: Case, seed: int) -> float:
    torch.manual_seed(seed)
    batch, start = case.batch(BATCH + seed % 5), time.perf_counter()
    step(*batch)
    return time.perf_counter() - start


def race(name: str) -> tuple[float, ...]:
    """The first step of `compile_step` in seconds, then the median step of eager, of it and of the loop."""
    case = CASES[name]()
    stepped, looped = copy.deepcopy(case.model), copy.deepcopy(case.model)
    ours = [compilepath.compile_step(stepped, adam(case, stepped), loss_fn=case.loss)]
    steps = [loop(case, case.model, fused=True), *ours, loop(case, compilepath.compile(looped))]
    first = [seconds(step, case, 0) for step in steps][1]
    # Under plain Adam a row moves for about 200 steps, so earlier steps would flatter us.
    for seed in range(1, 5 if case.weight_decay or not name.startswith("recbole") or "GCN" in name else WARM_UP):
        for step in steps[seed > 4 :]:
            seconds(step, case, seed)
    taken: list[list[float]] = [[] for _ in steps]
    for turn in range(ROUNDS):
        for step, own in zip(steps, taken):
            own += (seconds(step, case, WARM_UP + turn * STEPS + each) for each in range(STEPS))
    return first, *map(statistics.median, taken)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(CASES), help=", ".join(CASES))
    names, ratios = parser.parse_args().models, []
    print(f"{describe_machine()}\n{'':18} eager ms  compile_step  plain loop  first step s")
    for name in names:
        first, eager, stepped, looped = in_new_process(race, name)
        ratios.append((eager / stepped, eager / looped))
        print(f"{name:18} {eager * 1e3:8.0f} {ratios[-1][0]:13.2f} {ratios[-1][1]:11.2f} {first:13.0f}", flush=True)
    print("{:27} {:13.2f} {:11.2f}".format("geometric mean", *map(statistics.geometric_mean, zip(*ratios))))


if __name__ == "__main__":
    main()
