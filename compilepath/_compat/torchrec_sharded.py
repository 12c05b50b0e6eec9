"""The private parts of TorchRec's `DistributedModelParallel` and of its sharded collections."""

from typing import Any, NamedTuple

from compilepath._compat.modules import children_of
from compilepath.errors import UnsupportedTorchError

WRAPPED = "_dmp_wrapped_module"  # the child of `DistributedModelParallel` that holds the model
_ABSENT = object()


def _read(owner: Any, name: str) -> Any:
    """Constructors set these, so only an instance can be probed."""
    if (value := getattr(owner, name, _ABSENT)) is _ABSENT:
        raise UnsupportedTorchError(f"this TorchRec's {type(owner).__name__} has no {name}, which compilepath needs")
    return value


def env_of(module: Any) -> Any:
    return _read(module, "_env")


def wrapped_by(wrapper: Any) -> Any:
    return _read(wrapper, WRAPPED)


def rewrap(wrapper: Any, module: Any) -> None:
    children_of(wrapper)[WRAPPED] = module


def lookups_of(module: Any) -> list[Any]:
    """One for each sharding type. Other sharded modules than collections may have none."""
    return list(getattr(module, "_lookups", ()))


def fbgemm_module(collection: Any, lookup: int, index: int, replicated: bool) -> Any:
    """Dynamo can trace this."""
    grouped = _read(collection, "_lookups")[lookup]
    return _read(_read(grouped.module if replicated else grouped, "_emb_modules")[index], "_emb_module")


def codec_settings(codec: Any) -> tuple[str, float | None]:
    """The precision and loss scale of FBGEMM's `QuantizedCommCodec`."""
    return _read(codec, "_comm_precision").value, _read(codec, "_loss_scale")


class CollectionParts(NamedTuple):
    device: Any
    embedding_names: list[str]
    sharding_types: list[str]
    grouped_configs: list[list[list[Any]]]  # by sharding type and rank
    ranks_per_host: list[int | None]  # by sharding type, for those that keep a table's rows on one host
    weighted: bool
    need_indices: bool


def parts_of(collection: Any, pooled: bool) -> CollectionParts:
    if pooled:
        names, shardings = _read(collection, "_embedding_names"), _read(collection, "_embedding_shardings")
    else:
        names = [name for each in _read(collection, "_embedding_names_per_sharding") for name in each]
        shardings = _read(collection, "_sharding_type_to_sharding").values()
    return CollectionParts(
        _read(collection, "_device"),
        names,
        _read(collection, "_sharding_types"),
        [_read(sharding, "_grouped_embedding_configs_per_rank") for sharding in shardings],
        [getattr(sharding, "_local_size", None) for sharding in shardings],
        weighted=pooled and _read(collection, "_is_weighted"),
        need_indices=not pooled and _read(collection, "_need_indices"),
    )
