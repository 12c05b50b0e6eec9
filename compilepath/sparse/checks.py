"""Says what is wrong with a batch. Kernels find out quickly that something is; only then are the contents read here."""

from itertools import accumulate

import torch
from torch import Tensor

from compilepath.errors import InvalidBatchError
from compilepath.sparse.batch import RawBags
from compilepath.sparse.keys import KeyOrder
from compilepath.sparse.layout import Layout

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_structure(layout: Layout, order: KeyOrder, raw: RawBags, device: torch.device) -> None:
    """Types, shapes and devices."""
    ids, lengths, weights, bags_per_key, inverse = raw
    for name, tensor, dims in (("ids", ids, 1), ("lengths", lengths, 1), ("inverse_indices", inverse, 2)):
        if tensor is None:
            continue
        if tensor.dtype not in _INTEGERS and tensor.numel():
            raise _about(layout, f"{name} must be integers, not {tensor.dtype}")
        if tensor.dim() != dims:
            raise _about(layout, f"{name} must have {dims} dimension(s), not shape {list(tensor.shape)}")
        if tensor.device != device:
            raise _about(layout, f"{name} are on {tensor.device}, but the tables are on {device}")
    if layout.weighted:
        if weights is None:
            raise _about(layout, "the tables are weighted, but the batch has no weights")
        if weights.shape != ids.shape:
            raise _about(layout, f"there are {ids.numel()} ids, but the weights have shape {list(weights.shape)}")
        if weights.device != device:
            raise _about(layout, f"weights are on {weights.device}, but the tables are on {device}")
    keys = len(order.keys)
    if bags_per_key is None:
        if keys and lengths.numel() % keys:
            order.locate(layout, expanded=False)  # a missing or repeated key is the likelier cause
            raise _about(layout, f"{lengths.numel()} lengths cannot be shared equally by {keys} keys")
    elif bags_per_key.dim() != 2 or len(bags_per_key) != keys or bags_per_key.dtype not in _INTEGERS:
        shape = list(bags_per_key.shape)
        raise _about(layout, f"stride_per_key_per_rank needs a row of integers for each of {keys} keys, not {shape}")
    if inverse is not None and len(inverse) != len(order.inverse_keys):
        raise _about(layout, f"inverse_indices has {len(inverse)} rows for {len(order.inverse_keys)} keys")


def check_sizes(layout: Layout, order: KeyOrder, raw: RawBags, samples: int | None = None) -> None:
    """The keys and bag counts, from which the output's size follows. Needs a sound structure."""
    located = order.locate(layout, raw.inverse is not None)
    counts = _bag_counts(order, raw)
    expected = counts[located[0][0]] if samples is None else samples
    for feature, (position, _, _) in zip(layout.features, located):
        if raw.inverse is None and counts[position] != expected:
            raise InvalidBatchError(
                f"feature {feature.key!r} has {counts[position]} bags for {expected} samples, "
                "and the batch has no inverse_indices to expand them with"
            )


def check_contents(layout: Layout, order: KeyOrder, raw: RawBags, samples: int) -> None:
    """Everything else. Needs a sound structure."""
    check_sizes(layout, order, raw, samples)
    located = order.locate(layout, raw.inverse is not None)
    counts = _bag_counts(order, raw)
    first_ids = _id_boundaries(order, raw, [0, *accumulate(counts)])
    for feature, (position, inverse_row, rows) in zip(layout.features, located):
        name = f"feature {feature.key!r}"
        bad = _first_outside(raw.ids[first_ids[position] : first_ids[position + 1]], rows)
        if bad is not None:
            table = layout.tables[feature.table].name
            raise InvalidBatchError(f"{name} has id {bad}, but its table {table!r} has {rows} rows")
        if raw.inverse is not None:
            bad = _first_outside(raw.inverse[inverse_row], counts[position])
            if bad is not None:
                raise InvalidBatchError(f"{name} has {counts[position]} bags, but its inverse_indices hold {bad}")


def _bag_counts(order: KeyOrder, raw: RawBags) -> list[int]:
    bags = raw.lengths.numel()
    if raw.bags_per_key is None:
        return [bags // len(order.keys)] * len(order.keys)
    counts = raw.bags_per_key.sum(1).tolist()
    for key, count in zip(order.keys, counts):
        if count < 0:
            raise InvalidBatchError(f"feature {key!r} has a negative stride_per_key_per_rank, {count}")
    if sum(counts) != bags:
        raise InvalidBatchError(
            f"stride_per_key_per_rank sums to {sum(counts)}, but there are {bags} lengths ({_listed(order.keys)})"
        )
    return counts


def _id_boundaries(order: KeyOrder, raw: RawBags, first_bags: list[int]) -> list[int]:
    boundaries = [0]
    for key, first, end in zip(order.keys, first_bags, first_bags[1:]):
        lengths = raw.lengths[first:end].tolist()
        if lengths and min(lengths) < 0:
            raise InvalidBatchError(f"feature {key!r} has a negative entry in lengths, {min(lengths)}")
        boundaries.append(boundaries[-1] + sum(lengths))
    ids = raw.ids.numel()
    if boundaries[-1] != ids:
        key = next((key for key, end in zip(order.keys, boundaries[1:]) if end > ids), order.keys[-1])
        detail = f"they run out in feature {key!r}" if boundaries[-1] > ids else f"some are left after feature {key!r}"
        raise InvalidBatchError(f"the lengths sum to {boundaries[-1]}, but there are {ids} ids: {detail}")
    return boundaries


def _first_outside(values: Tensor, end: int) -> int | None:
    values = values.long()
    outside = values[(values < 0) | (values >= end)]
    return int(outside[0]) if outside.numel() else None


def _about(layout: Layout, problem: str) -> InvalidBatchError:
    return InvalidBatchError(f"{problem} ({_listed(tuple(dict.fromkeys(f.key for f in layout.features)))})")


def _listed(keys: tuple[str, ...]) -> str:
    more = f" and {len(keys) - 8} more" if len(keys) > 8 else ""
    return "features " + ", ".join(map(repr, keys[:8])) + more
