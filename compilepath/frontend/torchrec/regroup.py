"""`KeyedTensor.regroup` and `KTRegroupAsDict`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torchrec import KeyedTensor
from torchrec.modules.regroup import KTRegroupAsDict

from compilepath._compat.torchrec import regroup_groups, regroup_names
from compilepath.frontend import shim
from compilepath.frontend.columns import regroup


def _regroup(original: Callable[..., Any], keyed_tensors: list[Any], groups: list[list[str]]) -> list[Tensor]:
    keys, sizes = [each.keys() for each in keyed_tensors], [each.length_per_key() for each in keyed_tensors]
    return regroup([each.values() for each in keyed_tensors], keys, sizes, groups, keyed_tensors[0].key_dim())


def _forward(original: Callable[..., Any], module: Any, keyed_tensors: list[Any]) -> dict[str, Tensor]:
    groups = _regroup(original, keyed_tensors, regroup_groups(module))
    return dict(zip(regroup_names(module), module.embedding_cast(groups)))


def install() -> None:
    shim.redirect(KeyedTensor, "regroup", _regroup)
    shim.redirect(KTRegroupAsDict, "forward", _forward)
