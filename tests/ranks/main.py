"""One rank: `python main.py FOLDER RANK CASE:RANKS...`. For each case it writes a file: empty, or the traceback."""

import datetime
import os
import sys
import traceback
import warnings
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import cases
import large_jobs
import torch
import torch.distributed as dist

import compilepath


def run(folder, rank, name, ranks):
    dist.init_process_group("gloo", f"file://{folder}/{name}.store", datetime.timedelta(seconds=300), ranks, rank)
    torch.compiler.reset()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("error", compilepath.SlowPathWarning)
            (getattr(cases, name, None) or getattr(large_jobs, name))()
    except BaseException:
        (folder / f"{name}.{rank}").write_text(traceback.format_exc())
        os._exit(1)  # which ends the other ranks too
    (folder / f"{name}.{rank}").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    cases.FOLDER, rank = Path(sys.argv[1]), int(sys.argv[2])
    for name, ranks in (each.split(":") for each in sys.argv[3:]):
        if rank < int(ranks):
            run(cases.FOLDER, rank, name, int(ranks))
