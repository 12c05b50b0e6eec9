"""Reads Dynamo's nodes as functional ATen operations, so that the spelling of a model no longer matters."""

import operator
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from compilepath._compat import recording
from compilepath._compat.compiler import is_plain_fake
from compilepath.compiler.nodes import example
from compilepath.embedding.indices import operation_name

aten = torch.ops.aten

_DROPOUTS = (functional.dropout, torch.dropout)
_AUGMENTED = (operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.iand, operator.ior)
_OUR_AND_FOREIGN = ("compilepath", "fbgemm")


class Obstacle(Exception):
    """Completes "the attention runs padded, because"."""


@dataclass(eq=False)
class Value:
    """A tensor at one moment."""

    name: str  # of its ATen operator, "dropout", or empty if it is only known as a node's result
    fake: Tensor
    node: fx.Node  # in which it is made
    is_learned: bool  # a gradient flows through it
    op: Any = None
    given: dict[str, Any] = field(default_factory=dict)  # the operator's arguments, with values for tensors
    part: int | None = None  # if the operator has several results
    held_by: fx.Node | None = None  # a node that gives it
    copy_before: fx.Node | None = None  # set if that node's tensor is written to: here it still holds this value

    @property
    def input(self) -> "Value":
        return next(iter(self.given.values()))

    @property
    def inputs(self) -> list["Value"]:
        return [each for each in leaves(list(self.given.values())) if isinstance(each, Value)]

    def __str__(self) -> str:
        return f"`{operation_name(self.node.target) or self.name}`"


def leaves(nested: Any) -> list[Any]:
    return [leaf for each in nested for leaf in leaves(each)] if isinstance(nested, list | tuple) else [nested]


def storages(node: fx.Node) -> set[int]:
    tensors = (each for each in leaves(example(node)) if is_plain_fake(each) and each.layout == torch.strided)
    return set(map(recording.storage_of, tensors))


def writes_first_argument(node: fx.Node) -> bool:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    in_place = node.target in _AUGMENTED or node.kwargs.get("inplace") is True or name.partition(".")[0].endswith("_")
    return in_place and bool(node.args) and is_plain_fake(example(node)) and example(node) is example(node.args[0])


class Values:
    """For the nodes that run under one autocast setting. The others' results are taken as they are.

    Use it under `recording.on_fakes`.
    """

    def __init__(self, graph: fx.Graph, modes: dict[fx.Node, recording.Modes], own: fx.Node) -> None:
        self._modes, self._autocast = modes, modes[own].autocast
        self._results: dict[fx.Node, Any] = {}
        self._writers: dict[int, list[fx.Node]] = defaultdict(list)
        for node in filter(writes_first_argument, graph.nodes):
            self._writers[recording.storage_of(example(node))].append(node)
        self.pure: set[fx.Node] = set()  # nodes that may go when nothing reads them

    def read(self, node: fx.Node, reader: fx.Node, looks_inside: bool = True) -> Any:
        """What `reader` finds in the node's tensor, or in its tuple of them."""
        fake = example(node)
        if not looks_inside:
            copy_before = reader if recording.times_written(fake) else None
            return Value("", fake, node, fake.requires_grad, held_by=node, copy_before=copy_before)
        if not is_plain_fake(fake) or not recording.times_written(fake):
            return self._result(node)
        writers = self._writers[recording.storage_of(fake)]
        since = [each for each in writers if node < each < reader]
        if len(writers) == recording.times_written(fake) and all(example(each) is fake for each in since):
            return self._result([node, *since][-1])
        return self.read(node, reader, looks_inside=False)

    def _result(self, node: fx.Node) -> Any:
        if node not in self._results:
            result = self._results[node] = self._understood(node)
            fake = example(node)
            if isinstance(result, Value) and result.held_by is None:
                result.held_by, result.copy_before = node, node.next if recording.times_written(fake) else None
        return self._results[node]

    def _understood(self, node: fx.Node) -> Any:
        fake = example(node)
        result = self._operations(node) if self._can_record(node) else None
        if result is None:
            return Value("", fake, node, fake.requires_grad) if is_plain_fake(fake) else None
        if isinstance(result, Value) and result.is_learned and not (fake.requires_grad and self._modes[node].grad):
            return Value("detach", result.fake, node, False, aten.detach.default, {"self": result})
        return result

    def _can_record(self, node: fx.Node) -> bool:
        module = getattr(node.target, "__module__", None) or "torch"
        is_torchs = module.partition(".")[0] in ("torch", "_operator", "builtins") and "higher_order" not in module
        return (
            node.op in ("call_function", "call_method")
            and is_torchs
            and not module.endswith(_OUR_AND_FOREIGN)
            and bool(storages(node))
            and not node.meta.get("unbacked_bindings")
            and node in self._modes
            and self._modes[node].autocast == self._autocast
        )

    def _operations(self, node: fx.Node) -> Any:
        first: Any = node.args[0] if node.args else None
        if node.target is operator.getitem and isinstance(example(first), list | tuple):
            parts = self._result(first)
            if parts is None or recording.times_written(example(node)):
                return None
            self.pure.add(node)
            return parts[node.args[1]]
        if node.target in _DROPOUTS and first and example(node) is not example(first):
            source = self.read(first, node)
            return Value("dropout", example(node), node, source.is_learned, given={"input": source})
        inputs = {each: self.read(each, node) for each in node.all_input_nodes if storages(each)}
        if not all(isinstance(each, Value) for each in inputs.values()):
            return None
        try:
            with torch.no_grad():
                result = _Recording(node).run(inputs)
        except Obstacle as obstacle:
            node.meta.setdefault("obstacle", str(obstacle))
            return None
        except Exception:  # whatever cannot be traced again simply stays as it is
            return None
        self.pure.add(node)
        return result


class _Recording:
    def __init__(self, node: fx.Node) -> None:
        self._node = node
        self._values: dict[int, Value] = {}  # by the identity of a tensor in `_tensors`
        self._tensors: list[Tensor] = []

    def run(self, inputs: dict[fx.Node, Value]) -> Any:
        node, stand_ins = self._node, {}
        for source, value in inputs.items():
            fake = example(source)
            stand_ins[source] = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
            self._note(stand_ins[source], value)
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: stand_ins.get(each, example(each)))
        function: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
        with recording.recording(self._hear):
            result = function(*args, **kwargs)
        if [getattr(each, "dtype", None) for each in leaves(result)] != [
            getattr(each, "dtype", None) for each in leaves(example(node))
        ]:
            raise LookupError("it ran under other settings")
        return self._as_values(result)

    def _note(self, tensor: Tensor, value: Value) -> None:
        self._values[id(tensor)] = value
        self._tensors.append(tensor)

    def _as_values(self, nested: Any) -> Any:
        if isinstance(nested, list | tuple):
            return list(map(self._as_values, nested))
        return self._values[id(nested)] if isinstance(nested, Tensor) else nested

    def _hear(self, op: Any, arguments: dict[str, Any], result: Any) -> None:
        name = operation_name(op)
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Obstacle("dropout draws a number for every cell of the padded scores")
        if not any(isinstance(each, Tensor) for each in leaves(result)):
            return
        if name == "lift_fresh" and result.dim() == 0:  # `torch.tensor(number)`
            op, name = aten.scalar_tensor.default, "scalar_tensor"
            arguments = {"s": result.constant.item(), "dtype": result.dtype, "device": result.device}
            arguments |= {"layout": None, "pin_memory": None}
        if recording.mutates(op):
            op = self._without_writing(op, result)
        elif "batch_norm" in name:
            raise LookupError("it updates its statistics without saying so")
        given = {key: self._as_values(each) for key, each in arguments.items()}
        is_learned = name != "detach" and any(
            each.is_learned for each in Value("", result, self._node, False, op, given).inputs
        )
        for part, tensor in enumerate(result) if isinstance(result, list | tuple) else [(None, result)]:
            fake = tensor.detach()  # the shape must outlast an in-place view operation
            self._note(tensor, Value(name, fake, self._node, is_learned and fake.is_floating_point(), op, given, part))

    def _without_writing(self, op: Any, written: Tensor) -> Any:
        is_seen_elsewhere = any(
            each is not written and recording.storage_of(each) == recording.storage_of(written)
            for each in self._tensors
        )
        is_input = self._values[id(written)].node is not self._node
        if is_seen_elsewhere or (is_input and not writes_first_argument(self._node)):
            raise LookupError("a view of it is written to")
        return getattr(getattr(aten, operation_name(op)), op.__name__.partition(".")[2])
