"""Says what is wrong with a batch. Kernels find out quickly that something is; only then are the contents read here."""

from itertools import accumulate

import torch
from torch import Tensor

from compilepath.embedding.batch import RawBags
from compilepath.embedding.keys import KeyOrder
from compilepath.embedding.spec import Feature, Layout
from compilepath.errors import InvalidBatchError

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_structure(layout: Layout, order: KeyOrder, raw: RawBags, device: torch.device) -> None:
    """Types, shapes and devices."""
    problem = problem_with_types(layout, raw, device) or _problem_with_shapes(order, raw)
    if problem:
        order.locate(layout, expanded=False)  # a missing or repeated key is the likelier cause
        raise InvalidBatchError(f"{problem} ({listed(tuple(dict.fromkeys(f.key for f in layout.features)))})")


def check_keys(order: KeyOrder, raw: RawBags) -> None:
    """What taking a batch apart by key needs. Its values may be anything."""
    if problem := _problem_with_shapes(order, raw):
        raise InvalidBatchError(f"{problem} ({listed(order.keys)})")


def problem_with_types(layout: Layout, raw: RawBags, device: torch.device) -> str | None:
    ids, lengths, weights, _, inverse = raw
    if layout.weighted and weights is None:
        return "the tables are weighted, but the batch has no weights"
    for name, tensor, dims in (
        ("ids", ids, 1),
        ("lengths", lengths, 1),
        ("inverse_indices", inverse, 2),
        ("weights", weights, 1),
    ):
        if tensor is None:
            continue
        if name != "weights" and tensor.dtype not in _INTEGERS and tensor.numel():
            return f"{name} must be integers, not {tensor.dtype}"
        if tensor.dim() != dims:
            return f"{name} must have {dims} dimension(s), not shape {list(tensor.shape)}"
        if tensor.device != device:
            return f"{name} are on {tensor.device}, but the tables are on {device}"
    return None


def _problem_with_shapes(order: KeyOrder, raw: RawBags) -> str | None:
    ids, lengths, weights, bags_per_key, inverse = raw
    keys = len(order.keys)
    if weights is not None and weights.size(0) != ids.size(0):
        return f"there are {ids.size(0)} ids, but the weights have shape {list(weights.shape)}"
    if bags_per_key is None:
        if keys and lengths.numel() % keys:
            return f"{lengths.numel()} lengths cannot be shared equally by {keys} keys"
    elif bags_per_key.dim() != 2 or bags_per_key.size(0) != keys or bags_per_key.dtype not in _INTEGERS:
        return (
            f"stride_per_key_per_rank needs a row of integers for each of {keys} keys, not {list(bags_per_key.shape)}"
        )
    if inverse is not None and inverse.size(0) != len(order.inverse_keys):
        return f"inverse_indices has {inverse.size(0)} rows for {len(order.inverse_keys)} keys"
    return None


def check_sizes(layout: Layout, order: KeyOrder, raw: RawBags, samples: int | None = None) -> None:
    """The keys and bag counts, from which the output's size follows. Needs a valid structure."""
    located = order.locate(layout, raw.inverse is not None)
    counts = bag_counts(order, raw)
    expected = counts[located[0][0]] if samples is None else samples
    for feature, (position, inverse_row, _) in zip(layout.features, located):
        if raw.inverse is not None and not layout.aligned:
            bags = raw.inverse[inverse_row]
            if counts[position] != len(bags) or not torch.equal(bags.long().cpu(), torch.arange(len(bags))):
                raise InvalidBatchError(unapplied_inverse(feature.key))
        elif raw.inverse is None and layout.aligned and counts[position] != expected:
            raise InvalidBatchError(needs_inverse(feature.key, counts[position], expected))


def check_contents(layout: Layout, order: KeyOrder, raw: RawBags, samples: int) -> None:
    """Everything else. Needs a valid structure."""
    check_sizes(layout, order, raw, samples)
    located = order.locate(layout, raw.inverse is not None)
    counts = bag_counts(order, raw)
    first_ids = id_boundaries(order, raw, [0, *accumulate(counts)])
    for feature, (position, inverse_row, rows) in zip(layout.features, located):
        name = f"feature {feature.key!r}"
        bad = _first_outside(raw.ids[first_ids[position] : first_ids[position + 1]], rows)
        if bad is not None:
            raise InvalidBatchError(bad_id(layout, feature, bad))
        if raw.inverse is not None:
            bad = _first_outside(raw.inverse[inverse_row], counts[position])
            if bad is not None:
                raise InvalidBatchError(f"{name} has {counts[position]} bags, but its inverse_indices hold {bad}")


def bag_counts(order: KeyOrder, raw: RawBags) -> list[int]:
    bags = raw.lengths.numel()
    if raw.bags_per_key is None:
        return [bags // max(len(order.keys), 1)] * len(order.keys)
    by_key = raw.bags_per_key.tolist()
    counts = list(map(sum, by_key))  # in Python, where no sum wraps around
    for key, by_rank in zip(order.keys, by_key):
        if min(by_rank, default=0) < 0:
            raise InvalidBatchError(f"feature {key!r} has a negative stride_per_key_per_rank, {min(by_rank)}")
    if sum(counts) != bags:
        raise InvalidBatchError(
            f"stride_per_key_per_rank sums to {sum(counts)}, but there are {bags} lengths ({listed(order.keys)})"
        )
    return counts


def id_boundaries(order: KeyOrder, raw: RawBags, first_bags: list[int]) -> list[int]:
    boundaries = [0]
    for key, first, end in zip(order.keys, first_bags, first_bags[1:]):
        lengths = raw.lengths[first:end].tolist()
        if lengths and min(lengths) < 0:
            raise InvalidBatchError(negative_length(key, min(lengths)))
        boundaries.append(boundaries[-1] + sum(lengths))
    ids = raw.ids.size(0)
    if boundaries[-1] != ids:
        key = next((key for key, end in zip(order.keys, boundaries[1:]) if end > ids), order.keys[-1])
        detail = f"they run out in feature {key!r}" if boundaries[-1] > ids else f"some are left after feature {key!r}"
        raise InvalidBatchError(f"the lengths sum to {boundaries[-1]}, but there are {ids} ids: {detail}")
    return boundaries


def _first_outside(values: Tensor, end: int) -> int | None:
    values = values.long()
    outside = values[(values < 0) | (values >= end)]
    return int(outside[0]) if outside.numel() else None


def bad_id(layout: Layout, feature: Feature, found: int) -> str:
    table = layout.tables[feature.table]
    return f"feature {feature.key!r} has id {found}, but its table {table.name!r} has {table.rows} rows"


def negative_length(key: str, length: int) -> str:
    return f"feature {key!r} has a negative entry in lengths, {length}"


def needs_inverse(key: str, bags: int, samples: object) -> str:
    return (
        f"feature {key!r} has {bags} bags for {samples} samples, "
        "and the batch has no inverse_indices to expand them with"
    )


def unapplied_inverse(key: str) -> str:
    return (
        f"feature {key!r} has inverse_indices, which an EmbeddingCollection does not apply. Send it with one bag per "
        "sample, or leave inverse_indices out of the batch and index the result"
    )


def listed(keys: tuple[str, ...]) -> str:
    more = f" and {len(keys) - 8} more" if len(keys) > 8 else ""
    return "features " + ", ".join(map(repr, keys[:8])) + more
