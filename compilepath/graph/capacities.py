"""Works out how a whole-step graph's inputs can live in fixed buffers, as replaying it needs."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from compilepath._compat.compiler import was_written
from compilepath.graph.nodes import calls_to, value
from compilepath.ops.fbgemm import fbgemm_lookup, mend_bags
from compilepath.ops.jagged import check_key_bounds
from compilepath.ops.lookup import check_bags, hand_over, pool

aten = torch.ops.aten
_ALIASES = (aten.detach.default, aten.alias.default)
# These read only as many ids and bags as the check found.
_PADDING_PROOF = (check_bags, pool, hand_over, operator.getitem, *_ALIASES)
_SMALLEST_CAPACITY = 256


class NotReplayable(Exception):
    """The message says why."""


def capacity_for(count: int) -> int:
    """Powers of two: few recordings, and never more than twice the memory."""
    return max(_SMALLEST_CAPACITY, 1 << (count - 1).bit_length())


@dataclass
class Roles:
    """By position among the forward graph's inputs. Other tensors stay where they are."""

    copied: list[int] = field(default_factory=list)
    padded: dict[int, list[int]] = field(default_factory=dict)  # each with the inputs that give its size
    same_size: list[tuple[int, int]] = field(default_factory=list)  # ids and their weights
    counted: list[tuple[fx.Node, int, int]] = field(default_factory=list)  # a check, its ids, its lengths or -1


def find_roles(graph: fx.Graph, inputs: Sequence[Any], stationary: set[int], device: torch.device) -> Roles:
    """For the graph that computes gradients. `stationary` has the positions of parameters and buffers."""
    graph.eliminate_dead_code(lambda node: node.is_impure() or node.target in (check_bags, hand_over))
    if calls_to(graph, fbgemm_lookup, mend_bags, check_key_bounds):
        raise NotReplayable("it uses FBGEMM's operators or takes the batch apart by key")
    if any(free_unbacked_symbols(node.meta["val"]) for node in graph.nodes if _has_sizes(node)):
        raise NotReplayable("a size in it depends on the batch's contents")
    placeholders = list(graph.find_nodes(op="placeholder"))
    position = {node: index for index, node in enumerate(placeholders)}
    roles, strides = Roles(), set()
    for check in calls_to(graph, check_bags):
        ids, lengths, weights, bags_per_key = (_origin(each) for each in check.args[2:6])
        if bags_per_key in position and all(user.target is check_bags for user in bags_per_key.users):
            strides.add(position[bags_per_key])
        elif bags_per_key is not None and value(bags_per_key).device != device:
            raise NotReplayable("its batch sizes per feature are computed on the host")
        if ids not in position or (bags_per_key and lengths not in position):
            continue
        groups = [[ids, *([weights] if weights else [])], *([[lengths]] if bags_per_key else [])]
        paddable = [group for group in groups if _can_pad(graph, group)]
        for node in (node for group in paddable for node in group):
            size = value(node).size(0).node.expr  # type: ignore[attr-defined]
            roles.padded[position[node]] = [position[p] for p in placeholders if _is_symbol(p, size)]
        if paddable:
            roles.counted.append((check, position[ids], position[lengths] if bags_per_key else -1))
            roles.same_size += [(position[ids], position[weights])] if weights in position else []

    for index, (node, given) in enumerate(zip(placeholders, inputs)):
        if not isinstance(given, Tensor) or index in stationary or index in roles.padded:
            continue
        if given.device != device and index not in strides:
            if given.numel() and any(getattr(user.target, "namespace", "") != "compilepath" for user in _readers(node)):
                raise NotReplayable("it computes with a tensor on the host")
        elif not _is_handle_or_token(node):
            if was_written(value(node)):
                raise NotReplayable("it writes to its batch")
            roles.copied.append(index)
    return roles


def _has_sizes(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor | torch.SymInt | torch.SymFloat)


def _origin(node: Any) -> Any:
    while node is not None and node.target in _ALIASES:
        node = node.args[0]
    return node


def _readers(node: fx.Node) -> list[fx.Node]:
    return [each for user in node.users for each in (_readers(user) if user.target in _ALIASES else [user])]


def _is_symbol(node: fx.Node, symbol: Any) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt) and node.meta["val"].node.expr == symbol


def _is_handle_or_token(node: fx.Node) -> bool:
    return any(user.target is check_bags and node in map(_origin, user.args[:2]) for user in _readers(node))


def _can_pad(graph: fx.Graph, group: list[fx.Node]) -> bool:
    """Whether nothing but lookups can tell how long these inputs are."""
    if any(node.op != "placeholder" or value(node).dim() != 1 or value(node).requires_grad for node in group):
        return False
    sizes: list[Any] = [value(node).size(0) for node in group]
    if not all(isinstance(size, torch.SymInt) and size.node.expr.is_Symbol for size in sizes):
        return False
    symbols = {size.node.expr for size in sizes}
    for node in graph.nodes:
        if _has_sizes(node) and not symbols.isdisjoint(free_symbols(node.meta["val"])):
            is_stranger = node.op == "placeholder" and isinstance(node.meta["val"], Tensor) and node not in group
            if is_stranger or any(user.target not in _PADDING_PROOF for user in node.users):
                return False
    return all(value(node).is_contiguous() for node in group)
