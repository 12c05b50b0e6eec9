"""Reads where TorchRec has put the tables of a sharded collection."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from fbgemm_gpu.quantize_comm import QuantizedCommCodec
from torchrec import PoolingType
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import CommOp, NoOpQuantizedCommCodec, QuantizedCommCodecs, ShardingEnv, ShardingEnv2D

from compilepath._compat import torchrec_sharded
from compilepath.distributed import wrappers
from compilepath.distributed.output_dist import Codec
from compilepath.distributed.ranks import Ranks
from compilepath.embedding.spec import Feature, Layout, TableSpec
from compilepath.frontend.module_lookup import Unfusable

_WHOLE_ROWS = ("table_wise", "column_wise", "table_column_wise")
_ROW_WISE, _DATA_PARALLEL = "row_wise", "data_parallel"
_SPLIT_ROWS = (_ROW_WISE, "table_row_wise", "grid_shard")
_WIRE_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def ranks_of(module: Any, device: Any) -> Ranks:
    """Those that share one copy of its tables."""
    env, device = torchrec_sharded.env_of(module), torch.empty(0, device=device).device
    if not isinstance(env, ShardingEnv2D):
        return Ranks(env.process_group, env.world_size, env.rank, device)
    job = Ranks(env.process_group, env.global_world_size, env.global_rank, device)
    return Ranks(env.sharding_pg, env.world_size, env.rank, device, job)


class FeatureShard(NamedTuple):
    """One feature's share of one shard."""

    feature: int
    column: int  # in the feature's embedding
    dim: int
    row_wise: bool


class TableGroup(NamedTuple):
    """The pieces that one of this rank's FBGEMM modules serves."""

    lookup: int  # with `place`, where the module is in the collection
    place: int
    pieces: int
    tables: tuple[str, ...]


class RowSplit(NamedTuple):
    """Pieces whose rows are shared by the same ranks: all of them, or one host's."""

    lookup: int
    ranks: range
    features: tuple[int, ...]
    bounds: list[list[int]]  # for each piece: every rank's first row, then the table's size
    raw_ranges: list[tuple[int, int]]  # under managed collision: each piece's range of ids, and its buckets


@dataclass(frozen=True)
class Placement:
    ranks: Ranks
    layout: Layout  # of the whole tables; features stand in the order of the collection's output
    names: tuple[str, ...]
    pooled: bool
    need_indices: bool
    dtype: torch.dtype  # of the output
    pieces: tuple[tuple[FeatureShard, ...], ...]  # for each rank, with those of `splits` last and in their order
    replicated: tuple[FeatureShard, ...]
    groups: tuple[TableGroup, ...]  # of this rank's pieces
    replicated_groups: tuple[TableGroup, ...]
    splits: tuple[RowSplit, ...]
    codecs: tuple[Codec, Codec]  # of the output dist, forward and backward
    positions: dict[str, int] | None  # under feature processors: how many position weights each key has
    collisions: dict[str, Any]  # under managed collision: this rank's module for each table

    @property
    def sends_weights(self) -> bool:
        return self.layout.weighted or self.positions is not None

    @property
    def unit(self) -> int:
        """Results travel as rows of this length."""
        return math.gcd(*(piece.dim for pieces in (*self.pieces, self.replicated) for piece in pieces))

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(self.layout.tables[feature.table].dim for feature in self.layout.features)


def read_placement(outer: Any) -> Placement:
    """Raises `Unfusable`, on every rank alike."""
    module, positions = wrappers.collection_in(outer), wrappers.position_lengths(outer)
    if type(module) not in (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection):
        raise Unfusable(f"a {type(module).__name__} is not among the sharded modules that are compiled")
    _require_plain(module)
    pooled = type(module) is ShardedEmbeddingBagCollection
    parts = torchrec_sharded.parts_of(module, pooled)
    kinds, ranks = parts.sharding_types, ranks_of(module, parts.device)
    position = {name: index for index, name in enumerate(dict.fromkeys(parts.embedding_names))}

    sources: dict[int, tuple[str, Any]] = {}
    pieces: list[list[FeatureShard]] = [[] for _ in range(ranks.size + 1)]  # the replicated ones last
    groups: dict[bool, list[TableGroup]] = {False: [], True: []}
    collisions, splits = wrappers.collision_modules(outer, ranks.size), list[RowSplit]()
    for lookup in sorted(range(len(kinds)), key=lambda index: kinds[index] in _SPLIT_ROWS):
        replicated, row_wise = kinds[lookup] == _DATA_PARALLEL, kinds[lookup] in _SPLIT_ROWS
        held: list[list[tuple[FeatureShard, Any]]] = [[] for _ in range(ranks.size)]
        for rank, configs in enumerate(parts.grouped_configs[lookup]):
            if replicated and rank != ranks.own:
                continue
            for index, config in enumerate(configs):
                before = len(held[rank])
                for table in config.embedding_tables:
                    _require_plain_table(table, kinds[lookup])
                    column = 0 if replicated else table.local_metadata.shard_offsets[1]
                    for key, name in zip(table.feature_names, table.embedding_names):
                        sources[position[name]] = (key, table)
                        held[rank].append((FeatureShard(position[name], column, table.local_cols, row_wise), table))
                if rank == ranks.own:
                    tables = tuple(table.name for table in config.embedding_tables)
                    groups[replicated].append(TableGroup(lookup, index, len(held[rank]) - before, tables))
            pieces[-1 if replicated else rank] += [piece for piece, _ in held[rank]]
        if row_wise:
            size = ranks.size if kinds[lookup] == _ROW_WISE else parts.ranks_per_host[lookup] or ranks.size
            hosts = [range(first, first + size) for first in range(0, ranks.size, size)]
            splits += [_row_split(lookup, host, held, collisions) for host in hosts if any(held[at] for at in host)]
    ordered = [sources[index] for index in range(len(position))]
    dtype = _output_type([table for _, table in ordered])
    return Placement(
        ranks=ranks,
        layout=_layout(ordered, pooled, parts.weighted and positions is None),
        names=tuple(position),
        pooled=pooled,
        need_indices=parts.need_indices,
        dtype=dtype,
        pieces=tuple(map(tuple, pieces[:-1])),
        replicated=tuple(pieces[-1]),
        groups=tuple(groups[False]),
        replicated_groups=tuple(groups[True]),
        splits=tuple(splits),
        codecs=_codecs(module, kinds if ranks.size > 1 else [], pooled, dtype),
        positions=positions,
        collisions=collisions,
    )


def _row_split(lookup: int, ranks: range, held: list[list[Any]], collisions: dict[str, Any]) -> RowSplit:
    first, bounds = held[ranks.start], []
    if any([piece for piece, _ in held[rank]] != [piece for piece, _ in first] for rank in ranks):
        raise Unfusable("the ranks group its row-wise tables differently")
    for place, (_, table) in enumerate(first):
        shards = [held[rank][place][1] for rank in ranks]
        bounds.append([0, *accumulate(each.local_rows for each in shards)])
        is_moved = (
            each.local_rows and each.local_metadata.shard_offsets[0] != at for each, at in zip(shards, bounds[-1])
        )
        if any(is_moved) or bounds[-1][-1] != table.num_embeddings:
            raise Unfusable(f"the row-wise shards of table {table.name!r} are not in rank order")
    modules = [collisions[table.name] for _, table in first] if collisions else []
    features = tuple(piece.feature for piece, _ in first)
    return RowSplit(lookup, ranks, features, bounds, [(each.input_size(), each.buckets()) for each in modules])


def _require_plain(module: Any) -> None:
    for name, sharding in module.module_sharding_plan.items():
        if sharding.sharding_type not in (*_WHOLE_ROWS, *_SPLIT_ROWS, _DATA_PARALLEL):
            raise Unfusable(f"table {name!r} has the sharding type {sharding.sharding_type}")
    env = torchrec_sharded.env_of(module)
    if type(env) not in (ShardingEnv, ShardingEnv2D):
        raise Unfusable(f"it is sharded over a {type(env).__name__}")
    if isinstance(env, ShardingEnv2D) and env.sharding_strategy.name == "FULLY_SHARDED":
        raise Unfusable("its replicas share out their tables between the passes (FULLY_SHARDED)")
    if getattr(module, "post_lookup_tracker_fn", None) or getattr(module, "post_odist_tracker_fn", None):
        raise Unfusable("a model tracker follows its lookups")


def _require_plain_table(table: Any, kind: str) -> None:
    kernel = table.compute_kernel.value
    if kernel not in (("dense",) if kind == _DATA_PARALLEL else ("fused", "fused_uvm", "fused_uvm_caching")):
        raise Unfusable(f"{kind} table {table.name!r} has the compute kernel {kernel}")
    for option in ("use_virtual_table", "total_num_buckets", "num_embeddings_post_pruning", "stash_weights"):
        if getattr(table, option, None):
            raise Unfusable(f"table {table.name!r} sets {option}")
    if len(set(table.feature_names)) < len(table.feature_names):
        raise Unfusable(f"table {table.name!r} lists a feature twice")
    if kind == "grid_shard" and table.pooling == PoolingType.MEAN:
        raise Unfusable(f"each shard of grid_shard table {table.name!r} takes a mean of its own ids")
    if kind in _SPLIT_ROWS and table.is_weighted and table.pooling == PoolingType.MEAN:
        raise Unfusable(f"{kind} table {table.name!r} takes a weighted mean")


def _codecs(module: Any, kinds: list[str], pooled: bool, dtype: torch.dtype) -> tuple[Codec, Codec]:
    """One all-to-all stands for all of stock's collectives, so they must agree."""
    used = set()
    for kind in set(kinds) - {_DATA_PARALLEL}:
        if not pooled:
            used.add(CommOp.SEQUENCE_EMBEDDINGS_ALL_TO_ALL)
        if pooled and kind != _ROW_WISE:
            used.add(CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL)
        if pooled and kind not in _WHOLE_ROWS:
            used.add(CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER)
    given = [(module.qcomm_codecs_registry or {}).get(each.name) or QuantizedCommCodecs() for each in used]
    found, plain = {(_codec(each.forward), _codec(each.backward)) for each in given}, (Codec(), Codec())
    if len(found) > 1:
        raise Unfusable("its all-to-all and its reduce-scatter have different codecs")
    if found - {plain} and dtype != torch.float32:
        raise Unfusable(f"it quantizes the collectives of tables whose output_dtype is {dtype}")
    return found.pop() if found else plain


def _codec(given: Any) -> Codec:
    if type(given) is NoOpQuantizedCommCodec:
        return Codec()
    if type(given) is not QuantizedCommCodec:
        raise Unfusable(f"it quantizes its collectives with a {type(given).__name__}")
    precision, scale = torchrec_sharded.codec_settings(given)
    if precision not in _WIRE_TYPES:
        raise Unfusable(f"it quantizes its collectives to {precision}, not fp16 or bf16")
    return Codec(_WIRE_TYPES[precision], 1.0 if scale is None else float(scale))


def _layout(sources: list[tuple[str, Any]], pooled: bool, weighted: bool) -> Layout:
    tables = {table.name: TableSpec(table.name, table.num_embeddings, table.embedding_dim) for _, table in sources}
    numbers = {name: number for number, name in enumerate(tables)}
    columns = accumulate((table.embedding_dim for _, table in sources), initial=0)
    features = tuple(
        Feature(key, numbers[table.name], column, pooled and table.pooling == PoolingType.MEAN)
        for (key, table), column in zip(sources, columns)
    )
    return Layout(tuple(tables.values()), features, weighted)


def _output_type(tables: list[Any]) -> torch.dtype:
    chosen = {(table.fused_params or {}).get("output_dtype") for table in tables}
    types = {torch.float32 if each is None else each.as_dtype() for each in chosen}
    if len(types) > 1 or not next(iter(types)).is_floating_point:
        raise Unfusable(f"its tables have output_dtype {sorted(map(str, types))}")
    return types.pop()
