"""The speed-up of `compile_step` over the fastest stock set-up, across widths, bag lengths, batches and id skews.

python benchmarks/sweep.py [--widths 4 256] [--bags 1 200] [--batches 16 8192]

Each width is compiled once, and that graph serves all its other shapes. Exits with 1 if stock wins anywhere.
"""

import argparse
import itertools
from collections.abc import Mapping
from dataclasses import replace

import torch
from contenders import STEP, Trainer, describe_machine, fastest_stock, ours, race, stock, warm_up
from workloads import Workload


def speed_up(w: Workload, trainers: Mapping[str, Trainer], seconds: float) -> float:
    """One untimed step lets the allocator settle, and shows how many fit in the time."""
    affordable = int(1e3 * seconds / sum(race(w, trainers, rounds=1, steps=1).values()))
    milliseconds = race(w, trainers, rounds=max(3, min(affordable // 4, 10)), steps=max(1, min(affordable // 3, 4)))
    return fastest_stock(milliseconds) / milliseconds[STEP]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--widths", nargs="+", type=int, default=[4, 16, 64, 256])
    parser.add_argument("--bags", nargs="+", type=int, default=[1, 10, 200])
    parser.add_argument("--batches", nargs="+", type=int, default=[16, 512, 8192])
    parser.add_argument("--features", type=int, default=4)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=0.4, help="time for each shape, beyond three steps")
    options = parser.parse_args()
    print(f"{describe_machine()}\n{options.features} tables of {options.rows} rows; stock's time over compile_step's\n")
    print(f"{'width':>6}{'bag':>6}{'ids':>9}" + "".join(f"{f'batch {size}':>12}" for size in options.batches))
    ratios = {}
    for width in options.widths:
        torch.compiler.reset()
        first = Workload(options.features, options.rows, width, samples=512, bag=10)
        trainers = stock(first) | {STEP: ours(first)}
        warm_up(first, trainers)
        for bag, skew in itertools.product(options.bags, ("uniform", "skewed")):
            print(f"{width:6}{bag:6}{skew:>9}", end="")
            for size in options.batches:
                w = replace(first, samples=size, bag=bag, skewed=skew == "skewed")
                ratio = speed_up(w, trainers, options.seconds)
                ratios[f"width {width}, bag {bag}, {skew}, batch {size}"] = ratio
                print(f"{ratio:12.2f}", end="", flush=True)
            print()
    worst = min(ratios, key=ratios.__getitem__)
    print(f"\nlowest {ratios[worst]:.2f} ({worst}), highest {max(ratios.values()):.2f}")
    raise SystemExit(int(ratios[worst] < 1))


if __name__ == "__main__":
    main()
