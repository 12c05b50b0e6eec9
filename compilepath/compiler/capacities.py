"""Works out how a whole-step graph's inputs can live in fixed buffers, as replaying it needs."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from compilepath._compat.compiler import was_written
from compilepath._compat.distributed import COLLECTIVES
from compilepath.compiler.gradients import Gradients
from compilepath.compiler.nodes import arguments_of, calls_to, set_arguments, value, with_inputs
from compilepath.dense.attention.ops import attention_backward, attention_forward
from compilepath.dense.catalogue_loss import sweep_catalogue
from compilepath.embedding.ops.gather import add_rows, gather_rows
from compilepath.embedding.ops.lookup import check_bags, hand_over, pool, weight_gradient
from compilepath.embedding.ops.ranges import check_range
from compilepath.kernels.library import CHECKS, owner_if_handle
from compilepath.optim.ops import hand_over_penalty, sum_of_squares

aten = torch.ops.aten
_HAND_OVERS = (hand_over, hand_over_penalty)
# The host's share of these is the same at every step.
_LOOKUPS = (check_bags, pool, weight_gradient, sum_of_squares, *_HAND_OVERS)
_ALL_ON_DEVICE = (gather_rows, add_rows, check_range, sweep_catalogue, attention_forward, attention_backward)
_ALIASES = (aten.detach.default, aten.alias.default)
_RESHAPES = (aten.view.default, aten.reshape.default)
_SIZES = (aten.sym_size.int, aten.sym_numel.default)
_FILLS: dict[Any, int] = {aten.full.default: 1, aten.new_full.default: 2}  # with the place of the value
_SMALLEST_CAPACITY = 256
_SMALL = 4096  # so few ids cost their launches and nothing more, however many of them are padding


class NotReplayable(Exception):
    """The message says why."""


def capacity_for(count: int) -> int:
    """With an eighth to spare, for the larger batches to come."""
    if count <= _SMALL:
        return max(_SMALLEST_CAPACITY, 1 << (count - 1).bit_length())
    return -(-(count + count // 8) // _SMALLEST_CAPACITY) * _SMALLEST_CAPACITY


def is_snug(capacities: Sequence[int], counts: Sequence[int]) -> bool:
    """Whether padding adds at most a quarter."""
    return sum(capacities) <= sum(max(_SMALL, count + count // 4) for count in counts)


class Counted(NamedTuple):
    """A check of a padded batch, with the positions of the inputs whose true sizes it needs."""

    check: fx.Node
    ids: int
    lengths: int | None


@dataclass
class Roles:
    """By position among the forward graph's inputs. Other tensors stay where they are."""

    copied: list[int] = field(default_factory=list)
    padded: dict[int, list[int]] = field(default_factory=dict)  # each with the inputs that give its size
    same_size: list[tuple[int, int]] = field(default_factory=list)  # ids and their weights
    counted: list[Counted] = field(default_factory=list)
    fills: list[tuple[fx.Node, int]] = field(default_factory=list)  # tensors that hold the ids' number, by `counted`
    communicates: bool = False

    def new_counts(self, device: torch.device) -> Tensor:
        """For the true numbers of ids and of bags of each of `counted`."""
        return torch.zeros((len(self.counted), 2), dtype=torch.int64, device=device)

    def read_counts_from(self, counts: fx.Node) -> None:
        """`counts` is a new input, for `new_counts`."""
        graph = counts.graph
        for row, (check, _, _) in enumerate(self.counted):
            with graph.inserting_before(check):
                set_arguments(check, counts=graph.call_function(aten.select.int, (counts, 0, row)))
        for node, row in self.fills:
            node.update_arg(_FILLS[node.target], 0)
            with graph.inserting_before(node.next):
                pair = graph.call_function(aten.select.int, (counts, 0, row))
                filled = graph.call_function(
                    aten.add.Tensor, (node, graph.call_function(aten.select.int, (pair, 0, 0)))
                )
            node.replace_all_uses_with(filled, lambda user, filled=filled: user is not filled)  # type: ignore[misc]


def find_roles(gradients: Gradients, inputs: Sequence[Any], stationary: set[int], device: torch.device) -> Roles:
    """`stationary` has the positions of parameters and buffers."""
    graph = gradients.graph.graph
    _skip_aliases_of_inputs(graph)
    results = {*gradients.outputs, *gradients.grads.values()}
    live = with_inputs([*results, *calls_to(graph, *_HAND_OVERS, *CHECKS), *filter(_has_effect, graph.nodes)])
    for node in live:
        _require_recordable(node)
    checks = calls_to(graph, check_bags)
    _require_no_host_work(live, results, checks, device)

    position = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    roles, padded = Roles(), _paddable(live, results, checks)
    roles.communicates = any(node.target in COLLECTIVES for node in live)
    for node in padded:
        roles.padded[position[node]] = [at for each, at in position.items() if _symbol(each) == _length_symbol(node)]
    rows = {}
    for check in checks:
        ids, lengths, weights, _ = _batch_of(check)
        if ids in padded or lengths in padded:
            rows[_length_symbol(ids)] = len(roles.counted)
            roles.counted.append(Counted(check, position[ids], position[lengths] if lengths in padded else None))
        if weights in padded:
            roles.same_size.append((position[ids], position[weights]))
    for node in sorted(live):
        if _filled_with(node) in map(_length_symbol, padded):
            roles.fills.append((node, rows[_filled_with(node)]))

    tokens, strides = ({arguments_of(check)[name] for check in checks} for name in ("keys", "bags_per_key"))
    for node, index in position.items():
        given = inputs[index]
        if not isinstance(given, Tensor) or index in stationary or node in padded or node not in live:
            continue
        if (given.device == device or node in strides) and node not in tokens and not owner_if_handle(given):
            if was_written(gradients.fakes[index]) or _holds_running_statistics(node):
                raise NotReplayable("it writes to a tensor that is neither a parameter nor a buffer")
            roles.copied.append(index)
    return roles


def _batch_of(check: fx.Node) -> tuple[Any, ...]:
    return operator.itemgetter("ids", "lengths", "weights", "bags_per_key")(arguments_of(check))


def _skip_aliases_of_inputs(graph: fx.Graph) -> None:
    """The backward pass has been traced, so they no longer mean anything."""
    for node in calls_to(graph, *_ALIASES, *_RESHAPES):
        source: Any = node.args[0]
        if source.op == "placeholder" and (node.target in _ALIASES or value(node).dim() == value(source).dim() == 1):
            node.replace_all_uses_with(source, lambda user: user.op != "output")


def _has_effect(node: fx.Node) -> bool:
    return node.op == "call_function" and node.is_impure()


def _require_recordable(node: fx.Node) -> None:
    tags, name = getattr(node.target, "tags", ()), str(node.target)
    if torch.Tag.data_dependent_output in tags or (_has_sizes(node) and free_unbacked_symbols(node.meta["val"])):
        raise NotReplayable("a size or a number in it depends on the batch's contents")
    if node.target in (*_LOOKUPS, *_ALL_ON_DEVICE) or node.target in COLLECTIVES:
        return
    if torch.Tag.cudagraph_unsafe in tags or "c10d" in name or name in ("cond", "while_loop"):
        raise NotReplayable(f"{name} needs the host at every step")


def _require_no_host_work(
    live: set[fx.Node], results: set[fx.Node], checks: list[fx.Node], device: torch.device
) -> None:
    """A replay would leave it out, and go on using the result from the day of the recording."""
    strides = {arguments_of(check)["bags_per_key"] for check in checks}
    for node in live:
        tensor = node.meta.get("val")
        if not isinstance(tensor, Tensor) or tensor.device == device or node.target in _HAND_OVERS:
            continue
        is_token = node.target is aten.full.default and not node.all_input_nodes and node not in strides
        only_named = all(user.target in (*_LOOKUPS, *_SIZES) for user in node.users if user in live)
        if node in results or not only_named or not (is_token or node.op == "placeholder"):
            raise NotReplayable(f"it computes with a tensor on {tensor.device}")


def _holds_running_statistics(node: fx.Node) -> bool:
    """Some of these operators write to them without declaring it."""
    users = (user for user in node.users if "batch_norm" in str(user.target) and "backward" not in str(user.target))
    return any(node in map(arguments_of(user).get, ("running_mean", "running_var")) for user in users)


def _paddable(live: set[fx.Node], results: set[fx.Node], checks: list[fx.Node]) -> list[fx.Node]:
    """The ids, weights and lengths whose size nothing but lookups can tell."""
    batches = list(map(_batch_of, checks))
    of_ids = {_length_symbol(ids) for ids, *_ in batches}
    # A sharded module's ids were checked before they were sent, so their offsets are an input too.
    pools = [arguments_of(node) for node in live if node.target is pool]
    batches += [(each["ids"], None, each["weights"], None) for each in pools if each["offsets"].op == "placeholder"]
    candidates = {each for ids, lengths, weights, strides in batches for each in (ids, weights, strides and lengths)}
    candidates -= {lengths for _, lengths, _, strides in batches if strides is None}  # their number gives the samples'
    candidates = {node for node in candidates if _length_symbol(node) is not None}
    seen = set()  # the symbols that matter to something else
    for node in filter(_has_sizes, live):
        users = [user for user in node.users if user in live]
        if _symbol(node) in of_ids - {None}:
            users = [user for user in users if _filled_with(user) != _symbol(node)]
        is_other_input = node.op == "placeholder" and isinstance(node.meta["val"], Tensor) and node not in candidates
        proof = (check_bags, pool, hand_over, operator.getitem, *_ALIASES, *_SIZES)
        if is_other_input or node in results or any(user.target not in proof for user in users):
            seen |= set(free_symbols(node.meta["val"]))
    # Inputs that share a symbol or a check are padded together or not at all.
    while True:
        padded, before = {node for node in candidates if _length_symbol(node) not in seen}, len(seen)
        for ids, lengths, weights, _ in batches:
            if weights is not None and (ids in padded) != (weights in padded):
                seen |= {_length_symbol(ids), _length_symbol(weights)}
            if ids.op != "placeholder":
                seen.add(_length_symbol(lengths))
        if len(seen) == before:
            return sorted(padded)


def _has_sizes(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)


def _plain_symbol(size: object) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol else None


def _symbol(node: Any) -> Any:
    """If the node gives a size that is one symbol."""
    return _plain_symbol(node.meta.get("val")) if isinstance(node, fx.Node) else None


def _length_symbol(node: Any) -> Any:
    """If the node is an input that a longer buffer could stand in for."""
    if node is None or node.op != "placeholder" or value(node).dim() != 1 or value(node).requires_grad:
        return None
    return _plain_symbol(value(node).size(0)) if value(node).stride(0) == 1 else None


def _filled_with(node: fx.Node) -> Any:
    """The symbol, if the node is a list of one size, as `nn.EmbeddingBag` appends the ids' number to its offsets."""
    is_list = node.target in _FILLS and node.args[_FILLS[node.target] - 1] == [1] and value(node).dtype != torch.bool
    return _symbol(node.args[_FILLS[node.target]]) if is_list else None
