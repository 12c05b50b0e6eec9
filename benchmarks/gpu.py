"""Step time, launches and the kernels' bandwidth on a GPU, at each workload's batch size and at eight times that.

python benchmarks/gpu.py [--workloads criteo ranking] [--without-replay] [--plain]

`--rehearse` goes through it all at toy sizes in Triton's interpreter. Its figures mean nothing.
"""

import argparse
import functools
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import plain_models
import torch
from shapes import WORKLOADS, Workload, draw_bags
from torch import Tensor, nn

import compilepath
from compilepath.embedding.batch import Bags, Call, RawBags
from compilepath.embedding.keys import KeyOrder
from compilepath.embedding.launch.triton import checked
from compilepath.embedding.spec import Feature, Layout, TableSpec
from compilepath.embedding.tables import TableSet
from compilepath.embedding.targets import Target, UpdateArgs, group_targets
from compilepath.kernels.variant import Action

REPLAY, NO_REPLAY = "compile_step, replay", "compile_step"
SPEED_TARGETS = {"criteo": 3.0, "ranking": 3.0}  # times the baseline, with replay
BANDWIDTH_TARGETS = {("heavy", "lookup"): 0.7, ("heavy", "backward"): 0.4}  # of a copy's
Step = Callable[[Any], Sequence[Tensor]]


class Field(NamedTuple):
    """One workload's contenders. The first is a baseline."""

    steps: dict[str, Step]
    build_batch: Callable[[Workload, int], Any]


def has_stock(device: torch.device) -> bool:
    """Whether TorchRec is installed, with an FBGEMM that has tables for this device."""
    try:
        import fbgemm_gpu
        import torchrec  # noqa: F401
    except (ImportError, OSError):
        return False
    return device.type == "cpu" or getattr(fbgemm_gpu, "__variant__", "") == "cuda"


def loop(model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> Step:
    def step(batch: Any) -> tuple[Tensor]:
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss = model(batch)[0]
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        return (loss.detach(),)

    return step


def stock_field(w: Workload, device: torch.device, modes: dict[str, str | None]) -> Field:
    from workloads import build_batch, build_model, build_optimizer

    from compilepath.demo.stock import with_fused_tables

    steps: dict[str, Step] = {}
    for name in ("stock", "stock, dense compiled"):
        sharded = with_fused_tables(build_model(w, device), device)
        parent = sharded.module.model if w.dlrm else sharded.module
        for part in () if name == "stock" else ("dense_arch", "inter_arch", "over_arch") if w.dlrm else ("head",):
            setattr(parent, part, torch.compile(getattr(parent, part), dynamic=True))
        steps[name] = loop(sharded, [build_optimizer(w, sharded.module)])
    for name, mode in modes.items():
        model = build_model(w, device)
        steps[name] = compilepath.compile_step(model, build_optimizer(w, model), kernels="triton", mode=mode)
    return Field(steps, build_batch)


def plain_field(w: Workload, device: torch.device, modes: dict[str, str | None]) -> Field:
    steps: dict[str, Step] = {}
    for name in ("nn.EmbeddingBag, eager", "nn.EmbeddingBag, Inductor", *modes):
        model = plain_models.build_model(w, device)
        optimizers = plain_models.build_optimizers(w, model)
        if name in modes:
            steps[name] = compilepath.compile_step(model, optimizers, kernels="triton", mode=modes[name])
            continue
        if name.endswith("Inductor"):  # it cannot compile a sparse gradient, so it gets all the rest
            model.head = torch.compile(model.head, dynamic=True)
        steps[name] = loop(model, optimizers)
    return Field(steps, plain_models.build_batch)


def seconds_for(run: Callable[[], object], device: torch.device) -> float:
    wait = getattr(torch, device.type).synchronize
    wait()
    start = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - start


def require_same_losses(steps: dict[str, Step], batches: Sequence[Any], device: torch.device) -> None:
    losses = {name: [float(step(batch.to(device))[0]) for batch in batches] for name, step in steps.items()}
    expected = next(iter(losses.values()))
    for name, found in losses.items():
        torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-3, msg=f"{name} learns otherwise: {losses}")


def race(steps: dict[str, Step], batches: Sequence[Any], device: torch.device, rounds: int) -> dict[str, float]:
    """Median seconds a step. Contenders take turns, after two rounds in which graphs are recorded."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(2 + rounds):
        for name, step in steps.items():
            moved = [batch.to(device) for batch in batches]  # new objects, as TorchRec's cache what they compute
            seconds[name].append(seconds_for(functools.partial(list, map(step, moved)), device) / len(batches))
    return {name: statistics.median(each[2:]) for name, each in seconds.items()}


def launches(step: Step, batch: Any, device: torch.device) -> str:
    with torch.profiler.profile() as profile:
        seconds_for(lambda: step(batch), device)
    events = [each for each in profile.events() if not each.is_user_annotation]
    calls = [each.name for each in events if each.name.startswith("cu") and each.device_type.name == "CPU"]
    by_host = sum(any(word in name for word in ("Launch", "Memcpy", "Memset")) for name in calls)
    graphs, on_device = sum("GraphLaunch" in name for name in calls), sum(e.device_type.name == "CUDA" for e in events)
    return f"{by_host:4d} launches ({graphs} of graphs), {on_device:4d} kernels and copies"


def device_seconds(run: Callable[[], object], device: torch.device) -> float:
    """Replayed, so that Python's share does not count."""
    run()
    repeats = 1
    if device.type == "cuda":
        graph, repeats = torch.cuda.CUDAGraph(), 10
        with torch.cuda.graph(graph):
            for _ in range(repeats):
                run()
        run = graph.replay
    return statistics.median(seconds_for(run, device) for _ in range(repeats)) / repeats


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written in a second."""
    source = torch.zeros(2**28 if device.type == "cuda" else 2**10, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_seconds(lambda: target.copy_(source), device)


def kernel_bandwidths(w: Workload, device: torch.device) -> dict[str, float]:
    """The bytes that each pass cannot avoid, over its time. Hot rows come from the cache.

    A lookup moves each id, its row, and the output. The backward pass moves each id and its row of the gradient, and
    reads and writes each distinct row and its row-wise Adagrad state. Its sort counts as time, but not as bytes.
    """
    keys = [str(index) for index in range(w.features)]
    weights = [torch.ones(w.rows, w.width, device=device) for _ in keys]
    features = tuple(Feature(key, index, index * w.width, False) for index, key in enumerate(keys))
    tables = TableSet(Layout(tuple(TableSpec(key, w.rows, w.width) for key in keys), features, False), weights, checked)
    targets = group_targets(
        [tables], [Target(id(each), Action.ROWWISE_ADAGRAD, each, [each.new_zeros(w.rows)]) for each in weights]
    )
    step = UpdateArgs(torch.tensor([1e-3, 1e-8, 0.0, 0.0, 1.0] * w.features, device=device))
    calls, moved, row = [], {"lookup": 0, "backward": 0}, weights[0][0].nbytes
    for seed in range(3):
        ids, lengths, inverse = draw_bags(w, w.samples, torch.Generator().manual_seed(seed))
        counts, expansion = torch.tensor([[len(each)] for each in lengths]), torch.stack(inverse).to(device)
        raw = RawBags(
            ids.to(device), torch.cat(lengths).to(device), None, counts, expansion if w.user_features else None
        )
        offsets, extents, _ = checked.check(tables, KeyOrder.of(keys, keys), raw, w.samples, None)
        out = torch.empty(w.samples, tables.dim, device=device)
        calls.append(Call(Bags(raw.ids, offsets, extents, None, raw.inverse), out))
        distinct = sum(len(part.unique()) for part in ids.split([int(each.sum()) for each in lengths]))
        moved["lookup"] += ids.nbytes + len(ids) * row + out.nbytes
        moved["backward"] += ids.nbytes + len(ids) * row + 2 * distinct * (row + 4)
    passes = {  # the pooled rows then serve as the gradient
        "lookup": lambda: [checked.pool(tables, *call) for call in calls],
        "backward": lambda: [checked.merge(targets, [call], step) for call in calls],
    }
    return {name: moved[name] / device_seconds(run, device) for name, run in passes.items()}


def against(target: float | None, reached: float) -> str:
    return "" if target is None else f"; target {target:g} {'met' if reached >= target else 'MISSED'}"


def measure(name: str, field: Field, w: Workload, device: torch.device, copy: float, rehearse: bool) -> None:
    require_same_losses(field.steps, [field.build_batch(w, seed) for seed in range(3)], device)
    for factor in (1, 8):
        sized = replace(w, samples=factor * w.samples)
        batches = [field.build_batch(sized, seed) for seed in range(1 if rehearse else 10)]
        seconds = race(field.steps, batches, device, rounds=1 if rehearse else 7)
        baseline = min((each for each in seconds if each not in (REPLAY, NO_REPLAY)), key=seconds.__getitem__)
        print(f"{name}, {sized.samples} samples; the baseline is: {baseline}")
        for who, step in field.steps.items():
            ratio, counted = seconds[baseline] / seconds[who], launches(step, batches[0].to(device), device)
            target = SPEED_TARGETS.get(name) if who == REPLAY and factor == 1 else None
            print(f"  {who:26} {1e3 * seconds[who]:8.3f} ms {ratio:6.2f}x  {counted}{against(target, ratio)}")
        for part, rate in kernel_bandwidths(sized, device).items():
            verdict = against(BANDWIDTH_TARGETS.get((name, part)) if factor == 1 else None, rate / copy)
            print(f"  {part} {rate / 1e9:.0f} GB/s, {rate / copy:.2f} of a copy{verdict}", flush=True)
    for who in {REPLAY, NO_REPLAY} & field.steps.keys():
        field.steps[who].check()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--without-replay", action="store_true", help="also time the step without CUDA graphs")
    parser.add_argument("--plain", action="store_true", help="use nn.EmbeddingBag even if FBGEMM is there")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        parser.exit(1, "torch sees no GPU. --rehearse runs without one.\n")
    device = torch.device("cpu") if options.rehearse else torch.device("cuda", torch.cuda.current_device())
    is_stock, copy = not options.plain and has_stock(device), copy_bandwidth(device)
    where = "REHEARSAL in the interpreter" if options.rehearse else torch.cuda.get_device_name(device)
    print(f"{where}, torch {torch.__version__}; a copy moves {copy / 1e9:.0f} GB/s")
    print(
        "TorchRec models. The baselines are stock: FBGEMM's fused tables."
        if is_stock
        else "Plain torch models. The baselines are NOT stock TorchRec: nn.EmbeddingBag with sparse gradients."
    )
    modes = {REPLAY: "reduce-overhead", **({NO_REPLAY: None} if options.without_replay else {})}
    for name in options.workloads:
        w = WORKLOADS[name]
        if options.rehearse:
            w = replace(w, features=2, rows=50, samples=4, bag=min(w.bag, 2), user_features=min(w.user_features, 1))
        torch.compiler.reset()
        with warnings.catch_warnings():
            warnings.simplefilter("always", compilepath.SlowPathWarning)
            field = (stock_field if is_stock else plain_field)(w, device, modes)
            measure(name, field, w, device, copy, options.rehearse)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
