"""The Triton kernels as a step uses them. Implements `launch.Kernels`.

The first time that a variant meets a device, it is compared with plain torch operators and then tuned. Where it
differs, those operators do its work.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compilepath.embedding.batch import Bags, Call, Checked, RawBags
from compilepath.embedding.keys import KeyOrder
from compilepath.embedding.launch import aten
from compilepath.embedding.launch.triton import launch, trial, tuning
from compilepath.embedding.launch.triton.scratch import backward_variants
from compilepath.embedding.tables import TableSet
from compilepath.embedding.targets import PenaltyArgs, Targets, UpdateArgs
from compilepath.errors import warn_slow
from compilepath.kernels.triton.tiles import Build, Tile, untuned
from compilepath.kernels.variant import Action, Variant

LANGUAGE = "triton"

_mismatches: dict[tuple[torch.device, Variant | trial.CheckVariant], str | None] = {}
_tiles: dict[tuple[torch.device, Variant], Tile] = {}


def check(tables: TableSet, order: KeyOrder, raw: RawBags, samples: int, counts: Tensor | None) -> Checked:
    variant = trial.CheckVariant(raw.ids.dtype, raw.inverse is not None, tables.layout.aligned, counts is not None)
    run = launch.check if _passes(variant, tables.device, trial.mismatch_of_check) else aten.check
    return run(tables, order, raw, samples, counts)


def pool(tables: TableSet, bags: Bags, out: Tensor) -> None:
    if builds := _builds([[each] for each in launch.pool_variants(tables, bags, out)], tables.device):
        launch.pool(tables, bags, out, builds)
    else:
        aten.pool(tables, bags, out)


def weight_gradient(tables: TableSet, call: Call) -> Tensor:
    builds = _builds(backward_variants(launch.read_tables(tables), [call], None), tables.device)
    return launch.weight_gradient(tables, call, builds) if builds else aten.weight_gradient(tables, call)


def squared_norm(targets: Targets, calls: Sequence[Call], step: UpdateArgs) -> tuple[Tensor, launch.Entries | None]:
    builds = _builds(backward_variants(targets, calls, step, Action.SQUARED_NORM), targets.device)
    return launch.squared_norm(targets, calls, step, builds) if builds else aten.squared_norm(targets, calls, step)


def merge(targets: Targets, calls: Sequence[Call], step: UpdateArgs, entries: launch.Entries | None = None) -> None:
    # All are checked first, so that a failure leaves no table half trained.
    if builds := _builds(backward_variants(targets, calls, step), targets.device):
        launch.merge(targets, calls, step, entries, builds)
    else:
        aten.merge(targets, calls, step)


def sweep(
    targets: Targets,
    calls: Sequence[Call],
    step: UpdateArgs,
    penalties: PenaltyArgs | None,
    entries: launch.Entries | None = None,
) -> None:
    if builds := _builds(backward_variants(targets, calls, step), targets.device):
        launch.sweep(targets, calls, step, penalties, entries, builds)
    else:
        aten.sweep(targets, calls, step, penalties)


def _builds(groups: list[list[Variant]], device: torch.device) -> list[Build] | None:
    """One for each group, if all its variants pass."""
    if not all(_passes(variant, device, _check_and_tune) for variants in groups for variant in variants):
        return None
    return [Build(first, _tiles[device, tuning.tuned_as(first)]) for first, *_ in groups]


def _passes(variant: Any, device: torch.device, find_mismatch: Callable[[Any, torch.device], str | None]) -> bool:
    key = (device, variant)
    if key not in _mismatches:
        if _is_capturing(device):
            _warn(variant, device, "cannot be checked while a CUDA graph is being recorded")
            return False
        mismatch = _mismatches[key] = find_mismatch(variant, device)
        if mismatch:
            _warn(variant, device, mismatch)
    return _mismatches[key] is None


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _check_and_tune(variant: Variant, device: torch.device) -> str | None:
    key = (device, tuning.tuned_as(variant))
    known = _tiles.get(key) or tuning.stored_tile(variant, device)
    build = Build(variant, known) if known else untuned(variant)
    if mismatch := trial.mismatch_of(build, device):
        return mismatch
    if not known and (tile := tuning.fastest_tile(variant, device)):
        if tile != build.tile and trial.mismatch_of(Build(variant, tile), device) is None:
            build = Build(variant, tile)
        tuning.store_tile(build, device)
    _tiles[key] = build.tile
    return None


def describe(variant: Variant | trial.CheckVariant) -> str:
    if isinstance(variant, trial.CheckVariant):
        return "the kernel that checks batches"
    return f"the {variant.action.name.lower()} kernel for {variant.rows_stored_as.dtype} tables of dim {variant.dim}"


def _warn(variant: Variant | trial.CheckVariant, device: torch.device, mismatch: str) -> None:
    warn_slow(
        f"on {device}, {describe(variant)} {mismatch}. Plain torch operators do its work instead, much more slowly. "
        "`python -m compilepath doctor` checks the installation.",
        always=True,
    )
