"""The traceable `forward` of TorchRec's sharded collections. All but `install` runs inside a trace."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.types import ShardedModule

from compilepath._compat.distributed import lower_as_collective
from compilepath._compat.shapes import check
from compilepath._compat.torchrec_sharded import fbgemm_module
from compilepath._compat.tracing import fresh_number, read_outside
from compilepath.distributed.collection import CollectionsByKernels, CollectionSpec, attribute_for
from compilepath.distributed.collisions import after_lookup, remap_shard
from compilepath.distributed.local_shards import GroupSpec
from compilepath.distributed.ops import arrived, arrived_size, input_dist, keep_turn
from compilepath.distributed.output_dist import as_reduced, output_dist
from compilepath.distributed.position_weights import weights_at
from compilepath.distributed.wrappers import collection_in, position_weights
from compilepath.embedding.ops.exchange import exchange
from compilepath.embedding.ops.gather import gather_rows
from compilepath.embedding.ops.lookup import pool
from compilepath.frontend import shim
from compilepath.frontend.torchrec.bags import NOT_JAGGED
from compilepath.frontend.torchrec.batch import raw_bags, trace_keys, trace_samples
from compilepath.frontend.traced import run_eagerly


class _Ahead:
    """What an input dist ahead of the graph has left on the batch. Its sizes are ordinary symbols."""

    def __init__(self, features: Any, spec: CollectionSpec) -> None:
        self._features, self._attribute = features, attribute_for(spec.number)

    def exists(self) -> bool:
        return hasattr(self._features, self._attribute) and self._read("arriving") is not None

    def _read(self, name: str) -> Any:
        return read_outside(self._features, (self._attribute, name))

    def size(self, name: str) -> int:
        return self._read(name).size(0)

    def samples(self, name: str) -> int:
        return self.size(name)

    def tensor(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        tensor = self._read(name)
        check(tensor.size(0) == shape[0])
        return tensor


class _InGraph:
    """An input dist in the middle of the graph. Its sizes depend on data."""

    def __init__(self, features: Any, spec: CollectionSpec) -> None:
        token = trace_keys(features)
        ids, lengths, weights, *rest = raw_bags(features, spec.weighted)
        weights = None if weights is None else weights.detach()
        self._ticket, turn, _ = input_dist(spec.number, token, ids, lengths, weights, *rest, fresh_number(), [])
        self._samples, self._device = trace_samples(features, spec.first_key), ids.device
        if spec.ranks > 1 and not spec.mp:
            keep_turn(turn, spec.group)

    def size(self, name: str) -> int:
        return arrived_size(self._ticket, name)

    def samples(self, name: str) -> int:
        return self._samples

    def tensor(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        return arrived(self._ticket, name, list(shape), dtype, self._device)


def _vector(inputs: Any, name: str, dtype: torch.dtype) -> Tensor:
    return inputs.tensor(name, dtype, inputs.size(name))


def _forward(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    known = read_outside(module, ("_compilepath", (shim.tracing_kernels(),), "spec"))
    spec = CollectionSpec(*(known or ("a sharded module was created inside the compiled code",)))
    given = [*args, *kwargs.values()]
    if spec.obstacle or len(given) != 1 or not isinstance(given[0], KeyedJaggedTensor):
        return run_eagerly(spec.obstacle or NOT_JAGGED, original, module, *args, **kwargs)
    ahead = _Ahead(given[0], spec)
    inputs = ahead if ahead.exists() else _InGraph(given[0], spec)

    # Stock encodes whole gradients, and smaller ones would lose more in half precision.
    parts, divides_late = [], bool(spec.codecs)
    if spec.mp:
        rows = _look_up(module, spec, inputs, "mp", spec.ranks, inputs.size("mp_leaving"))
        if spec.remaps:
            after_lookup(_token(module, "remapper"), rows.detach())
        if spec.ranks > 1:
            total, ticket = inputs.size("arriving"), inputs.size("splits")
            forward, backward = spec.codecs or ((torch.float32, 1.0),) * 2
            divisor = spec.gradient_divisor if divides_late else 1
            rows = output_dist(rows, total, ticket, spec.group, *forward, *backward, divisor)
        parts.append(rows)
    if spec.dp:
        parts.append(_look_up(module, spec, inputs, "dp", 1, inputs.size("dp_leaving")))
    rows = parts[0] if len(parts) == 1 else torch.cat(parts)
    shared = parts[0].size(0) if spec.mp and not divides_late else 0
    result = _bags(spec, inputs, rows, shared) if spec.pooled else _sequences(spec, inputs, rows, shared, given[0])
    return (result, None) if spec.remaps else result


def _look_up(module: Any, spec: CollectionSpec, inputs: Any, prefix: str, sources: int, total: int) -> Tensor:
    """The `total` rows that the sources asked these shards for, source after source."""
    groups = [GroupSpec(*group) for group in (spec.mp if prefix == "mp" else spec.dp)]
    reorders = len(groups) > 1 or groups[0].by_fbgemm
    results, shared = [], None

    def remapped(ids: Tensor, index: int) -> Tensor:
        if not spec.remaps:
            return ids
        runs = inputs.tensor(f"{prefix}_runs_{index}", torch.int64, groups[index].pieces, sources, 2)
        return remap_shard(_token(module, "remapper"), ids, runs, sum(each.pieces for each in groups[:index]))

    for index, group in enumerate(groups):
        if group.by_fbgemm:
            ids, weights = _ids_and_weights(module, spec, inputs, f"{prefix}_{{}}_{index}")
            name = f"{prefix}_offsets_{index}"
            bags = (inputs.size(name) - 1) // group.pieces if spec.pooled else 1
            offsets = inputs.tensor(name, torch.int64, bags * group.pieces + 1)
            tables = fbgemm_module(collection_in(module), group.lookup, group.place, False)
            result = tables(remapped(ids, index), offsets, weights)
            results.append(result.float().reshape(result.size(0) * (result.size(1) // spec.unit), spec.unit))
            continue
        if shared is None:
            ids, weights = _ids_and_weights(module, spec, inputs, f"{prefix}_{{}}")
            shared = (ids, _vector(inputs, f"{prefix}_offsets", torch.int64), weights)
        ids, offsets, weights = shared
        ids, handle = remapped(ids, index), _token(module, f"{prefix}_{index}")
        features = _repeated(max(group.pieces, 1), sources)
        extents = inputs.tensor(f"{prefix}_extents_{index}", torch.int64, len(features), 3)
        count = inputs.size(f"{prefix}_rows_{index}") if reorders else total
        handle = handle if group.trainable else handle.detach()
        flat = pool(handle, ids, offsets, extents, weights, None, list(features), [count * spec.unit], fresh_number())
        results.append(flat.view(count, spec.unit))
    if not reorders:
        return results[0]
    order = inputs.tensor(f"{prefix}_order", torch.int64, total, 1)
    return gather_rows(results[0] if len(results) == 1 else torch.cat(results), order, 0, 1)


def _ids_and_weights(module: Any, spec: CollectionSpec, inputs: Any, names: str) -> tuple[Tensor, Tensor | None]:
    """`names` has a gap for either word."""
    ids = _vector(inputs, names.format("ids"), spec.id_type)
    weights = inputs.tensor(names.format("weights"), torch.float32, ids.size(0)) if spec.weighted else None
    if spec.positions is not None:
        given, gain = position_weights(module), spec.gradient_divisor if names.startswith("mp") else 1
        weights = weights_at(weights, [given[key] for key in spec.positions], gain)
    return ids, weights


def _token(module: Any, name: str) -> Tensor:
    return read_outside(module, ("_compilepath", (shim.tracing_kernels(),), (name,)))


@torch.compiler.assume_constant_result
def _repeated(features: int, times: int) -> tuple[int, ...]:
    return tuple(range(features)) * times


def _bags(spec: CollectionSpec, inputs: Any, rows: Tensor, shared: int) -> KeyedTensor:
    samples, unit = inputs.samples("gather_index"), spec.unit
    gather_index = inputs.tensor("gather_index", torch.int64, samples, spec.gather_width)
    gathered = gather_rows(rows, gather_index, shared, spec.gradient_divisor)
    if spec.summed:
        units, end, counts = [], 0, [count for _, count, _ in spec.summed]
        for first, count, ranks in spec.summed:
            units += [first - end, count * ranks]
            end = first + count * ranks
        parts = list(gathered.split([each * unit for each in (*units, spec.gather_width - end)], 1))
        divisors: Any = spec.divides and inputs.tensor("divisors", torch.float32, samples, sum(counts)).split(counts, 1)
        for index, (_, count, ranks) in enumerate(spec.summed):
            summed = parts[2 * index + 1].unflatten(1, (ranks, count * unit)).sum(1)
            if spec.codecs and spec.codecs[0][0] != torch.float32:
                summed = as_reduced(summed, *spec.codecs[0])
            if spec.divides:
                summed = (summed.unflatten(1, (count, unit)) / divisors[index][:, :, None]).flatten(1)
            parts[2 * index + 1] = summed
        gathered = torch.cat([each for each in parts if each.size(1)], 1)
    return KeyedTensor(keys=list(spec.names), length_per_key=list(spec.dims), values=gathered.to(spec.dtype))


def _sequences(spec: CollectionSpec, inputs: Any, rows: Tensor, shared: int, features: Any) -> dict[str, JaggedTensor]:
    count, given = len(spec.names), features.lengths_or_none()
    given = features.offsets_or_none() if given is None else given
    sizes = [inputs.size(f"gather_index_{index}") for index in range(count)]
    indices = [inputs.tensor(f"gather_index_{i}", torch.int64, size, spec.gather_width) for i, size in enumerate(sizes)]
    values = gather_rows(rows, torch.cat(indices), shared, spec.gradient_divisor).to(spec.dtype).split(sizes)
    lengths = inputs.tensor("lengths", torch.int64, inputs.samples("lengths"), count).to(given.dtype)
    sequences = {}
    for index, name in enumerate(spec.names):
        ids = None
        if spec.need_indices:
            ids = inputs.tensor(f"ids_{index}", torch.int64, sizes[index]).to(features.values().dtype)
        sequences[name] = JaggedTensor(values=values[index], lengths=lengths[:, index].contiguous(), weights=ids)
    return sequences


@functools.cache
def install() -> None:
    lower_as_collective(exchange)
    shim.expose(ShardedModule, lambda module: CollectionsByKernels(module))
    shim.redirect(ShardedModule, "forward", _forward)
