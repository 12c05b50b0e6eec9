"""Runs the operators with no compiler, so that many kernel variants can be tested quickly."""

from compilepath import adapters
from compilepath.adapters.torchrec_batch import key_order, raw_bags
from compilepath.ops.lookup import check_bags, pool


def lookup_of(tables, kernels="cpp"):
    adapters.install()
    lookup = tables._compilepath[kernels]
    lookup.refresh()
    return lookup


def check_arguments(lookup, features):
    layout = lookup.tables.layout
    raw = raw_bags(features, layout.weighted)
    raw = raw._replace(weights=None if raw.weights is None else raw.weights.detach())
    return lookup.handle.detach(), key_order(features).token, *raw, features.stride(), len(layout.features)


def pool_arguments(lookup, features):
    starts, slots, _ = check_bags(*check_arguments(lookup, features))
    raw = raw_bags(features, lookup.tables.layout.weighted)
    size = [features.stride(), lookup.tables.width]
    return lookup.linked_handle(), raw.ids, starts, slots, raw.weights, raw.inverse, [], size, 0


def pooled(tables, features, kernels="cpp"):
    return pool(*pool_arguments(lookup_of(tables, kernels), features))
