"""Measures where the time of a compiled step goes."""

from collections import Counter
from collections.abc import Callable, Sequence

from torch.profiler import ProfilerActivity, profile, record_function

from compilepath.explain.calls import CallArgs, copied
from compilepath.explain.report import Timing

_STEPS = 8
_STEP, _GRAPH = "compilepath step", "## Call CompiledFxGraph"
_PARTS = {
    "checking the batch": ("check_bags", "check_range"),
    "looking up rows": ("pool", "weight_gradient", "gather_rows", "fbgemm_lookup"),
    "updating tables": ("update_tables", "squared_norm", "sum_of_squares", "hand_over", "fbgemm_backward"),
    "dense gradients of tables": ("dense_gradients",),
}
_PART_OF = {f"compilepath::{operator}": part for part, operators in _PARTS.items() for operator in operators}
_DENSE, _OWN_STEP, _OUTSIDE = "dense layers and their optimizers", "the optimizers' own code", "outside any graph"


def time_step(step: Callable[..., object], calls: Sequence[CallArgs]) -> tuple[Timing, ...]:
    """The host's time, longest part first. It trains."""

    def run(count: int) -> None:
        for arguments in [copied(calls[number % len(calls)]) for number in range(count)]:
            with record_function(_STEP):
                step(*arguments)

    run(len(calls) + 2)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        run(_STEPS)
    microseconds: Counter[str] = Counter()
    waiting = [(event, _OUTSIDE) for event in profiler.events() or () if event.name == _STEP]
    while waiting:
        event, part = waiting.pop()
        if part == _OUTSIDE and event.name.startswith((_GRAPH, "Optimizer.step")):
            part = _DENSE if event.name.startswith(_GRAPH) else _OWN_STEP
        part = _PART_OF.get(event.name, part)
        microseconds[part] += event.self_cpu_time_total
        waiting += ((child, part) for child in event.cpu_children)
    return tuple(Timing(part, total / _STEPS / 1e3) for part, total in microseconds.most_common())
