"""Reports each table's kernel, and the planner's decision on its update."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.optim import Optimizer

from compilepath.compiler.gradients import looks_up_rows, trainable_inputs
from compilepath.compiler.nodes import arguments_of, calls_to
from compilepath.compiler.routes import Hooks, refusal_for
from compilepath.explain.calls import CallTarget
from compilepath.explain.report import Fallback, TableReport
from compilepath.kernels.library import owner_if_handle, owner_of
from compilepath.optim.ops import sum_of_squares
from compilepath.optim.planner import BY_ROW, NO_OPTIMIZER, Method, Stage, UpdatePlan, accesses_in_graph, plain_tables
from compilepath.optim.slots import VIEWS, Slot


class GraphInputs:
    """How a model's graphs reach its parameters. Everything is keyed by id, in the order that it was met."""

    def __init__(self) -> None:
        self.lookups: dict[int, Any] = {}
        self.trainable: dict[int, Tensor] = {}
        self.indexed: dict[int, Tensor] = {}  # those whose rows torch's own operators look up
        self.read_whole: set[int] = set()  # those that something else reads, which makes a sparse gradient dense
        self.penalised: list[Tensor] = []

    def add(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
        nodes = list(graph.graph.find_nodes(op="placeholder"))
        for position, is_indexed in trainable_inputs(graph, inputs).items():
            node, value = nodes[position], inputs[position]
            if node.users and value.is_leaf and not owner_if_handle(value):  # a later graph takes activations too
                self.trainable[id(value)] = value
                if is_indexed:
                    self.indexed[id(value)] = value
                if not all(looks_up_rows(user, node) for user in node.users):
                    self.read_whole.add(id(value))
        for node in calls_to(graph.graph, sum_of_squares):
            tables = owner_of(inputs[nodes.index(node.all_input_nodes[0])]).tables
            self.penalised.append(tables.weights[arguments_of(node)["table"]])
        self.lookups |= {id(lookup): lookup for lookup in map(owner_if_handle, inputs) if lookup}


class TableReporter:
    """`optimizers` is None if the user did not say which train the model."""

    def __init__(self, target: CallTarget, optimizers: Sequence[Optimizer] | None, inputs: GraphInputs) -> None:
        self._inputs, self._knows_optimizers = inputs, optimizers is not None
        self._plain, modules = plain_tables(target.owner, inputs.indexed.values()), target.named_modules()
        called = [lookup.tables for lookup in inputs.lookups.values()]
        tables = [table for table in self._plain.values() if table.requires_grad]  # some are read outside any graph
        is_replicated = target.sharded.is_replicated if target.sharded else lambda parameter: False
        accesses = accesses_in_graph(
            called, [*inputs.trainable.values(), *tables], inputs.trainable.values(), is_replicated, inputs.penalised
        )
        self._plan = UpdatePlan(Stage.GRAPH, optimizers or (), accesses)
        self._decisions = {id(each.access.parameter): each for each in self._plan.decisions}
        self._sparse = {key for each in called for key in each.sparse}
        self._sparse |= {id(m.weight) for _, m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}
        self._paths: dict[int, str] = {}
        self._at_address: dict[int, str] = {}  # a fused collection's parameters view a flat buffer
        for path, module in reversed(modules):
            self._paths[id(module)] = path or "model"
            for name, parameter in module.named_parameters(path, recurse=False):
                self._paths[id(parameter)] = name.removesuffix(".weight")
                if parameter.dim() == 2 and type(parameter) in (nn.Parameter, *VIEWS):
                    self._at_address[parameter.data_ptr()] = self._paths[id(parameter)]

    def tables(self) -> Iterator[TableReport]:
        seen: set[tuple[int, int]] = set()
        for lookup in self._inputs.lookups.values():
            tables, fbgemm = lookup.tables, getattr(lookup, "fbgemm_reason", "")
            kernel = "fbgemm" if fbgemm else tables.kernels.LANGUAGE
            for table, weight in zip(tables.layout.tables, tables.weights):
                if (id(weight), table.offset) in seen or not table.name:  # a rank without shards has a nameless one
                    continue
                seen.add((id(weight), table.offset))
                name = self._paths.get(id(weight), table.name)
                if weight.dim() == 1:
                    name = f"{self._paths.get(id(lookup.module()), 'model')}[{table.name}]"
                    name = self._at_address.get(weight.data_ptr() + table.offset * weight.element_size(), name)
                if tables.own_update is None:
                    yield self._table(name, table.rows, table.dim, kernel, weight)
                else:
                    detail = "rows in place, by the module's own optimizer"
                    detail += f"; FBGEMM's kernels serve it because {fbgemm}" if fbgemm else ""
                    yield TableReport(name, table.rows, table.dim, kernel, "rows", detail)
        for key, weight in self._plain.items():
            if (key, 0) not in seen and key in self._paths:
                yield self._table(self._paths[key], weight.size(0), weight.size(1), "torch", weight)

    def fallbacks(self) -> Iterator[Fallback]:
        """What keeps `compile_step` from running the optimizers in the forward pass's graph."""
        refusal = refusal_for(self._plan, Hooks.ABSENT, accumulates=False)
        obstacles = [refusal.reason, *self._plan.obstacles] if refusal else self._plan.steps_after
        for obstacle in dict.fromkeys(obstacles if self._knows_optimizers else ()):
            reason = f"the forward pass, the backward pass and the optimizers are not one graph, because {obstacle}"
            yield Fallback("step", reason, "The result is still eager's. Remove that cause for the fastest route.")

    def _table(self, name: str, rows: int, width: int, kernel: str, weight: Tensor) -> TableReport:
        def report(update: str, detail: str, *costs: int) -> TableReport:
            return TableReport(name, rows, width, kernel, update, detail, *costs)

        decision = self._decisions.get(id(weight))
        if decision is None:
            return report("frozen", "none; it is frozen")
        if decision.method is Method.ROWS:
            return report("rows", f"{_rows_moved(decision.slot)} in place, by {decision.owner}")
        if not self._knows_optimizers and decision.reason == NO_OPTIMIZER:
            return report("unknown", f"depends on the optimizer, which was not given; {BY_ROW}")
        if id(weight) in self._sparse and id(weight) not in self._inputs.read_whole:
            return report("sparse", f"a sparse gradient, because {decision.reason}")
        size, rule = rows * width * weight.element_size(), decision.rule
        state = len(rule.state_names) * math.prod(rule.state_shape(weight)) / weight.numel() if rule else 0
        # The gradient is written and read; the table and its state are read and written.
        traffic = size * (4 + 2 * state if rule or decision.reason in self._plan.obstacles else 2)
        return report("dense", f"a dense gradient, because {decision.reason}", size, int(traffic))


def _rows_moved(slot: Slot | None) -> str:
    if slot is None or not slot.swept:
        return "rows"
    return "the rows that still move," if slot.may_rest and slot.parameter.dtype == torch.float32 else "every row,"
