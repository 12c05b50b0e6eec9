"""The time of a training step, beside the fastest stock set-up and beside the machine's floor.

python benchmarks/training.py [WORKLOAD ...] [--routes ROUTE ...] [--chart docs/training.svg]
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from contenders import ROUTES, STEP, WRAPPER, describe_machine, fastest_stock, ours, race, stock, warm_up
from floor import Rates, count_work, measure_rates
from workloads import WORKLOADS, Workload


def measure(name: str, w: Workload, routes: Sequence[str], rounds: int, rates: Rates) -> dict[str, float]:
    torch.compiler.reset()
    work = count_work(w)
    floor = work.milliseconds(rates)
    print(f"\n{name}: floor {floor:.2f} ms ({work.flops / 1e6:.0f} MFLOP, {work.bytes / 1e6:.1f} MB)", flush=True)
    trainers = stock(w) | {route: ours(w, route) for route in routes}
    seconds = warm_up(w, trainers)
    milliseconds = race(w, trainers, rounds)
    print(f"  {'':32}{'ms a step':>10}{'speed-up':>10}{'x floor':>10}{'compile and warm-up':>22}")
    for who, time in milliseconds.items():
        speed_up = fastest_stock(milliseconds) / time
        print(f"  {who:32}{time:10.2f}{speed_up:10.2f}{time / floor:10.1f}{seconds[who]:20.1f} s", flush=True)
    return milliseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=[WRAPPER, STEP])
    parser.add_argument("--rounds", type=int, default=10, help="turns of eight steps that each trainer takes")
    parser.add_argument("--chart", type=Path, help="write the result to this SVG file")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload {min(unknown)!r}; choose from {', '.join(WORKLOADS)}")
    rates = measure_rates()
    print(f"{describe_machine()}\n{rates}")
    results = {
        name: measure(name, WORKLOADS[name], options.routes, options.rounds, rates)
        for name in options.workloads or WORKLOADS
    }
    if options.chart:
        from chart import draw

        draw(results, describe_machine(), options.chart)


if __name__ == "__main__":
    main()
