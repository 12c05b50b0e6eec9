"""Small helpers for reading and editing graphs."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from compilepath._compat.compiler import fake_mode_of
from compilepath._compat.operators import argument_names

FLAG = 2  # the place, among a check's results, of the flag that says its batch is valid

OUR_FOLDER, TORCHS_FOLDER = (f"{folder}/" for folder in (Path(__file__).parents[1], Path(torch.__file__).parent))


def calls_to(graph: fx.Graph, *targets: Callable[..., Any]) -> list[fx.Node]:
    return sorted(node for target in targets for node in graph.find_nodes(op="call_function", target=target))


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """An operator's arguments, by the names in its schema."""
    return dict(zip(argument_names(node.target), node.args), **node.kwargs)


def set_arguments(node: fx.Node, **changed: Any) -> None:
    """An argument with a default can be set only if those before it were given."""
    node.args, node.kwargs = tuple((arguments_of(node) | changed).values()), {}


def become(node: fx.Node, target: Any, /, *args: Any, **kwargs: Any) -> None:
    """Turns it into another call. A string names a method."""
    node.op = "call_method" if isinstance(target, str) else "call_function"
    node.target, node.args, node.kwargs = target, args, kwargs


def example(argument: Any) -> Any:
    """In Dynamo's graph: the fake tensor or the number that an argument stands for."""
    return argument.meta.get("example_value") if isinstance(argument, fx.Node) else argument


def is_trained(argument: Any) -> bool:
    """In Dynamo's graph: whether it takes a gradient."""
    return getattr(example(argument), "requires_grad", False)


def squeezed_sizes(node: Any) -> list[Any]:
    """In Dynamo's graph: the sizes that a `squeeze` drops if they are 1."""
    dims: Any = (node.args[1:] or (node.kwargs.get("dim"),))[0]
    shape = example(node.all_input_nodes[0]).shape
    chosen = range(len(shape)) if dims is None else [dims, *node.args[2:]] if isinstance(dims, int) else dims
    return [shape[dim] for dim in chosen if shape]


def value(node: Any) -> Tensor:
    """The fake tensor that a node gives."""
    return node.meta["val"]


def call(graph: fx.Graph, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """Adds a node, with the fake value that Inductor needs."""
    node = graph.call_function(target, args, kwargs)
    fake_args, fake_kwargs = fx.map_arg((args, kwargs), value)
    with fake_mode_of(fake_args):
        node.meta["val"] = target(*fake_args, **fake_kwargs)
    return node


def with_inputs(roots: Iterable[Any]) -> set[fx.Node]:
    """These nodes, and all that they are computed from."""
    needed: set[fx.Node] = set()
    waiting = [root for root in roots if isinstance(root, fx.Node)]
    while waiting:
        if (node := waiting.pop()) not in needed:
            needed.add(node)
            waiting += node.all_input_nodes
    return needed


def _frames(node: fx.Node) -> list[tuple[str, str]]:
    """The files and lines that led to the node, outside torch."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return [frame for frame in frames if not frame[0].startswith(TORCHS_FOLDER)]


def is_ours(node: fx.Node) -> bool:
    """Whether it is one of our operators, or an adapter's code made it."""
    by_adapter = any(
        file.startswith((f"{OUR_FOLDER}frontend", f"{OUR_FOLDER}distributed")) for file, _ in _frames(node)[-1:]
    )
    return by_adapter or getattr(node.target, "namespace", None) == "compilepath"


def users_line(node: fx.Node) -> str:
    """For the end of a message."""
    return "".join(f" ({file}:{line})" for file, line in _frames(node)[-1:] if not file.startswith(OUR_FOLDER))


def refuse_nested_tensors(graph: fx.GraphModule) -> None:
    """Tracing a lookup of nested ids, below Dynamo, ends the process."""
    if any(getattr(node.meta.get("example_value"), "is_nested", False) is True for node in graph.graph.nodes):
        raise NotImplementedError("this use of nested tensors is not compiled; pass ids and offsets")
