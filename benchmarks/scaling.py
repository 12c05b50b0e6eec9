"""How the time and memory of `compile_step` grow with ids, rows, steps and features. Needs Linux.

python benchmarks/scaling.py [--only size steps overhead]
"""

import argparse
import ctypes
import gc
from dataclasses import replace
from pathlib import Path

from contenders import describe_machine, ours
from processes import in_new_process
from workloads import Workload, build_batch

from compilepath.demo.timing import take_turns

BASE = Workload(features=8, rows=100_000, width=32, samples=1024, bag=20)


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def working_memory(w: Workload) -> float:
    """How far full steps raise the process above where a step of two samples left it."""
    step, batches = ours(w).step, [build_batch(w, seed) for seed in range(4)]
    step(build_batch(w, 0, size=2))
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the steps would hide in what compiling freed
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    for batch in batches:
        step(batch)
    return megabytes("VmHWM") - before


def time_together(workloads: dict[str, Workload], rounds: int) -> dict[str, float]:
    contenders = {name: (ours(w).step, lambda seed, w=w: (build_batch(w, seed),)) for name, w in workloads.items()}
    take_turns(contenders, rounds=1)
    return take_turns(contenders, rounds, first=100)


def by_size(base: Workload, rounds: int) -> None:
    cases = {
        "base": base,
        "10x ids, in longer bags": replace(base, bag=10 * base.bag),
        "10x ids, in more samples": replace(base, samples=10 * base.samples),
        "10x rows": replace(base, rows=10 * base.rows),
    }
    print(f"\nbase: {base.features} tables of {base.rows} x {base.width}, {base.samples} samples, bags of {base.bag}")
    print(f"  {'':26}{'ms a step':>10}{'x base':>8}{'working MB':>12}{'x base':>8}", flush=True)
    times, memory = time_together(cases, rounds), {}
    for name, w in cases.items():
        memory[name] = in_new_process(working_memory, w)
        time_ratio, memory_ratio = times[name] / times["base"], memory[name] / max(memory["base"], 1e-3)
        print(f"  {name:26}{times[name]:10.2f}{time_ratio:8.2f}{memory[name]:12.1f}{memory_ratio:8.2f}", flush=True)


def by_steps(steps: int) -> None:
    w = Workload(features=8, rows=100_000, width=32, samples=128, bag=5, user_features=4, user_bag=20)
    print("\nresident memory, over variable batches that never repeat")
    step = ours(w).step
    for number in range(1, steps + 1):
        step(build_batch(w, number))
        if number % max(steps // 10, 1) == 0:
            print(f"  step {number:6}{megabytes('VmRSS'):10.1f} MB", flush=True)


def overhead(rounds: int) -> None:
    print("\noverhead: a whole step with next to no arithmetic (2 to 6 samples, width 4, one hidden unit)")
    cases = {}
    for features in (8, 400):
        w = Workload(features, rows=100, width=4, samples=2, bag=1, hidden=1)
        cases[f"{features} features, fixed batch"] = w
        cases[f"{features} features, variable batch"] = replace(w, user_features=features // 2, user_bag=1)
    for name, time in time_together(cases, 3 * rounds).items():
        print(f"  {name:30}{time:8.3f} ms")


def main() -> None:
    parts = ["size", "steps", "overhead"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rows", type=int, default=BASE.rows)
    parser.add_argument("--samples", type=int, default=BASE.samples)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(describe_machine())
    if "size" in options.only:
        by_size(replace(BASE, rows=options.rows, samples=options.samples), options.rounds)
    if "steps" in options.only:
        by_steps(options.steps)
    if "overhead" in options.only:
        overhead(options.rounds)


if __name__ == "__main__":
    main()
