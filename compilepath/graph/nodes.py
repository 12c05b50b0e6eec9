"""Small helpers for editing ATen graphs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from compilepath._compat.compiler import fake_mode_of


def calls_to(graph: fx.Graph, *targets: Callable[..., Any]) -> list[fx.Node]:
    return sorted(node for target in targets for node in graph.find_nodes(op="call_function", target=target))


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
