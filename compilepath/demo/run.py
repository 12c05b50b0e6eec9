"""Trains on the click log and reports the loss, the compilation and the speed."""

import importlib.util
import statistics
import time

import torch

from compilepath import compile_step
from compilepath._compat.compiler import graphs_compiled
from compilepath.demo.click_log import KEYS, ClickLog
from compilepath.demo.timing import take_turns

_REPORTS = 10


def main(steps: int, device_type: str = "cpu") -> None:
    example = importlib.import_module(f"{__package__}.{'dlrm' if importlib.util.find_spec('torchrec') else 'fbgemm'}")
    device = torch.empty(0, device=device_type).device
    log, model = ClickLog(device=device), example.build(device)
    place = "the CPU" if device.type == "cpu" else torch.cuda.get_device_name(device)
    print(f"{example.TITLE}: {len(KEYS)} tables, variable batches of changing size, on {place}")
    step = compile_step(model, example.dense_optimizer(model))
    print("compiling...", flush=True)
    graphs, start = graphs_compiled(), time.perf_counter()
    losses = [float(step(*example.arguments(log.batch(0)))[0])]
    print(f"compiled in {time.perf_counter() - start:.1f} s")
    print(f"step {1:4d}/{steps}  loss {losses.pop():.4f}")
    for number in range(1, steps):
        losses.append(float(step(*example.arguments(log.batch(number)))[0]))
        if (number + 1) % max(steps // _REPORTS, 1) == 0:
            print(f"step {number + 1:4d}/{steps}  loss {statistics.mean(losses):.4f}", flush=True)
            losses = []
    print(f"graphs compiled: {graphs_compiled() - graphs}")

    print("timing...", flush=True)
    contenders = {
        "compilepath": (step, lambda number: example.arguments(log.batch(number))),
        "stock fused tables": (example.stock_step(device), lambda number: example.arguments(log.batch(number))),
        "stock fused tables, batches expanded": (example.stock_step(device), lambda n: example.expanded(log.batch(n))),
    }
    milliseconds = take_turns(contenders, rounds=5, first=steps, device=device)
    ours = milliseconds.pop("compilepath")
    print(f"compilepath: {ours:.2f} ms a step")
    for name, theirs in milliseconds.items():
        print(f"{name}: {theirs:.2f} ms a step, {theirs / ours:.1f} times as long")
