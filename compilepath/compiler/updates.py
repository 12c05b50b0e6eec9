"""Appends clipping, accumulation and every optimizer to a graph that computes gradients."""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from compilepath.compiler.capacities import Roles
from compilepath.compiler.gradients import Gradients
from compilepath.compiler.hook_ops import relay_flag, run_hooks
from compilepath.compiler.nodes import FLAG, arguments_of, calls_to, set_arguments, value
from compilepath.compiler.rewrites.layer_steps import Descent, fuse_layer_steps
from compilepath.embedding.ops.fbgemm import fbgemm_backward, fbgemm_lookup
from compilepath.embedding.ops.lookup import pool, weight_gradient
from compilepath.kernels.library import CHECKS
from compilepath.optim.ops import dense_gradients, squared_norm, sum_of_squares, update_tables
from compilepath.optim.rules import SGD, Rule

aten, prims = torch.ops.aten, torch.ops.prims
Value = Any  # an `fx.Proxy`: each operation on one adds a node
Average = Callable[[list[Value]], list[Value]]  # of the dense updates' gradients, over the ranks

_CALL = ("grad", "ids", "offsets", "extents", "weights", "inverse")  # among a `hand_over`'s arguments


class TensorLayout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class DenseUpdate(NamedTuple):
    """A parameter with a dense gradient, as the graph sees it."""

    position: int | None  # among the forward graph's inputs; None for a table that only lookups read
    is_table: bool
    is_added: bool  # the parameter itself is the first of the inputs that the update adds
    layouts: tuple[TensorLayout, ...]  # of the parameter and those inputs
    rule: Rule | None = None  # None: no optimizer has it, so its gradient is returned
    in_backward: bool = False
    coefficients: int = 0
    calls_hooks: bool = False


class UpdateSpec(NamedTuple):
    """All of a plan that is compiled in. Tables that are updated by row add nothing, however many there are."""

    dense: tuple[DenseUpdate, ...]
    defers_rows: bool  # an ordinary optimizer updates some table by row
    max_grad_norm: float | None
    accumulates: bool
    device: torch.device
    unscales: bool = False  # the loss was scaled, and an overflow skips the ordinary optimizers
    max_grad_value: float | None = None

    @property
    def takes_norm(self) -> bool:
        return self.max_grad_norm is not None or self.unscales


@dataclass
class _Parameter:
    update: DenseUpdate
    value: Value
    dtype: torch.dtype
    grad: Value  # None for a table, until its lookups' gradients are in
    state: list[Value] = field(default_factory=list)
    total: Value | None = None  # the accumulated gradient
    offset: int = 0  # of its coefficients

    @property
    def deferred(self) -> bool:
        return self.update.rule is not None and not self.update.in_backward

    def widened(self, tensor: Value) -> Value:
        return prims.convert_element_type.default(tensor, torch.float32) if self.dtype.itemsize < 4 else tensor


def append_updates(gradients: Gradients, spec: UpdateSpec, average: Average | None, roles: Roles | None) -> None:
    """The graph's new inputs are the updater's handle, coefficients and added inputs, then any true counts for `roles`.

    Its outputs are the model's, then the gradients of tensors that no optimizer has, any to be ignored, and last
    the norm if it `takes_norm`.
    """
    graph = gradients.graph.graph
    graph.erase_node(graph.output_node())
    proxy: Any = functools.partial(fx.Proxy, tracer=fx.proxy.GraphAppendingTracer(graph))
    inputs = _new_inputs(graph, proxy)
    updater, coefficients = next(inputs), next(inputs)
    parameters = [_parameter(update, gradients, spec, inputs, proxy) for update in spec.dense]
    offset = 2
    for each in sorted(parameters, key=lambda each: each.deferred):
        each.offset, offset = offset, offset + each.update.coefficients

    if roles:
        roles.read_counts_from(next(inputs).node)
    if gradients.valid is not None:
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            graph.call_function(relay_flag, (gradients.valid, []))
    kept = _order_fbgemm_updates(graph)
    handed_over = [fx.map_arg([arguments_of(node)[name] for name in _CALL], proxy) for _, node in gradients.lookups]
    calls: list[Any] = [list(column) for column in zip(*handed_over)]  # all the gradients, all the ids, and so on
    factors = [proxy(arguments_of(node)["factor"]) for _, node in gradients.penalties()]
    calls = [aten.stack.default(factors) if factors else None, *calls] if calls else []
    after = [proxy(node) for node in calls_to(graph, pool, weight_gradient, sum_of_squares)]
    tables = [each for each in parameters if each.update.is_table]
    if tables:
        grads = dense_gradients(updater, after, [table.value for table in tables], *calls)
        for index, table in enumerate(tables):
            table.grad = grads[index] if table.grad is None else table.grad + grads[index]
    if gradients.valid is not None:
        _finish_backward(parameters, updater, proxy(gradients.valid), list(map(proxy, gradients.after)))
    if average is not None:
        for each, grad in zip(parameters, average([each.grad for each in parameters])):
            each.grad = grad
    elif gradients.valid is None and all(each.dtype != torch.float64 for each in parameters):
        descents = {p.grad.node: Descent(p.value.node, p.offset) for p in parameters if _only_descends(p, spec)}
        done = fuse_layer_steps(graph, descents, coefficients.node, gradients.outputs)
        parameters = [each for each in parameters if each.value.node not in done]

    is_last = aten.select.int(coefficients, 0, 0) > 0 if spec.accumulates else None
    for each in parameters:
        if each.total is not None:
            each.grad = each.grad + each.total
    clips_rows, norm, scale = spec.defers_rows and spec.takes_norm, None, None
    if spec.takes_norm:
        norm, scale = _clip(parameters, spec, squared_norm(updater, *calls) if clips_rows else None, coefficients)
    writes = _optimizer_writes(parameters, coefficients, is_last, scale, spec)
    flags = [proxy(check)[FLAG] for check in calls_to(graph, *CHECKS)]
    valid = functools.reduce(operator.and_, flags) if flags else None
    if calls:
        row_scale = prims.convert_element_type.default(scale, torch.float32) if clips_rows else None
        update_tables(updater, after, valid, row_scale, *calls)

    # A gradient or an output may be a view of a parameter, so nothing is written until all are computed.
    unowned = [each.grad for each in parameters if each.update.rule is None]
    returned: list[Value] = [aten.clone.default(g) if valid is None else torch.where(valid, g, 0.0) for g in unowned]
    for old, new in writes:
        aten.copy_.default(old, new)
    graph.output((*gradients.outputs, *(each.node for each in returned), *kept, *([] if norm is None else [norm.node])))
    graph.eliminate_dead_code(lambda node: node.is_impure() or node.target in CHECKS)
    gradients.graph.recompile()


def _only_descends(parameter: _Parameter, spec: UpdateSpec) -> bool:
    is_altered = parameter.deferred and (spec.takes_norm or spec.accumulates or spec.max_grad_value is not None)
    return parameter.update.rule == SGD() and not is_altered


def _finish_backward(parameters: list[_Parameter], updater: Value, valid: Value, after: list[Value]) -> None:
    """Saved tensors may be views of parameters, unknown to the compiler, and hooks may read them.

    So hooks wait for the whole backward pass, and every write waits for both.
    """
    hooked = [each for each in parameters if each.update.calls_hooks]
    if hooked:
        grads = run_hooks(updater, after, [each.grad for each in hooked])
        for index, each in enumerate(hooked):
            each.grad = grads[index]
    relay_flag(valid, [*after, *(each.grad for each in hooked)])


def _order_fbgemm_updates(graph: fx.Graph) -> list[fx.Node]:
    """FBGEMM's backward writes its tables, so each waits for every check, every lookup and the one before it.

    Returns the result that the graph must keep, lest they be dropped as unused.
    """

    def results(index: int, before: fx.Node, *targets: Any) -> list[fx.Node]:
        with graph.inserting_before(before):
            producers = [node for node in calls_to(graph, *targets) if node < before]
            return [graph.call_function(operator.getitem, (node, index)) for node in producers]

    earlier: list[fx.Node] = []
    for node in calls_to(graph, fbgemm_backward):
        set_arguments(node, flags=results(FLAG, node, *CHECKS), after=results(1, node, fbgemm_lookup) + earlier)
        with graph.inserting_after(node):
            earlier = [graph.call_function(operator.getitem, (node, 0))]
    return earlier


def _new_inputs(graph: fx.Graph, proxy: Any) -> Iterator[Value]:
    last = list(graph.find_nodes(op="placeholder"))[-1]
    while True:
        with graph.inserting_after(last):
            last = graph.placeholder("step_input")
            last.target = last.name
        yield proxy(last)


def _parameter(
    update: DenseUpdate, gradients: Gradients, spec: UpdateSpec, inputs: Iterator[Value], proxy: Any
) -> _Parameter:
    grad = None if update.position is None else gradients.grads.get(update.position)
    if update.is_added:
        parameter = _Parameter(update, next(inputs), update.layouts[0].dtype, grad and proxy(grad))
    elif update.position is None or gradients.valid is not None:  # only its gradient is wanted
        parameter = _Parameter(update, None, value(grad).dtype, proxy(grad))
    else:
        node = list(gradients.graph.graph.find_nodes(op="placeholder"))[update.position]
        parameter = _Parameter(update, proxy(node), value(node).dtype, grad and proxy(grad))
    if update.rule is not None:
        parameter.state = [next(inputs) for _ in update.rule.state_names]
    if parameter.deferred and spec.accumulates:
        parameter.total = next(inputs)
    return parameter


def _clip(
    parameters: list[_Parameter], spec: UpdateSpec, rows_squared: Value | None, coefficients: Value
) -> tuple[Value, Value]:
    """The norm of the ordinary optimizers' gradients, and the factor that unscales them and clips them.

    Under a scaler, the factor is NaN after an overflow.
    """
    unscale = aten.select.int(coefficients, 0, 1)
    grads = [each.widened(each.grad) for each in parameters if each.deferred]
    squares = [torch.sum(grad * grad) for grad in grads] + ([] if rows_squared is None else [rows_squared])
    norm = torch.sqrt(functools.reduce(operator.add, squares or [unscale * 0])) * unscale
    scale = (
        unscale if spec.max_grad_norm is None else unscale * torch.clamp(spec.max_grad_norm / (norm + 1e-6), max=1.0)
    )
    return norm, torch.where(torch.isfinite(norm), scale, torch.nan) if spec.unscales else scale


def _optimizer_writes(
    parameters: list[_Parameter], coefficients: Value, is_last: Value, scale: Value | None, spec: UpdateSpec
) -> list[tuple[Value, Value]]:
    writes = []
    for each in parameters:
        if each.update.rule is None:
            continue
        numbers = [aten.select.int(coefficients, 0, each.offset + index) for index in range(each.update.coefficients)]
        grad = each.widened(each.grad)
        if each.deferred and scale is not None:
            grad = grad * scale
        if each.deferred and spec.max_grad_value is not None:
            grad = torch.clamp(grad, -spec.max_grad_value, spec.max_grad_value)
        olds = [each.value, *each.state]
        news = each.update.rule.apply(each.widened(each.value), grad, list(map(each.widened, each.state)), numbers)
        if each.deferred and spec.unscales:
            news = [torch.where(torch.isnan(scale), old, new) for new, old in zip(news, olds)]  # type: ignore[arg-type]
        if each.total is not None:
            news = [torch.where(is_last, new, old) for new, old in zip(news, olds)]
            writes.append((each.total, torch.where(is_last, 0.0, each.grad)))
        writes += zip(olds, news)
    return writes
