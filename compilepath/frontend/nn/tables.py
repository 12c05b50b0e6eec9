"""`nn.Embedding` and `nn.EmbeddingBag`, and their functional forms.

These need no stand-in method: they reach the backend as plain calls, where one handle replaces their weights.
"""

import inspect
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from compilepath.embedding.batch import Bags, RawBags
from compilepath.embedding.keys import KeyOrder
from compilepath.embedding.ops.jagged import exclusive_sums, segment_of_each
from compilepath.embedding.ops.lookup import pool
from compilepath.embedding.spec import Feature, Layout, TableSpec
from compilepath.embedding.tables import TableSet
from compilepath.frontend.module_lookup import ModuleLookup, read_weight
from compilepath.frontend.traced import checked_bags
from compilepath.guard import Guard
from compilepath.kernels.library import define, define_composite, owner_of

Uses = list[tuple[fx.Node, fx.Node]]  # each node that takes a weight, with the node that is the weight in its graph

_LOOKUPS = (functional.embedding, functional.embedding_bag)
_FEATURES_PER_TABLE = 2  # one that sums, then one that takes the mean
_REMEMBERED = 8


class PlainTable(NamedTuple):
    name: str
    sparse: bool


class PlainLookup(ModuleLookup):
    """All the plain tables of one graph on one device, as one collection. Its "module" is the first weight."""

    tables_are_inputs = True

    def __init__(self, weights: Sequence[Tensor], choice: str, tables: Sequence[PlainTable]) -> None:
        super().__init__(weights[0], choice)
        self.weights, self.plain = list(weights), tables

    def read(self, module: Any, guard: Guard) -> TableSet:
        specs, features = [], []
        for index, (table, weight) in enumerate(zip(self.plain, self.weights)):
            specs.append(TableSpec(table.name, *read_weight(table.name, weight, guard).shape))
            features += [Feature(f"input of {table.name}", index, 0, mean) for mean in (False, True)]
        layout = Layout(tuple(specs), tuple(features), weighted=False).select(tuple(range(len(features))))
        sparse = [weight for table, weight in zip(self.plain, self.weights) if table.sparse]
        return TableSet(layout, self.weights, self.kernels_on(self.weights), sparse)


def lookup_of(weights: Sequence[Tensor], choice: str, tables: tuple[PlainTable, ...]) -> PlainLookup:
    lookups = vars(weights[0]).get("_compilepath")
    if not isinstance(lookups, _LookupsOfWeight):
        lookups = vars(weights[0])["_compilepath"] = _LookupsOfWeight()
    key = (choice, tables, *map(id, weights))
    if key not in lookups:
        shapes = [weight.shape for weight in weights]
        for old, lookup in list(lookups.items()):  # a table that was replaced must not be kept alive
            is_resized = lookup.plain == tables and [weight.shape for weight in lookup.weights] != shapes
            if is_resized or len(lookups) >= _REMEMBERED:
                del lookups[old]
        lookups[key] = PlainLookup(weights, choice, tables)
    return lookups[key]


class _LookupsOfWeight(dict[tuple[Any, ...], PlainLookup]):
    """Kept on the weight, because they refer to it. A copy or a pickle gets none of them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


def arguments_of(lookup: fx.Node) -> dict[str, Any]:
    bound = inspect.signature(lookup.target).bind(*lookup.args, **lookup.kwargs)  # type: ignore[arg-type]
    bound.apply_defaults()
    return bound.arguments


def _looks_up(user: fx.Node, weight: fx.Node) -> bool:
    return user.target in _LOOKUPS and arguments_of(user)["weight"] is weight


def can_serve(uses: Uses, weight: Tensor, is_penalised: bool) -> bool:
    """Whether our kernels can stand in for every use of this weight."""
    if not uses or not all(_looks_up(*use) and _is_plain(use[0]) for use in uses):
        return False
    limits = {(given["max_norm"], given["norm_type"]) for given in (arguments_of(user) for user, _ in uses)}
    if all(limit is None for limit, _ in limits):
        return True
    # Under one limit, it does not matter which lookup scales a row first. On a GPU, scaling would need the host.
    return len(limits) == 1 and weight.is_cpu and not is_penalised


def _is_plain(lookup: fx.Node) -> bool:
    given = arguments_of(lookup)
    if given["scale_grad_by_freq"] or isinstance(given["padding_idx"], fx.Node):
        return False
    ids = given["input"].meta["example_value"]
    if lookup.target is functional.embedding_bag:
        well_formed = ids.dim() == (2 if given["offsets"] is None else 1)
        if not well_formed or (given["per_sample_weights"] is not None and given["mode"] != "sum"):
            return False
    return ids.dtype in (torch.int32, torch.int64) and not ids.is_nested


def densify_if_tied(uses: Uses) -> None:
    """A weight that the loss also reads directly ends up with a dense gradient, so its lookups may give one too."""
    lookups = [user for user, weight in uses if _looks_up(user, weight)]
    results = [user.meta.get("example_value") for user, _ in uses if user not in lookups]
    if any(isinstance(result, Tensor) and result.requires_grad for result in results):
        for lookup in lookups:
            lookup.args, lookup.kwargs = (), {**arguments_of(lookup), "sparse": False}


def replace(lookups: Sequence[tuple[fx.Node, int]], tables: TableSet, site: int) -> None:
    """Each lookup comes with its table's index, and its weight is now the handle of `tables`.

    Several must be `embedding` calls with as many ids each. They become one operator, where the first stands.
    """
    first, graph = lookups[0][0], lookups[0][0].graph
    ids, features, paddings = [], [], []
    with graph.inserting_before(first):
        for node, index in lookups:
            given = arguments_of(node)
            ids.append(given["input"])
            features.append(index * _FEATURES_PER_TABLE + (given.get("mode") == "mean"))
            paddings.append(-1 if given["padding_idx"] is None else given["padding_idx"] % len(tables.weights[index]))
            if given["max_norm"] is not None:
                limit = (given["weight"], index, given["input"], given["max_norm"], given["norm_type"])
                ids[-1] = graph.call_function(_limit_op, limit)
                ids[-1].meta["example_value"] = given["input"].meta["example_value"]
        layout, weight = tables.select(features).layout, tables.weights[lookups[0][1]]
        token = KeyOrder.of([feature.key for feature in layout.features]).pin()
        dims = [layout.tables[feature.table].dim for feature in layout.features]
        shared = (given["weight"], weight.requires_grad, token, features, dims, site, weight.dtype)
        if first.target is functional.embedding_bag:
            options = (given[name] for name in ("offsets", "per_sample_weights", "mode", "include_last_offset"))
            first.target, first.args, first.kwargs = _bag_op, (*shared, *ids, *paddings, *options), {}
            return
        joined = graph.call_function(_embedding_op, (*shared, ids, paddings))
    joined.meta = first.meta | {"example_value": [node.meta["example_value"] for node, _ in lookups]}
    for position, (node, _) in enumerate(lookups):
        node.target, node.args, node.kwargs = operator.getitem, (joined, position), {}


def _limit_norms(handle: Tensor, table: int, ids: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """Scales the ids' rows in place. The lookup takes the result for its ids, and so comes after."""
    weight = owner_of(handle).tables.weights[table].data
    if bool(((ids >= 0) & (ids < len(weight))).all()):  # otherwise the lookup's check raises
        torch.embedding_renorm_(weight, ids.contiguous(), max_norm, norm_type)
    return ids.clone(memory_format=torch.contiguous_format)


class _Selection(NamedTuple):
    """The features that one operator looks up, as its first arguments give them."""

    handle: Tensor
    trainable: bool
    token: int  # stands for their keys
    features: list[int]
    dims: list[int]
    site: int

    def checked(self, ids: Tensor, lengths: Tensor, weights: Tensor | None, samples: int) -> Bags:
        token, raw = torch.full((1,), self.token, device="cpu"), RawBags(ids, lengths, weights)
        return checked_bags(self.handle, token, raw, samples, len(self.features), self.features)

    def pooled(self, ids: Tensor, lengths: Tensor, weights: Tensor | None, samples: int) -> Tensor:
        handle, bags = (
            self.handle if self.trainable else self.handle.detach(),
            self.checked(ids, lengths, weights, samples),
        )
        return pool(handle, *bags, self.features, [samples, sum(self.dims)], self.site)


def _embedding(*arguments: Any) -> list[Tensor]:
    *selected, dtype, ids, paddings = arguments
    selection, is_alone = _Selection(*selected), len(ids) == 1
    flat = ids[0].reshape(-1) if is_alone else torch.cat([each.reshape(-1) for each in ids])
    pooled, results = selection.pooled(flat, torch.ones_like(flat), None, ids[0].numel()), []
    for rows, own, padding in zip([pooled] if is_alone else pooled.split(selection.dims, 1), ids, paddings):
        if padding >= 0:
            rows = torch.where((own.reshape(-1) == padding)[:, None], rows.detach(), rows)
        rows = rows if is_alone else rows.clone(memory_format=torch.contiguous_format)
        results.append(rows.to(dtype).view(*own.shape, rows.size(1)))
    return results


def _bag(*arguments: Any) -> Tensor:
    *selected, dtype, ids, padding, offsets, weights, mode, include_last_offset = arguments
    selection = _Selection(*selected)
    if offsets is None:
        lengths = ids.new_full(ids.shape[:1], ids.size(1))
    else:
        lengths = (offsets if include_last_offset else torch.cat([offsets, offsets.new_full((1,), ids.numel())])).diff()
    ids, weights = ids.reshape(-1), None if weights is None else weights.reshape(-1)
    if mode == "max":
        return _largest(selection, ids, lengths, ids != padding).to(dtype)
    bags = lengths.size(0)
    if padding >= 0:
        ids, lengths, weights = _padding_last(selection, ids, lengths, weights, ids != padding)
    return selection.pooled(ids, lengths, weights, lengths.size(0))[:bags].to(dtype)


def _padding_last(
    selection: _Selection, ids: Tensor, lengths: Tensor, weights: Tensor | None, kept: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Moves padding ids to one more bag. A weight of zero would not do: times an infinity it gives NaN."""
    offsets = selection.checked(ids, lengths, weights, lengths.size(0)).offsets
    places = torch.arange(ids.size(0), device=ids.device)
    kept_before, total = exclusive_sums(kept), kept.sum(0, keepdim=True)
    moved = torch.where(kept, kept_before[places], total + places - kept_before[places])
    order = torch.zeros_like(places).scatter(0, moved, places)
    lengths = torch.cat([kept_before[offsets].diff(), ids.size(0) - total])
    return ids[order], lengths, None if weights is None else torch.where(kept, weights, 0)[order]


def _largest(selection: _Selection, ids: Tensor, lengths: Tensor, kept: Tensor) -> Tensor:
    """As in eager, the first of equal rows gets the gradient, and an empty bag gives zeros."""
    bags, count, (dim,) = lengths.size(0), ids.size(0), selection.dims
    offsets = selection.checked(ids, lengths, None, bags).offsets
    rows = selection.pooled(ids, torch.ones_like(ids), None, count)
    bag = segment_of_each(offsets, count)[:, None].expand(-1, dim)
    values = torch.where(kept[:, None], rows.detach(), -torch.inf)
    largest = values.new_full((bags, dim), -torch.inf).scatter_reduce(0, bag, values, "amax")
    wins = kept[:, None] & ((values == largest.gather(0, bag)) | values.isnan())
    places = torch.where(wins, torch.arange(count, device=ids.device)[:, None], count)
    first = places.new_full((bags, dim), count).scatter_reduce(0, bag, places, "amin")
    return torch.cat([rows, rows.new_zeros(1, dim)]).gather(0, first)


_SHARED = "Tensor tables, bool trainable, int token, int[] features, int[] dims, int site, ScalarType dtype"
_embedding_op = define_composite(f"rows({_SHARED}, Tensor[] ids, int[] paddings) -> Tensor[]", _embedding)
_bag_op = define_composite(
    f"bags({_SHARED}, Tensor ids, int padding, Tensor? offsets, Tensor? weights, str mode, bool include_last_offset)"
    " -> Tensor",
    _bag,
)
_limit_op = define(
    "limit_norms(Tensor tables, int table, Tensor ids, float max_norm, float norm_type) -> Tensor",
    _limit_norms,
    lambda handle, table, ids, *_: ids.new_empty(ids.shape),
)
