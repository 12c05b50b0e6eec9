"""Seconds to the end of the first training step: few features against many, and a cold start against a restart.

python benchmarks/compile_time.py [--features 8 400]

Each start is a new process. A cold one has empty caches, ours and Inductor's; a restart has those that it left.
"""

import argparse
import tempfile
import time

from contenders import describe_machine
from processes import in_new_process
from workloads import Workload, build_batch, build_model, build_optimizer

import compilepath


def first_step(features: int) -> float:
    w = Workload(features, rows=100, width=8, samples=32, bag=2, user_features=features // 2, user_bag=5)
    model, batch = build_model(w), build_batch(w, 0)
    optimizer = build_optimizer(w, model)
    start = time.perf_counter()
    compilepath.compile_step(model, optimizer)(batch)
    return time.perf_counter() - start


def cold_and_warm(features: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps its precompiled headers under TMPDIR, wherever its cache is.
        caches = dict.fromkeys(("COMPILEPATH_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder)
        return [in_new_process(first_step, features, **caches) for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--features", nargs="+", type=int, default=[8, 400])
    counts = parser.parse_args().features
    print(f"{describe_machine()}\n\n{'features':>8}{'cold':>10}{'x first':>10}{'restart':>10}{'x cold':>10}")
    colds = []
    for features in counts:
        cold, warm = cold_and_warm(features)
        colds.append(cold)
        print(f"{features:8}{cold:8.1f} s{cold / colds[0]:10.2f}{warm:8.1f} s{warm / cold:10.2f}", flush=True)


if __name__ == "__main__":
    main()
