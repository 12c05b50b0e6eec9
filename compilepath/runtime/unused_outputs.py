"""Gives no gradient to what lies only behind outputs that the loss does not use, as eager gives none.

To autograd a compiled graph is one node, which makes up zeros for them. Weight decay or momentum would act on those.
"""

import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from compilepath._compat import autograd
from compilepath.optim.backward import withhold_gradients
from compilepath.optim.lazy_gradient import SumsOfSquares

Grads = tuple[Tensor | None, ...]
Reached = Mapping[int, frozenset[int] | None]


def without_unused_gradients(compiled: Callable[..., Any], reached: Reached) -> Callable[..., Any]:
    """`reached` is from `inputs_reached`."""
    if not reached:
        return compiled
    known = [each for each in reached.values() if each is not None] or [frozenset()]
    optional = frozenset.union(*known) - frozenset.intersection(*known)

    def run(*arguments: Any) -> Any:
        first = autograd.next_node_number()
        outputs = compiled(*arguments)
        edges = {position: autograd.compiled_edge(outputs[position], first) for position in reached}
        nodes = {edge[0] for edge in edges.values() if edge}
        if len(nodes) == 1:
            by_result = {edge[1]: reached[position] for position, edge in edges.items() if edge}
            keys = {position: autograd.edge_key(arguments[position]) for position in optional}
            nodes.pop().register_hook(_hook(by_result, keys))
        return outputs

    return run


def _hook(reached: Reached, keys: Mapping[int, Hashable]) -> Callable[..., Grads | None]:
    """`reached` goes by the node's results, and `keys` by the positions of the inputs that not all of them reach."""

    def hook(grads: Grads, given: Grads) -> Grads | None:
        if torch.compiler.is_compiling() or autograd.is_compiled_backward():
            return None
        used = [reached.get(number) for number, grad in enumerate(given) if grad is not None]
        if not used:
            return _withhold(grads, lambda key: True)
        if not keys or None in used:
            return None
        unreached = {keys[position] for position in set(keys).difference(*filter(None, used))}
        return _withhold(grads, unreached.__contains__) if unreached else None

    return hook


def _withhold(grads: Grads, is_unreached: Callable[[Hashable], bool]) -> Grads:
    def goes_without(leaf: Tensor) -> bool:
        return is_unreached(id(leaf)) and _takes_none(leaf)

    def is_withheld(before: Any, number: int) -> bool:
        return is_unreached((before, number)) if (leaf := autograd.leaf_of(before)) is None else goes_without(leaf)

    node = autograd.current_node()
    withhold_gradients(node, is_unreached, _takes_none)
    for before, _ in node.next_functions:
        SumsOfSquares.withhold(before, goes_without)
    edges = zip(node.next_functions, grads, strict=True)
    return tuple(None if grad is None or is_withheld(*edge) else grad for edge, grad in edges)


def _takes_none(leaf: Tensor) -> bool:
    """Autograd would call a hook with None, which few hooks expect."""
    if hooks := autograd.gradient_hooks(leaf)[0]:
        warnings.warn(
            "compilepath: a parameter with a gradient hook lies only behind outputs that the loss does not use, so it "
            "gets a zero gradient where eager gives none. Return only the outputs that this step trains on.",
            stacklevel=1,
        )
    return not hooks
