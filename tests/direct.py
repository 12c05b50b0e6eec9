"""Runs the operators with no compiler, so that many kernel variants can be tested quickly."""

from compilepath import frontend
from compilepath.embedding.ops.lookup import check_bags, pool
from compilepath.frontend.torchrec.batch import key_order, raw_bags


def lookup_of(tables, kernels="cpp"):
    frontend.install()
    lookup = tables._compilepath[kernels]
    lookup.refresh()
    return lookup


def check_arguments(lookup, features):
    layout = lookup.tables.layout
    raw = raw_bags(features, layout.weighted)
    raw = raw._replace(weights=None if raw.weights is None else raw.weights.detach())
    return lookup.handle.detach(), key_order(features).token, *raw, features.stride(), len(layout.features)


def pool_arguments(lookup, features):
    offsets, extents, _ = check_bags(*check_arguments(lookup, features))
    raw = raw_bags(features, lookup.tables.layout.weighted)
    size = [features.stride(), lookup.tables.dim]
    return lookup.linked_handle(), raw.ids, offsets, extents, raw.weights, raw.inverse, [], size, 0


def pooled(tables, features, kernels="cpp"):
    return pool(*pool_arguments(lookup_of(tables, kernels), features))
