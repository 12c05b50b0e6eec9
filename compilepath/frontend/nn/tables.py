"""`nn.Embedding` and `nn.EmbeddingBag`, and their functional forms.

These need no stand-in method: they reach the backend as plain calls, where the table's handle replaces its weight.
"""

import inspect
from collections.abc import Callable
from typing import Any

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
_KEY = "input"
_SUM, _MEAN = 0, 1  # the layout's features
_TOKEN = KeyOrder.of([_KEY]).pin()


class WeightLookup(ModuleLookup):
    """Its "module" is the weight itself, so tied modules share one."""

    def __init__(self, weight: Tensor, choice: str, name: str, sparse: bool) -> None:
        super().__init__(weight, choice)
        self._name, self._sparse = name, sparse

    def read(self, module: Any, guard: Guard) -> TableSet:
        weight = read_weight(self._name, module, guard)
        features = (Feature(_KEY, 0, 0, mean=False), Feature(_KEY, 0, weight.size(1), mean=True))
        layout = Layout((TableSpec(self._name, *weight.shape),), features, weighted=False)
        return TableSet(layout, [weight], self.kernels_on([weight]), [weight] * self._sparse)


def lookup_of(weight: Tensor, choice: str, name: str, sparse: bool) -> WeightLookup:
    lookups = vars(weight).get("_compilepath")
    if not isinstance(lookups, _LookupsOfWeight):
        lookups = vars(weight)["_compilepath"] = _LookupsOfWeight()
    if (choice, sparse) not in lookups:
        lookups[choice, sparse] = WeightLookup(weight, choice, name, sparse)
    return lookups[choice, sparse]


class _LookupsOfWeight(dict[tuple[str, bool], WeightLookup]):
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


def replacement(node: fx.Node, weight: Tensor, site: int) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The call that does the node's work once its weight has become a handle."""
    given = arguments_of(node)
    ids, padding = given["input"], -1 if given["padding_idx"] is None else given["padding_idx"] % len(weight)
    if given["max_norm"] is not None:
        with node.graph.inserting_before(node):
            ids = node.graph.call_function(_limit_op, (given["weight"], ids, given["max_norm"], given["norm_type"]))
        ids.meta["example_value"] = given["input"].meta["example_value"]
    shared = (given["weight"], weight.requires_grad, ids, weight.size(1), weight.dtype, padding, site)
    if node.target is functional.embedding:
        return _embedding_op, shared
    options = (given[name] for name in ("offsets", "per_sample_weights", "mode", "include_last_offset"))
    return _bag_op, (*shared, *options)


def _limit_norms(handle: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """Scales the ids' rows in place. The lookup takes the result for its ids, and so comes after."""
    weight = owner_of(handle).tables.weights[0].data
    if bool(((ids >= 0) & (ids < len(weight))).all()):  # otherwise the lookup's check raises
        torch.embedding_renorm_(weight, ids.contiguous(), max_norm, norm_type)
    return ids.clone(memory_format=torch.contiguous_format)


def _checked(handle: Tensor, ids: Tensor, lengths: Tensor, weights: Tensor | None) -> Bags:
    token = torch.full((1,), _TOKEN, device="cpu")
    return checked_bags(handle, token, RawBags(ids, lengths, weights), lengths.size(0), features=2)


def _pooled(
    handle: Tensor, ids: Tensor, lengths: Tensor, weights: Tensor | None, feature: int, dim: int, site: int
) -> Tensor:
    bags = _checked(handle, ids, lengths, weights)
    return pool(handle, *bags._replace(extents=bags.extents[:1]), [feature], [lengths.size(0), dim], site)


def _embedding(
    handle: Tensor, trainable: bool, ids: Tensor, dim: int, dtype: torch.dtype, padding: int, site: int
) -> Tensor:
    flat = ids.reshape(-1)
    rows = _pooled(handle if trainable else handle.detach(), flat, torch.ones_like(flat), None, _SUM, dim, site)
    if padding >= 0:
        rows = torch.where((flat == padding)[:, None], rows.detach(), rows)
    return rows.to(dtype).view(*ids.shape, dim)


def _bag(handle: Tensor, trainable: bool, ids: Tensor, dim: int, dtype: torch.dtype, *rest: Any) -> Tensor:
    padding, site, offsets, weights, mode, include_last_offset = rest
    if offsets is None:
        lengths = ids.new_full(ids.shape[:1], ids.size(1))
    else:
        lengths = (offsets if include_last_offset else torch.cat([offsets, offsets.new_full((1,), ids.numel())])).diff()
    ids, weights = ids.reshape(-1), None if weights is None else weights.reshape(-1)
    handle, kept = handle if trainable else handle.detach(), ids != padding
    if mode == "max":
        return _largest(handle, ids, lengths, kept, dim, site).to(dtype)
    bags = lengths.size(0)
    if padding >= 0:
        ids, lengths, weights = _padding_last(handle, ids, lengths, weights, kept)
    return _pooled(handle, ids, lengths, weights, _MEAN if mode == "mean" else _SUM, dim, site)[:bags].to(dtype)


def _padding_last(
    handle: Tensor, ids: Tensor, lengths: Tensor, weights: Tensor | None, kept: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Moves padding ids to one more bag. A weight of zero would not do: times an infinity it gives NaN."""
    offsets, places = _checked(handle, ids, lengths, weights).offsets, torch.arange(ids.size(0), device=ids.device)
    kept_before, total = exclusive_sums(kept), kept.sum(0, keepdim=True)
    moved = torch.where(kept, kept_before[places], total + places - kept_before[places])
    order = torch.zeros_like(places).scatter(0, moved, places)
    lengths = torch.cat([kept_before[offsets].diff(), ids.size(0) - total])
    return ids[order], lengths, None if weights is None else torch.where(kept, weights, 0)[order]


def _largest(handle: Tensor, ids: Tensor, lengths: Tensor, kept: Tensor, dim: int, site: int) -> Tensor:
    """As in eager, the first of equal rows gets the gradient, and an empty bag gives zeros."""
    offsets, bags, count = _checked(handle, ids, lengths, None).offsets, lengths.size(0), ids.size(0)
    rows = _pooled(handle, ids, torch.ones_like(ids), None, _SUM, dim, site)
    bag = segment_of_each(offsets, count)[:, None].expand(-1, dim)
    values = torch.where(kept[:, None], rows.detach(), -torch.inf)
    largest = values.new_full((bags, dim), -torch.inf).scatter_reduce(0, bag, values, "amax")
    wins = kept[:, None] & ((values == largest.gather(0, bag)) | values.isnan())
    places = torch.where(wins, torch.arange(count, device=ids.device)[:, None], count)
    first = places.new_full((bags, dim), count).scatter_reduce(0, bag, places, "amin")
    return torch.cat([rows, rows.new_zeros(1, dim)]).gather(0, first)


_SHARED = "Tensor tables, bool trainable, Tensor ids, int dim, ScalarType dtype, int padding, int site"
_embedding_op = define_composite(f"rows({_SHARED}) -> Tensor", _embedding)
_bag_op = define_composite(
    f"bags({_SHARED}, Tensor? offsets, Tensor? weights, str mode, bool include_last_offset) -> Tensor", _bag
)
_limit_op = define(
    "limit_norms(Tensor tables, Tensor ids, float max_norm, float norm_type) -> Tensor",
    _limit_norms,
    lambda handle, ids, *_: ids.new_empty(ids.shape),
)
