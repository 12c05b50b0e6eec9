"""Each table's kernel, and the route by which it is updated."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.optim import Optimizer

from compilepath._compat.modules import attached_optimizers
from compilepath.explain.report import Fallback, TableReport
from compilepath.guard import Guard
from compilepath.kernels.library import owner_if_handle
from compilepath.optim import slots

_LOOKUPS = (functional.embedding, functional.embedding_bag, torch.embedding, torch.index_select, "index_select")
_BY_ROW = "plain SGD, Adagrad, row-wise Adagrad and SparseAdam go by row"


class Uses:
    """How the graphs reach tables. Everything is keyed by id, in the order that it was met."""

    def __init__(self) -> None:
        self.lookups: dict[int, Any] = {}
        self.direct: dict[int, Tensor] = {}  # trainable inputs
        self.indexed: dict[int, Tensor] = {}  # those of them whose rows torch's own operators look up
        self.read_whole: set[int] = set()  # and those that something else reads, which makes a gradient dense

    def add(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
        for node, value in zip(graph.graph.find_nodes(op="placeholder"), inputs):
            if lookup := owner_if_handle(value):
                self.lookups[id(lookup)] = lookup
            elif isinstance(value, Tensor) and value.requires_grad and node.users:
                self.direct[id(value)] = value
                if value.dim() == 2 and any(_looks_up(user, node) for user in node.users):
                    self.indexed[id(value)] = value
                if not all(_looks_up(user, node) for user in node.users):
                    self.read_whole.add(id(value))


def _looks_up(user: fx.Node, table: fx.Node) -> bool:
    if user.target is operator.getitem and user.args[0] is table and isinstance(user.args[1], fx.Node):
        return isinstance(user.args[1].meta.get("example_value"), Tensor)
    return user.target in _LOOKUPS


class Routes:
    """`optimizers` is None if the user did not say which train the model."""

    def __init__(
        self, modules: Sequence[tuple[str, nn.Module]], optimizers: Sequence[Optimizer] | None, uses: Uses
    ) -> None:
        self._modules, self._optimizers, self._uses = modules, optimizers, uses
        self._paths: dict[int, str] = {}
        self._at_address: dict[int, str] = {}  # a fused collection's parameters view a flat buffer
        for path, module in reversed(modules):
            self._paths[id(module)] = path or "model"
            for name, parameter in module.named_parameters(path, recurse=False):
                self._paths[id(parameter)] = name.removesuffix(".weight")
                if parameter.dim() == 2 and type(parameter) is nn.Parameter:
                    self._at_address[parameter.data_ptr()] = self._paths[id(parameter)]
        self._owners = {
            id(parameter): optimizer
            for optimizer in optimizers or ()
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        self._read: dict[int, dict[int, slots.Owner]] = {}
        self._obstacles: dict[str, None] = {}

    def tables(self) -> Iterator[TableReport]:
        seen: set[tuple[int, int]] = set()
        for lookup in self._uses.lookups.values():
            tables, fbgemm = lookup.tables, getattr(lookup, "fbgemm_reason", "")
            kernel = "fbgemm" if fbgemm else tables.kernels.LANGUAGE
            for table, weight in zip(tables.layout.tables, tables.weights):
                if (id(weight), table.offset) in seen:
                    continue
                seen.add((id(weight), table.offset))
                name = self._paths.get(id(weight), table.name)
                if weight.dim() == 1:
                    name = f"{self._paths.get(id(lookup.module()), 'model')}[{table.name}]"
                    name = self._at_address.get(weight.data_ptr() + table.offset * weight.element_size(), name)
                if tables.own_update is None:
                    yield self._table(name, table.rows, table.dim, kernel, weight, id(weight) in tables.sparse)
                else:
                    detail = "rows in place, by the module's own optimizer"
                    detail += f"; FBGEMM's kernels serve it because {fbgemm}" if fbgemm else ""
                    yield TableReport(name, table.rows, table.dim, kernel, "rows", detail)
        plain = [module for _, module in self._modules if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
        sparse = {id(module.weight) for module in plain if module.sparse}
        held = [weight for module in plain for name, weight in module.named_parameters() if name == "weight"]
        for key, weight in ({id(weight): weight for weight in held} | self._uses.indexed).items():
            if (key, 0) not in seen and key in self._paths:
                yield self._table(self._paths[key], weight.size(0), weight.size(1), "torch", weight, key in sparse)

    def fallbacks(self) -> Iterator[Fallback]:
        """What keeps `compile_step` from running the optimizers in the forward pass's graph."""
        if self._optimizers is None:
            return
        looked_up = [weight for lookup in self._uses.lookups.values() for weight in lookup.tables.parameters]
        for parameter in (*self._uses.direct.values(), *looked_up):
            if parameter.requires_grad:
                self._slot(parameter)
        for obstacle in self._obstacles:
            reason = f"the forward pass, the backward pass and the optimizers are not one graph, because {obstacle}"
            yield Fallback("step", reason, "The result is still eager's. Remove that cause for the fastest route.")

    def _table(self, name: str, rows: int, width: int, kernel: str, weight: Tensor, sparse: bool) -> TableReport:
        def table(update: str, detail: str, *costs: int) -> TableReport:
            return TableReport(name, rows, width, kernel, update, detail, *costs)

        if not weight.requires_grad:
            return table("frozen", "none; it is frozen")
        slot = self._slot(weight)
        if kernel == "torch" and id(weight) not in self._uses.read_whole:
            cause = "no kernel of ours looks it up"
        elif id(weight) in self._uses.direct:
            cause = "the model also reads it directly"
        elif isinstance(slot, str):
            cause = slot
        elif slot is None and self._optimizers is None:
            return table("unknown", f"depends on the optimizer, which was not given; {_BY_ROW}")
        elif slot is None:
            cause = "no optimizer has it"
        elif slot.rule.row_action is None:
            cause = f"{_describe(slot)} moves rows that the batch did not touch; {_BY_ROW}"
        else:
            return table("rows", f"rows in place, by {_describe(slot)}")
        if sparse and id(weight) not in self._uses.read_whole:
            return table("sparse", f"a sparse gradient, because {cause}")
        size = rows * width * weight.element_size()
        state = 0.0
        if isinstance(slot, slots.Slot):
            state = len(slot.rule.state_names) * math.prod(slot.rule.state_shape(weight)) / weight.numel()
        # The gradient is written and read; the table and its state are read and written.
        traffic = size * (2 if slot is None else 4 + 2 * state)
        return table("dense", f"a dense gradient, because {cause}", size, int(traffic))

    def _slot(self, parameter: Tensor) -> slots.Slot | str | None:
        """A string says why the parameter's update cannot be in a graph."""
        guard, optimizer = Guard(), self._owners.get(id(parameter))
        if optimizer is None and not attached_optimizers(parameter):
            return None
        try:
            slots.require_no_global_hooks(guard)
            owner = slots.attached_owner(parameter, guard) or self._owner(optimizer, parameter)
            if guard.gradient_hooks(parameter):
                raise slots.NeedsEager("a parameter has a gradient hook")
            return slots.read_slot(parameter, owner, guard)
        except slots.NeedsEager as obstacle:
            self._obstacles[str(obstacle)] = None
            return str(obstacle)

    def _owner(self, optimizer: Any, parameter: Tensor) -> slots.Owner:
        if id(optimizer) not in self._read:
            self._read[id(optimizer)] = slots.read_owners([optimizer], Guard())
        return self._read[id(optimizer)][id(parameter)]


def _describe(slot: slots.Slot) -> str:
    options = [name for name in ("momentum", "weight_decay") if slot.owner.group.get(name)]
    name = type(slot.owner.optimizer).__name__ + (f" with {' and '.join(options)}" if options else "")
    return f"in-backward {name}" if slot.owner.in_backward else name
