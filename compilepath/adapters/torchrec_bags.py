"""TorchRec's `EmbeddingBagCollection`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor, KeyedTensor

from compilepath._compat.modules import children_of
from compilepath._compat.tracing import fresh_number, graph_break, read_outside, while_tracing
from compilepath._compat.watch import Watch
from compilepath.adapters import shim
from compilepath.adapters.module_lookup import Form, Lookups, ModuleLookup, Unfusable, read_table
from compilepath.adapters.torchrec_batch import key_order, raw_bags, trace_batch
from compilepath.errors import warn_slow
from compilepath.ops.lookup import check_bags, pool
from compilepath.sparse.checks import check_sizes, check_structure
from compilepath.sparse.layout import Feature, Layout, Table


class BagLookup(ModuleLookup):
    def read(self, module: Any, watch: Watch) -> tuple[Layout, list[Tensor], list[Tensor]]:
        bags = children_of(watch.item(children_of(module), "embedding_bags"))
        watch.value(list, bags.values())
        tables, features, weights, sparse, column = [], [], [], [], 0
        for (name, bag), keys in zip(bags.items(), module._feature_names):
            weight = read_table(name, bag, nn.EmbeddingBag, watch)
            if bag.mode not in ("sum", "mean") or not bag.include_last_offset:
                raise Unfusable(f"table {name!r} pools by {bag.mode!r}")
            for key in keys:
                features.append(Feature(key, len(tables), column, bag.mode == "mean"))
                column += weight.size(1)
            tables.append(Table(name, *weight.shape))
            weights.append(weight)
            sparse += [weight] * bag.sparse
        return Layout(tuple(tables), tuple(features), module._is_weighted), weights, sparse


def _forward(original: Callable[..., Any], module: Any, features: Any) -> Any:
    choice = shim.tracing_kernels()
    known = read_outside(module, ("_compilepath", (choice,), "form"))
    form = Form("its module was created inside the compiled code") if known is None else Form(*known)
    if form.obstacle or not isinstance(features, KeyedJaggedTensor):
        reason = form.obstacle or "EmbeddingBagCollection runs its own forward, because its input is not jagged"
        while_tracing(_explain, module, choice, reason)
        graph_break(msg=reason)
        return _run_eagerly(original, module, features)
    token, raw, samples = trace_batch(features, form.first_key, form.weighted)
    while_tracing(_refuse_bad_sizes, module, choice, features)
    handle = read_outside(module, ("_compilepath", (choice,), "handle"))
    unweighted = raw._replace(weights=None if raw.weights is None else raw.weights.detach())
    starts, slots, _ = check_bags(handle.detach(), token, *unweighted, samples, form.features)
    handle = handle if form.trainable else handle.detach()
    pooled = pool(handle, raw.ids, starts, slots, raw.weights, raw.inverse, samples, form.width, fresh_number())
    return KeyedTensor(keys=module._embedding_names, length_per_key=module._lengths_per_embedding, values=pooled)


def _refuse_bad_sizes(module: Any, choice: str, features: Any) -> None:
    """Traced on, such a batch would fail in some later layer, or cost a compilation that nothing else can use."""
    tables = module._compilepath[choice].tables
    order, raw = key_order(features), raw_bags(features, tables.layout.weighted)
    check_structure(tables.layout, order, raw, tables.device)
    check_sizes(tables.layout, order, raw)


def _explain(module: Any, choice: str, reason: str) -> None:
    lookup = module._compilepath[choice]
    if not lookup.explained:
        lookup.explained = True
        warn_slow(f"{reason}.")


@torch.compiler.disable
def _run_eagerly(original: Callable[..., Any], module: Any, features: Any) -> Any:
    return original(module, features)


def install() -> None:
    shim.expose(EmbeddingBagCollection, lambda module: Lookups.of(module, BagLookup))
    shim.redirect(EmbeddingBagCollection, "forward", _forward)
