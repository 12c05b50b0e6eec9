"""The assertions."""

import copy
import functools
import random
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from compilepath._compat.export import load_package
from compilepath._compat.modules import attached_optimizers
from compilepath.compiler.gradients import loss_in
from compilepath.embedding.launch.select import check_choice
from compilepath.errors import ExportError
from compilepath.explain import Explanation, explain
from compilepath.explain.calls import CallTarget, copied
from compilepath.explain.dry_run import Optimizers, find_recompiles, observed
from compilepath.explain.samples import Samples
from compilepath.export import export
from compilepath.export.outputs import plain_output
from compilepath.export.replica import unwrap
from compilepath.snapshot import restored
from compilepath.step import compile_step, listed
from compilepath.testing import noise
from compilepath.testing.awkward import derive
from compilepath.wrapper import compile

LossFn = Callable[..., Any] | None
# Adam turns noise into a step of either sign. All these runs take eager's sign by chance once in 4,096 times.
_JITTERED_RUNS = 12


def assert_one_graph(
    model: Any, batches: Any, optimizer: Optimizers = None, *, loss_fn: LossFn = None, kernels: str = "auto"
) -> None:
    """The forward pass has no graph break. With `optimizer`, the whole step is one graph.

    Args:
        model: A module, one of its methods, or a function. If it is sharded, every rank makes this call.
        batches: A list of batches, or one example to derive `awkward_batches` from. A tuple is one call's arguments.
        optimizer: One or several, to test `compile_step`. Without it, `compile` is tested.
        loss_fn: Called as `loss_fn(model, *batch)` in place of the model.
        kernels: As for `compile_step`.
    """
    __tracebackhide__ = True
    case = _Case(model, batches, optimizer, loss_fn, kernels)
    report = case.explain()
    if report.breaks or not report.graphs or any(each.subject.startswith("graph ") for each in report.fallbacks):
        problem = "the model does not trace into one graph"
    else:
        problem = "the training step is not one graph" * any(each.subject == "step" for each in report.fallbacks)
    if problem := case.target.on_any_rank(problem):
        case.fail(problem, report)


def assert_no_recompiles(
    model: Any, batches: Any, optimizer: Optimizers = None, *, loss_fn: LossFn = None, kernels: str = "auto"
) -> None:
    """The first batch's compilation serves the others, under `compile`, or with `optimizer`, under `compile_step`.

    Batches of one sample may have one more between them.

    Args:
        model, batches, optimizer, loss_fn, kernels: As for `assert_one_graph`.
    """
    __tracebackhide__ = True
    case = _Case(model, batches, optimizer, loss_fn, kernels)
    target = case.target
    with target.restored(case.optimizers), observed(target, kernels) as events:
        if case.optimizers is None and target.sharded and loss_fn:  # only a compiled model sends its ids
            compiled: Any = functools.partial(loss_fn, compile(target.model, kernels=kernels))
        elif case.optimizers is None:
            compiled = compile(target.function, kernels=kernels)
        else:
            compiled = compile_step(target.model, case.optimizers, loss_fn=loss_fn, kernels=kernels)
        recompiles = find_recompiles(lambda arguments: compiled(*copied(arguments)), case.calls, events, target)
    single = [Samples(target, arguments).count == 1 for arguments in case.calls]
    excused = next((number for number, each in enumerate(single) if each != single[0]), None)
    unexpected = ", ".join(case.names[each.batch] for each in recompiles if each.batch != excused)
    if problem := target.on_any_rank(unexpected and f"the model recompiles on {unexpected}"):
        case.fail(problem, replace(case.explain(), recompiles=recompiles))


def assert_matches_eager(
    model: Any,
    batches: Any,
    optimizer: Optimizers = None,
    *,
    loss_fn: LossFn = None,
    kernels: str = "auto",
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """`compile_step` gives eager's loss on each batch, and ends with its weights, buffers and optimizer state.

    A difference passes if eager's own rounding makes ones like it, or if it is within the tolerances.

    Args:
        model, batches, loss_fn, kernels: As for `assert_one_graph`. The model must be a module.
        optimizer: One or several. By default, plain SGD trains the parameters that have no in-backward optimizer.
        rtol, atol: 1e-3 and 1e-4. If neither is given, a difference must also be within 1% of the tensor's update.
    """
    __tracebackhide__ = True
    if optimizer is None:
        free = [each for each in model.parameters() if each.requires_grad and not attached_optimizers(each)]
        optimizer = [torch.optim.SGD(free, lr=0.01)] if free else []
    case = _Case(model, batches, optimizer, loss_fn, kernels)
    target, optimizers = case.target, case.optimizers or []

    def eager_step(*arguments: Any) -> Any:
        for each in optimizers:
            each.zero_grad()
        output = target.function(*arguments)
        if (loss := loss_in(output)) is None or loss.numel() != 1:
            raise ValueError("the model's output, or its first element, must be the loss; otherwise pass loss_fn")
        loss.backward()
        for each in optimizers:
            each.step()
        return output

    def train(step: Callable[..., Any]) -> noise.TrainingRun:
        before, results = _training_state(target, optimizers), {}
        for number, (name, arguments) in enumerate(zip(case.names, case.calls)):
            torch.manual_seed(number)
            random.seed(number)
            results[f"the loss on {name}"] = loss_in(step(*copied(arguments))).detach().clone()  # type: ignore[union-attr]
        return noise.TrainingRun(before, results | _training_state(target, optimizers))

    with target.restored(optimizers), noise.Precision() as precision:
        expected = train(eager_step)
    is_finite = all(loss.isfinite() for loss in list(expected.after.values())[: len(case.calls)])
    if problem := target.on_any_rank("" if is_finite else "the loss is not finite in eager"):
        raise ValueError(f"{problem}, so there is nothing to compare")
    with target.restored(optimizers), observed(target, kernels):
        actual = train(compile_step(target.model, optimizers, loss_fn=loss_fn, kernels=kernels))
    judge = noise.Judge(expected, rtol, atol)

    def differences(names: Iterable[str]) -> dict[str, str]:
        found = {
            name: judge.difference(name, actual)
            if judge.can_compare(name, actual)
            else _difference(actual.after.get(name), expected.after.get(name), judge.rtol, judge.atol)
            for name in names
        }
        return {name: difference for name, difference in found.items() if difference}

    differing = differences({**expected.after, **actual.after})
    for seed in range(_JITTERED_RUNS if target.on_any_rank(", ".join(differing)) else 0):
        with target.restored(optimizers):
            noise.jitter(target.owner.parameters(), precision.epsilon, seed)
            judge.observe(train(eager_step), differing)
    problems = (f"{name} differs from eager's. {difference}" for name, difference in differences(differing).items())
    if problem := target.on_any_rank(next(problems, "")):
        case.fail(problem)


def assert_export_round_trips(
    model: Any, batches: Any, *, package: bool = False, rtol: float = 1e-3, atol: float = 1e-4
) -> None:
    """Exported from the first batch, saved and loaded, the program gives the model's output in evaluation mode.

    Args:
        model, batches: As for `assert_one_graph`.
        package: Whether to build and check the AOTInductor package too.
        rtol, atol: As for `torch.testing.assert_close`. Integers must be equal.
    """
    __tracebackhide__ = True
    with _evaluating(unwrap(model)), torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        case = _Case(model, batches, None, None, "auto")
        try:
            exported = export(model, case.calls[0])
        except ExportError as error:
            case.fail(f"the model does not export: {error}")
        exported.save(Path(folder, "program.pt2"))
        files = {"saved program": torch.export.load(Path(folder, "program.pt2")).module()}
        if package:
            exported.package(Path(folder, "package.pt2"))
            files["package"] = load_package(str(Path(folder, "package.pt2")))
        for name, arguments in zip(case.names, case.calls):
            expected = plain_output(case.target.model(*copied(arguments)))
            for kind, run in files.items():
                try:
                    actual = run(*exported.flatten(*copied(arguments)))
                except (RuntimeError, AssertionError) as error:
                    case.fail(f"the {kind} rejects {name}: {error}")
                if difference := _difference(actual, expected, rtol, atol):
                    case.fail(f"the {kind} differs from the model on {name}. {difference}")


class _Case:
    def __init__(self, model: Any, batches: Any, optimizer: Optimizers, loss_fn: LossFn, kernels: str) -> None:
        self.target, self._kernels = CallTarget(unwrap(model), loss_fn, check_choice(kernels)), kernels
        self.optimizers = None if optimizer is None else listed(optimizer)
        self.calls = self.target.calls(batches)
        self.names = [f"batch {number}" for number in range(len(self.calls))]
        if self.target.is_one_batch(batches):
            derived = derive(self.target, self.calls[0])
            self.calls = list(derived.values())
            self.names = [f"batch {number} ({name})" for number, name in enumerate(derived)]

    def explain(self) -> Explanation:
        target = self.target
        return explain(target.model, self.calls, self.optimizers, loss_fn=target.loss_fn, kernels=self._kernels)

    def fail(self, message: str, report: Explanation | None = None) -> NoReturn:
        __tracebackhide__ = True
        try:
            diagnosis = str(report or self.explain())
        except Exception as error:  # the first failure is the one to report
            diagnosis = f"explain failed too, with {type(error).__name__}: {error}"
        raise AssertionError(f"{message}\n\n{diagnosis}")


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    owner = getattr(model, "__self__", model)
    with restored(owner, optimizer_state=False):
        if isinstance(owner, torch.nn.Module):
            owner.eval()
        yield


def _training_state(target: CallTarget, optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    state = {repr(name): value for name, value in target.owner.state_dict().items()}
    for name, parameter in target.owner.named_parameters():
        for optimizer in (*optimizers, *attached_optimizers(parameter)):
            for key, value in getattr(optimizer, "state", {}).get(parameter, {}).items():
                state[f"{type(optimizer).__name__}'s {key!r} for {name!r}"] = value
    if target.sharded is not None:
        for name, of_table in target.sharded.fused_optimizer.state_dict()["state"].items():
            state |= {f"{key!r} for {name!r}": value for key, value in of_table.items()}
        for name, value in list(state.items()):
            if hasattr(value, "local_shards"):
                del state[name]
                state |= {f"{name} at {each.metadata.shard_offsets}": each.tensor for each in value.local_shards()}
    return {name: each.clone() if isinstance(each, Tensor) else copy.deepcopy(each) for name, each in state.items()}


def _difference(actual: Any, expected: Any, rtol: float, atol: float) -> str:
    if isinstance(expected, Mapping | list | tuple) or isinstance(actual, Mapping | list | tuple):
        ours, theirs = (dict(enumerate(v)) if isinstance(v, list | tuple) else v for v in (actual, expected))
        if not (isinstance(ours, Mapping) and isinstance(theirs, Mapping) and ours.keys() == theirs.keys()):
            return "The two differ in structure."
        found = ((key, _difference(ours[key], theirs[key], rtol, atol)) for key in theirs)
        return next((f"[{key!r}]: {difference}" for key, difference in found if difference), "")
    if not isinstance(expected, Tensor | float) or not isinstance(actual, Tensor | float):
        return "" if type(actual) is type(expected) and actual == expected else f"{actual!r} is not {expected!r}."
    # Half-precision results differ by their last bit wherever the order of a sum does.
    coarse = isinstance(expected, Tensor) and expected.is_floating_point()
    rtol = max(rtol, 2 * torch.finfo(expected.dtype).eps) if coarse else rtol  # type: ignore[union-attr]
    exact = isinstance(expected, Tensor) and not (expected.is_floating_point() or expected.is_complex())
    try:
        torch.testing.assert_close(actual, expected, rtol=rtol * (not exact), atol=atol * (not exact), equal_nan=True)
    except (AssertionError, TypeError) as error:
        return " ".join(str(error).split())
    return ""
