"""Runs seeds, each in a process of its own so that a crash is reported too, and prints those that fail."""

import argparse
import faulthandler
import itertools
import logging
import multiprocessing
import sys
import time
import traceback
import warnings

import torch
import torch._inductor.compile_fx
from without_inductor import interpret

import compilepath
from compilepath._compat import compiler
from differential.compare import run


def run_seed(seed, verbose):
    lines = []
    faulthandler.enable()
    torch.set_num_threads(1 + seed % 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", compilepath.SlowPathWarning)
        try:
            run(seed, log=print if verbose else lines.append)
        except Exception:
            print(*lines, traceback.format_exc(), sep="\n")
            sys.exit(1)
        finally:
            for message in {str(each.message) for each in caught if each.category is compilepath.SlowPathWarning}:
                print(f"seed {seed} warned: {message}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", help="run these, and print each step")
    parser.add_argument("--first", type=int, default=0, help="the seed to count up from")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--without-inductor", action="store_true", help="interpret the graphs, to try more seeds")
    arguments = parser.parse_args()
    logging.getLogger("compilepath").setLevel(logging.ERROR)
    if arguments.without_inductor:
        compiler.run_inductor = interpret
    end, failed, count = time.monotonic() + 60 * arguments.minutes, [], 0
    for seed in arguments.seeds or itertools.takewhile(
        lambda _: time.monotonic() < end, itertools.count(arguments.first)
    ):
        process = multiprocessing.get_context("fork").Process(target=run_seed, args=(seed, bool(arguments.seeds)))
        process.start()
        process.join()
        print(f"seed {seed}: {f'FAILED with status {process.exitcode}' if process.exitcode else 'passed'}", flush=True)
        failed, count = failed + [seed] * bool(process.exitcode), count + 1
    print(f"{count - len(failed)} passed, {len(failed)} failed", *failed)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
