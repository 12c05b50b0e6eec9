"""One rank: `python main.py FOLDER RANK RANKS CASE...`. It writes a file for each case that passes."""

import datetime
import sys
import warnings
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import cases
import torch
import torch.distributed as dist

import compilepath


def main(folder, rank, ranks, names):
    timeout = datetime.timedelta(seconds=600)
    dist.init_process_group("gloo", f"file://{folder}/store_{ranks}", timeout, ranks, rank)
    cases.FOLDER = folder
    for name in names:
        torch.compiler.reset()
        with warnings.catch_warnings():
            warnings.simplefilter("error", compilepath.SlowPathWarning)
            getattr(cases, name)()
        (folder / f"{name}.{rank}").touch()
        print(f"rank {rank} passed {name}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
