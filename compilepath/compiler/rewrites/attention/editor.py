"""Adds nodes to Dynamo's graph, and either takes them back or removes what they have made unnecessary."""

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from compilepath._compat import recording
from compilepath.compiler.nodes import example
from compilepath.compiler.rewrites.attention.histories import pad_at
from compilepath.compiler.rewrites.attention.values import Obstacle, Value, leaves, storages, writes_first_argument

_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


class Editor:
    """New nodes go before `place`. Use it under `recording.on_fakes`."""

    def __init__(self, place: fx.Node) -> None:
        self._graph, self._place = place.graph, place
        self._added: list[fx.Node] = []
        self._nodes: dict[Value, fx.Node] = {}

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The arguments may hold values and symbolic sizes, as well as nodes."""
        args, kwargs = fx.node.map_aggregate((args, kwargs), self._as_argument)  # type: ignore[misc]
        fake_args, fake_kwargs = fx.map_arg((args, kwargs), example)
        return self._add(target(*fake_args, **fake_kwargs), target, args, kwargs)

    def call_in_place_of(self, original: fx.Node, fake: Any, target: Callable[..., Any], *args: Any) -> fx.Node:
        """For a call that finds the size which `original` found in the data. It takes over that size's symbol."""
        node = self._add(fake, target, args, {})
        recording.move_symbols(original, node)
        return node

    def _add(self, fake: Any, target: Callable[..., Any], args: Any, kwargs: Any) -> fx.Node:
        with self._graph.inserting_before(self._place):
            node = self._graph.call_function(target, args, kwargs)
        node.meta.update(example_value=fake, stack_trace=self._place.meta.get("stack_trace"))
        self._added.append(node)
        return node

    def call_before(self, place: fx.Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        own, self._place = self._place, place
        try:
            return self.call(target, *args, **kwargs)
        finally:
            self._place = own

    def _as_argument(self, argument: Any) -> Any:
        if isinstance(argument, Value):
            return self.node_for(argument)
        if isinstance(argument, torch.SymInt):
            return self._size(recording.formula_of(argument))
        if isinstance(argument, torch.SymFloat | torch.SymBool):
            raise Obstacle("it computes with a float that changes between calls")
        return self._size(argument) if isinstance(argument, sympy.Expr) else argument

    def node_for(self, value: Value) -> fx.Node:
        if value not in self._nodes:
            if value.held_by and value.copy_before:
                node = self.call_before(value.copy_before, torch.clone, value.held_by)
            elif value.held_by:
                node = value.held_by
            elif value.op is None:
                node = value.node
            else:
                node = self.repeat(value, value.given)
            self._nodes[value] = node
        return self._nodes[value]

    def repeat(self, value: Value, given: dict[str, Any]) -> fx.Node:
        """Calls the value's operator with these arguments."""
        args, kwargs = recording.by_position(value.op, given)
        node = self.call(value.op, *args, **kwargs)
        return self.cast(
            node if value.part is None else self.call(operator.getitem, node, value.part), value.fake.dtype
        )

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return node if example(node).dtype == dtype else self.call(torch.ops.aten.to.dtype, node, dtype)

    def empty_like(self, fake: Tensor, place: fx.Node) -> fx.Node:
        """With its very strides, which decide where dropout puts each random number."""
        layout = list(fake.shape), list(fake.stride())
        return self.call_before(place, torch.empty_strided, *layout, dtype=fake.dtype, device=fake.device)

    def _size(self, formula: Any) -> Any:
        """Built from where its symbols first appear, so that no padded tensor is kept for its size."""
        if formula.is_Integer:
            return int(formula)
        if formula.func.__name__ in _ON_SIZES:
            combine = functools.partial(self.call, _ON_SIZES[formula.func.__name__])
            return functools.reduce(combine, map(self._size, formula.args))
        for node in self._graph.nodes:
            if node is self._place:
                break
            fake = example(node)
            for dim, size in enumerate(fake.shape if isinstance(fake, Tensor) else [fake]):
                if isinstance(size, torch.SymInt) and recording.formula_of(size) == formula:
                    return node if size is fake else self.call(torch.ops.aten.sym_size.int, node, dim)
        raise Obstacle(f"its size {formula} cannot be computed without it")

    def take_back(self) -> None:
        for node in sorted(self._added, reverse=True):
            self._graph.erase_node(node)

    def unread_without(self, replaced: fx.Node, removable: Collection[fx.Node]) -> list[fx.Node]:
        """The nodes that can go with `replaced`, if its users read the last new node instead."""
        gone, read_later = {replaced}, set[int]()
        inputs = {storage for node in self._graph.find_nodes(op="placeholder") for storage in storages(node)}
        for node in reversed(self._graph.nodes):
            if node is replaced:
                continue
            is_removable = node in removable or pad_at(node) or _is_unused_part(node) or _is_shape(node)
            is_read = not _is_shape(node) and any(user not in gone for user in node.users)
            is_seen = writes_first_argument(node) and storages(node) & (read_later | inputs)
            if is_removable and not is_read and not is_seen:
                gone.add(node)
            elif not _is_shape(node):
                read_later.update(*map(storages, node.all_input_nodes))
        return [node for node in gone if not _is_shape(node) or node.args[0] in gone or not node.users]

    def erase(self, nodes: list[fx.Node]) -> None:
        for node in filter(_is_shape, nodes):
            fake, self._place = example(node), node
            sizes = [self._as_argument(each) for each in leaves(fake)]
            for user in list(node.users):
                replacement = (
                    self.call(torch.Size, sizes) if isinstance(fake, tuple) else self.call(operator.add, *sizes, 0)
                )
                user.replace_input_with(node, replacement)
        for node in sorted(nodes, reverse=True):
            self._graph.erase_node(node)


def _is_shape(node: fx.Node) -> bool:
    return node.target in ("size", torch.ops.aten.sym_size.int) and "example_value" in node.meta


def _is_unused_part(node: fx.Node) -> bool:
    return node.target is operator.getitem and isinstance(example(node.args[0]), list | tuple) and not node.users
