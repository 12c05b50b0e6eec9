"""Runs TorchRec's managed-collision modules from inside a graph.

Their own code counts ids and evicts, and their own buffers hold the mapping. To the graph it is one operator, so no
step count, eviction or mode is compiled in.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import JaggedTensor
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from compilepath._compat import torchrec_collisions as private
from compilepath._compat.modules import GLOBAL_MODULE_HOOKS, hooks_of
from compilepath.embedding import undo
from compilepath.embedding.id_map import IdMap
from compilepath.errors import InvalidBatchError
from compilepath.kernels.library import HasToken

Runs = Sequence[tuple[int, int]]  # where each begins and ends among the ids

_STEPS = frozenset({"forward", "profile", "remap"})


class Remapper(HasToken):
    """Operators write to its `token`, which keeps them in the graph and in order."""


def obstacle_among(modules: nn.ModuleDict) -> str:
    for name, module in modules.items():
        if type(module) is not MCHManagedCollisionModule or not _STEPS.isdisjoint(vars(module)):
            return f"table {name!r} has a {type(module).__name__}, not a plain MCHManagedCollisionModule"
        if any(hooks_of(module)) or any(GLOBAL_MODULE_HOOKS):
            return f"the collision module of table {name!r} has a module hook"
    return ""


def require_ids(ids: Tensor) -> None:
    if ids.dim() != 1:
        raise InvalidBatchError(f"ids must have 1 dimension(s), not shape {list(ids.shape)}")
    if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
        raise InvalidBatchError(f"ids must be integers, not {ids.dtype}")


def replace_runs(ids: Tensor, runs: Runs, convert: Callable[[Tensor], Tensor]) -> None:
    """`convert` gets the runs end to end, and `ids` gets its result."""
    parts = [ids[begin:end] for begin, end in runs]
    if len(parts) == 1:
        parts[0].copy_(convert(parts[0]))
    elif parts:
        torch.split_with_sizes_copy(convert(torch.cat(parts)).long(), [len(part) for part in parts], out=parts)


def hashed(module: Any, ids: Tensor) -> Tensor:
    """By the module's `input_hash_func`."""
    return module.preprocess(_as_features(ids))[""].values()


def rows_for(module: Any, ids: Tensor) -> Tensor:
    """In training mode, the module first counts these ids, and evicts if its time has come."""
    known, rows = private.mapping_of(module)
    if ids.device != known.device:
        raise InvalidBatchError(f"ids are on {ids.device}, but the collision modules are on {known.device}")
    if module.training:
        undo.note(private.before_profile(module))
        module.profile(_as_features(ids))
    return IdMap(known, rows, private.first_row(module) + module.output_size() - 1).rows_of(ids)


def _as_features(ids: Tensor) -> dict[str, JaggedTensor]:
    """These modules read no lengths."""
    return {"": JaggedTensor(ids, lengths=_NO_BAGS, offsets=_NO_BAGS)}


_NO_BAGS = torch.zeros(0, dtype=torch.int64, device="cpu")
