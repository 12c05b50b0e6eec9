"""Times a variant's tiles on the user's device, and keeps the winner on disk."""

import functools
import hashlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import triton
import triton.testing

from compilepath.embedding.launch.triton.trial import Scratch, TrialSize
from compilepath.errors import log
from compilepath.kernels import transfers
from compilepath.kernels.cpp.build import cache_folder
from compilepath.kernels.triton import tiles
from compilepath.kernels.triton.tiles import Build, Tile, candidates, untuned
from compilepath.kernels.variant import Action, Pooling, Variant

_TIMED_BYTES = 2**26  # of rows that one timed launch reads
_MAX_SAMPLES = 2**15
_LENGTHS = (1, 1, 1, 2, 4, 16)
_IDS_PER_SAMPLE = 12  # about, over the scratch batch's three features
_HOT_SHARE = 0.1
_SLOWEST_LAUNCH = 0.01  # seconds. A device that takes longer is emulated or busy, and its times mean nothing.


def tuned_as(variant: Variant) -> Variant:
    """Variants that differ only in how their entries are listed share the kernels that have a tile."""
    if variant.action == Action.POOL:
        return variant
    return variant._replace(pooling=Pooling.SUM, id_type=torch.int64, weighted=False, variable=False, flat=False)


def stored_tile(variant: Variant, device: torch.device) -> Tile | None:
    try:
        stored = _path(variant, device).read_bytes()
    except OSError:
        return None
    return next((tile for tile in candidates(variant) if repr(tile).encode() == stored), None)


def store_tile(build: Build, device: torch.device) -> None:
    path = _path(build.variant, device)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # ranks that race each install a whole file
            written = Path(scratch) / path.name
            written.write_text(repr(build.tile))
            os.replace(written, path)
    except OSError as error:
        log.info("compilepath: a tuned tile was not kept, so the next run tunes it again: %s", error)


def fastest_tile(variant: Variant, device: torch.device) -> Tile | None:
    """None if this device cannot be timed now."""
    try:
        with torch.no_grad(), transfers.constants_in([]):
            scratch = _scratch_to_time(variant, device)
            if scratch is None:
                return None
            times = {
                tile: _milliseconds(scratch.launcher(Build(variant, tile)), device) for tile in candidates(variant)
            }
    except Exception as error:  # such as a lack of memory. The untuned tile has passed its check.
        log.info("compilepath: %s was not tuned: %s", variant, error)
        return None
    log.debug("compilepath: milliseconds for %s: %s", variant, times)
    return min(times, key=times.__getitem__)


def _scratch_to_time(variant: Variant, device: torch.device) -> Scratch | None:
    """It grows in steps, so that a slow device is found out on a small input."""
    if device.type != "cuda":
        return None
    max_samples = min(_MAX_SAMPLES, _TIMED_BYTES // (4 * variant.dim * _IDS_PER_SAMPLE))
    for samples in (max(max_samples // share, 8) for share in (4096, 64, 1)):
        scratch = Scratch(variant, TrialSize(samples, 4 * samples, _LENGTHS, _HOT_SHARE), device)
        run = scratch.launcher(untuned(variant))
        if all(_seconds(run, device) > _SLOWEST_LAUNCH for _ in range(2)):
            return None
    return scratch


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    torch.cuda.synchronize(device)
    start = time.perf_counter()
    run()
    torch.cuda.synchronize(device)
    return time.perf_counter() - start


def _milliseconds(run: Callable[[], object], device: torch.device) -> float:
    with torch.cuda.device(device):
        return triton.testing.do_bench(run, warmup=1, rep=10, return_mode="median")


def _path(variant: Variant, device: torch.device) -> Path:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    key = "\0".join([name, triton.__version__, _source_digest(), repr(tuned_as(variant))])
    return cache_folder() / "tiles" / hashlib.sha256(key.encode()).hexdigest()[:32]


@functools.cache
def _source_digest() -> str:
    sources = sorted(source for each in (__file__, tiles.__file__) for source in Path(each).parent.glob("*.py"))
    return hashlib.sha256(b"".join(each.read_bytes() for each in sources)).hexdigest()
