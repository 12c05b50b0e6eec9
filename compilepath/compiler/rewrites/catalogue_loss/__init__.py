"""Computes a cross entropy over a catalogue in tiles, where nothing else reads its logits."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import functional

from compilepath.compiler.nodes import become, calls_to, example, users_line
from compilepath.compiler.rewrites.catalogue_loss.calls import (
    are_alike,
    have_one_shape,
    is_tensor,
    name_of,
    needs_gradient,
    passes_gradients,
    snapshot,
)
from compilepath.compiler.rewrites.catalogue_loss.logits import Logits, find_logits
from compilepath.dense.catalogue_loss import catalogue_loss
from compilepath.embedding.ops.ranges import within

# On a CPU, tiles drew level with Inductor's code at half as many logits, and gained little with 256 items.
MIN_CPU_ITEMS, MIN_LOGITS = 1024, 1 << 18
# With so many items a few rows cost about the same either way, so the first batch need not be large.
# On a GPU, where nothing was timed and tiles add launches, fewer items are left alone.
MANY_ITEMS = 1 << 15


class _Total(NamedTuple):
    """How the model goes from the loss function's result to the value that the operator gives in its place."""

    nodes: list[fx.Node]  # the loss function first
    reduction: str
    weighing: fx.Node | None = None  # the one that multiplies the rows' losses
    row_weights: fx.Node | None = None


def tile_catalogue_losses(graph: fx.Graph) -> None:
    if calls_to(graph, torch.autograd.grad):  # the operator has no second derivative
        return
    for loss in calls_to(graph, functional.cross_entropy, functional.nll_loss):
        given = _arguments_of(loss)
        logits = find_logits(given["input"], loss) if _is_served(loss, given) else None
        if logits is None or not _is_normalised_once(logits, loss) or not _pays(example(given["input"])):
            continue
        total = _total_of(loss, given["reduction"])
        if needs_gradient(total.nodes[-1]) and not all(map(passes_gradients, logits.nodes + total.nodes)):
            continue
        _replace(loss, given, logits, total)


def _arguments_of(loss: fx.Node) -> dict[str, Any]:
    bound = inspect.signature(loss.target).bind(*loss.args, **loss.kwargs)  # type: ignore[arg-type]
    bound.apply_defaults()
    return {"label_smoothing": 0.0, **bound.arguments}


def _is_served(loss: fx.Node, given: dict[str, Any]) -> bool:
    """Leaves to torch the arguments that it would refuse, too."""
    if not (is_tensor(loss) and are_alike(given["input"], loss) and is_tensor(given["target"])):
        return False
    logits, target, weights = (example(given[name]) for name in ("input", "target", "weight"))
    smoothing = given["label_smoothing"]
    return (
        logits.dtype in (torch.float32, torch.float64)
        and logits.dim() >= 2
        and (target.dtype, target.device) == (torch.int64, logits.device)
        and have_one_shape(target, logits.new_empty((logits.size(0), *logits.shape[2:])))
        and (weights is None or _are_class_weights(given["weight"], given["input"]))
        and isinstance(smoothing, int | float)
        and 0 <= smoothing <= 1
        and given["reduction"] in ("none", "sum", "mean")
        and given["size_average"] is None
        and given["reduce"] is None
    )


def _are_class_weights(weights: fx.Node, logits: fx.Node) -> bool:
    one_each = example(logits).new_empty(example(logits).size(1))
    is_own = weights is not logits and not needs_gradient(weights)
    return is_own and are_alike(weights, logits) and have_one_shape(weights, one_each)


def _is_normalised_once(logits: Logits, loss: fx.Node) -> bool:
    """`nll_loss` needs a `log_softmax`, after which rows may only change places. `cross_entropy` has its own."""
    kinds = [step.kind for step in logits.steps if step.kind != "rows"]
    if loss.target is functional.cross_entropy:
        return "log_softmax" not in kinds
    return kinds[-1:] == ["log_softmax"] and kinds.count("log_softmax") == 1


def _pays(logits: torch.Tensor) -> bool:
    """Sizes that vary are judged by the batch at hand, which adds no guard."""
    items, count = _size_now(logits.size(1)), _size_now(logits.numel())
    if items is None:
        return False
    return items >= MANY_ITEMS or (logits.is_cpu and items >= MIN_CPU_ITEMS and (count is None or count >= MIN_LOGITS))


def _size_now(size: Any) -> int | None:
    """None if it depends on the batch's contents."""
    return size if isinstance(size, int) else size.node.hint


def _total_of(loss: fx.Node, reduction: str) -> _Total:
    """Takes in `(losses * mask).sum()` and the like, which spares computing the logits a second time."""
    total = _Total([loss], reduction)
    while reduction == "none" and len(total.nodes[-1].users) == 1:
        losses = total.nodes[-1]
        (node,) = losses.users
        name, total = name_of(node), total._replace(nodes=[*total.nodes, node])
        if not are_alike(node, loss) or node.kwargs:
            break
        if name in ("sum", "mean") and len(node.args) == 1:
            return total._replace(reduction="sum" if name == "sum" else "mean_of_rows")
        others: list[Any] = [each for each in node.args if each is not losses]
        if name == "mul" and total.weighing is None and len(others) == 1 and _are_row_weights(others[0], losses):
            total = total._replace(weighing=node, row_weights=others[0])
        elif name not in ("view", "reshape", "flatten", "view_as", "reshape_as") or node.args[0] is not losses:
            break
    return _Total([loss], reduction)


def _are_row_weights(weights: Any, losses: fx.Node) -> bool:
    is_beside = is_tensor(weights) and example(weights).device == example(losses).device
    return is_beside and not needs_gradient(weights) and have_one_shape(weights, losses)


def _replace(loss: fx.Node, given: dict[str, Any], logits: Logits, total: _Total) -> None:
    graph, result, ignore_index = loss.graph, total.nodes[-1], given["ignore_index"]
    factors = logits.remove()
    with graph.inserting_before(loss):
        items = graph.call_method("size", (factors.table, 0))
        message = f"{name_of(loss)} got index {{found}}, but takes {{range}}{users_line(loss)}"
        target = graph.call_function(within, (given["target"], items, False, ignore_index, message))
        class_weights = snapshot(given["weight"])
    with graph.inserting_before(total.weighing or loss):
        row_weights = snapshot(total.row_weights)
    tensors = (given["input"], factors.table, factors.bias, target, class_weights, row_weights, factors.all_hidden)
    options = (total.reduction, ignore_index, float(given["label_smoothing"]), needs_gradient(result))
    become(result, catalogue_loss, *tensors, *options)
    for node in reversed(total.nodes[:-1]):
        graph.erase_node(node)
