"""Runs one variant of the kernels on scratch tables, to compare it with plain torch operators or to time it."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilepath.embedding import error_flags
from compilepath.embedding.batch import Bags, Call, RawBags
from compilepath.embedding.keys import KeyOrder
from compilepath.embedding.launch import aten
from compilepath.embedding.launch.triton import launch
from compilepath.embedding.quantised import encode
from compilepath.embedding.spec import Feature, Layout, TableSpec
from compilepath.embedding.tables import TableSet
from compilepath.embedding.targets import Sweep, Target, UpdateArgs, group_targets
from compilepath.kernels import clock, transfers
from compilepath.kernels.formula import MAX_STATES, Formula
from compilepath.kernels.triton.tiles import Build
from compilepath.kernels.variant import STATES, Action, Options, Pooling, Variant

_HOST = torch.device("cpu")
_KEYS = ("b", "a")
_READERS = (("a", 0), ("b", 0), ("a", 1))  # a table with two keys, and a key with two tables
_STATES = {**STATES, Action.COLLECT: (False,)}
_COEFFICIENTS = (0.5, 0.25, 0.5, 0.25, 1.0, 0.25, 0.5, 0.25, 0.5, -1.0)  # large, so that a wrong update shows
_WITH_OPTIONS = (*_COEFFICIENTS[:5], 0.25, 0.75, 12345, 7)
_SWEEP = Sweep(Formula(lambda weight, grad, state, c: [weight - c[0] * state[0], state[0] * c[1] + grad], 1, 2), 0)
# Each trial has other numbers. Memory is reused, and a kernel that wrote nothing would find the last one's answer.
_seeds = itertools.count()


class TrialSize(NamedTuple):
    samples: int
    rows: int  # of each table
    lengths: tuple[int, ...]  # that bags have. Powers of two keep means exact.
    hot_share: float  # of the ids, which are all the same


_SHORT_BAGS = TrialSize(24, 20, (0, 1, 2, 8), 0.1)
_HOT_ID = TrialSize(24, 20, (0, 1, 32, 32), 0.8)  # its run holds blocks of two sizes


class CheckVariant(NamedTuple):
    """What the `check` kernel is specialised on."""

    id_type: torch.dtype
    variable: bool
    aligned: bool
    padded: bool


@contextmanager
def _apart_from_the_step() -> Iterator[list[error_flags.Report]]:
    reports: list[error_flags.Report] = []
    with torch.no_grad(), error_flags.collecting(reports), transfers.constants_in([]):
        yield reports


class Scratch:
    """Tables and a batch, the same on every device for one seed. They use none of torch's random numbers."""

    def __init__(self, variant: Variant, size: TrialSize, device: torch.device, seed: int = 0) -> None:
        self._variant, self._device = variant, device
        self._generator = torch.Generator().manual_seed(seed)
        (action, table_type, dim, *_), (samples, rows, lengths, hot_share) = variant, size
        features = tuple(
            Feature(key, table, index * dim, mean=variant.pooling == Pooling.MEAN and index == 0)
            for index, (key, table) in enumerate(_READERS)
        )
        table = TableSpec("", rows, dim, storage=variant.storage, output_type=variant.output_type)
        layout = Layout((table,) * 2, features, weighted=False)
        weights = [self._eighths(rows, dim).to(table_type) for _ in layout.tables]
        weights = [encode(each, variant.storage) for each in weights] if variant.storage else weights
        self.tables = TableSet(layout, weights, aten)
        state_type, state_dims = (
            variant.state_type or table_type,
            [1 if each else dim for each in _STATES.get(action, ())],
        )
        state = [[self._eighths(rows, each).abs().to(state_type) for each in state_dims] for _ in weights]
        # The first table's lines may rest.
        resting = self._resting(rows * dim) if action == Action.COLLECT and table_type == torch.float32 else ()
        sweeps = (_SWEEP._replace(resting=resting), _SWEEP) if action == Action.COLLECT else (None, None)
        targets = [
            Target(id(weight), action, weight, own, sweep, variant.options)
            for weight, own, sweep in zip(weights, state, sweeps)
        ]
        has_options = variant.options != Options()
        targets, numbers = (targets[:1], _WITH_OPTIONS) if has_options else (targets, _COEFFICIENTS)
        self._targets = group_targets([self.tables], targets)
        self._contents = [*weights, *(each for own in state for each in own), *resting[1:2]]

        shuffled = torch.randperm(len(_KEYS) * samples, generator=self._generator, device=_HOST)
        of_bags = torch.tensor(lengths, device=_HOST)[shuffled % len(lengths)]
        offsets = torch.nn.functional.pad(of_bags.cumsum(0), (1, 0))
        count = int(offsets[-1])
        ids = torch.where(self._below(100, count) < 100 * hot_share, rows // 2, self._below(rows, count))
        extents = [
            (_KEYS.index(key) * samples, samples, column * samples if variant.flat else _KEYS.index(key))
            for key, _, column, _ in features
        ]
        self.bags = Bags(
            ids.to(device, variant.id_type),
            offsets.to(device),
            torch.tensor(extents, device=device),
            self._eighths(count) if variant.weighted else None,
            self._below(samples // 2, len(_KEYS), samples).to(device) if variant.variable else None,
        )
        pooled = self._eighths(samples, layout.dim).to(variant.pooled_type)
        self._call = Call(self.bags, pooled.flatten() if variant.flat else pooled)
        coefficients = torch.tensor(numbers, dtype=torch.float32, device=device)
        valid = torch.ones((), dtype=torch.bool, device=device)
        self._step = UpdateArgs(
            coefficients, coefficients[0] if variant.scaled else None, valid if variant.masked else None
        )

    def _resting(self, elements: int) -> tuple[Tensor, ...]:
        """Two steps in. State from before them has decayed to nothing, so those lines come to rest."""
        times = [1, 0.5, 1, *[0.5] * MAX_STATES, 2, *(decay for decay in (0, 0.5, 1, 1) for _ in range(MAX_STATES))]
        lines = -(-elements // clock.LINE)
        written = (self._below(3, lines) + self._below(2, lines) * clock.AT_REST).to(self._device, torch.int16)
        return torch.tensor(times, dtype=torch.float64, device=self._device), written, written[:0]

    def _below(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=self._generator, device=_HOST)

    def _eighths(self, *shape: int) -> Tensor:
        """Their sums are exact in any order. A short pattern repeats, so that a large table is quick to fill."""
        pattern, count = (self._below(17, 1021) - 8).to(self._device, torch.float32) / 8, math.prod(shape)
        return pattern.repeat(count // len(pattern) + 1)[:count].view(shape)

    def results(self, kernels: Any, **builds: list[Build]) -> list[Tensor]:
        """Runs the variant's action. Returns all that it may have written."""
        action, call, step = self._variant.action, self._call, self._step
        if action == Action.POOL:
            kernels.pool(self.tables, *call, **builds)
            return [call.grad]
        if action == Action.WEIGHT_GRADIENT:
            return [kernels.weight_gradient(self.tables, call, **builds)]
        if action == Action.SQUARED_NORM:
            return [kernels.squared_norm(self._targets, [call], step, **builds)[0]]
        update = functools.partial(kernels.sweep, penalties=None) if action == Action.COLLECT else kernels.merge
        update(self._targets, [call], step, **builds)
        if step.valid is not None:
            update(self._targets, [call], step._replace(valid=~step.valid), **builds)
        return self._contents

    def launcher(self, build: Build) -> Callable[[], object]:
        """Runs the launches that depend on the tile, so without the sort."""
        if self._variant.action in (Action.POOL, Action.WEIGHT_GRADIENT):
            return functools.partial(self.results, launch, builds=[build])
        entries = launch.sorted_entries(self._targets, [self._call], [build])
        norms = torch.empty_like(entries.factors) if self._variant.action == Action.SQUARED_NORM else None
        return functools.partial(launch.act_on_runs, self._targets, entries, self._step, [build], norms)


def mismatch_of(build: Build, device: torch.device) -> str | None:
    """What is wrong with these kernels on this device, if anything. It waits for the device."""
    variant, seed = build.variant, next(_seeds)
    size = _SHORT_BAGS if variant.action in (Action.POOL, Action.WEIGHT_GRADIENT) else _HOT_ID
    types = (variant.table_type, variant.output_type or variant.table_type, variant.pooled_type)
    with _apart_from_the_step():
        return _difference(
            lambda: Scratch(variant, size, device, seed).results(launch, builds=[build]),
            Scratch(variant, size, _HOST, seed).results(aten),
            tolerance=max(1e-4, *(2 * torch.finfo(each).eps for each in types)),
        )


def mismatch_of_check(variant: CheckVariant, device: torch.device) -> str | None:
    return _difference(lambda: _outcomes(variant, launch, device), _outcomes(variant, aten, _HOST), tolerance=0)


def _outcomes(variant: CheckVariant, kernels: Any, device: torch.device) -> list[Tensor]:
    """On a good batch, on one with a bad id, and on one with all else wrong."""
    layout = Layout((TableSpec("", 5, 1),), (Feature("a", 0, 0, False),), weighted=False, aligned=variant.aligned)
    order, spare, results = KeyOrder.of(_KEYS, _KEYS), [7] * variant.padded, list[Tensor]()
    with _apart_from_the_step() as reports:
        tables = TableSet(layout, [torch.empty(5, device=device)], kernels)
        counts = torch.tensor([4, -1], device=device) if variant.padded else None
        for last_id, last_length, last_bag in ((4, 2, 1), (5, 2, 1), (4, -1, 2)):
            ids = torch.tensor([9, 0, 3, last_id, *spare], dtype=variant.id_type, device=device)
            inverse = torch.tensor([[0, 1], [0, last_bag]], device=device) if variant.variable else None
            raw = RawBags(ids, torch.tensor([1, 0, 1, last_length], device=device), None, None, inverse)
            results += (*kernels.check(tables, order, raw, 2, counts), reports[-1].cells)
    return results


def _difference(run: Callable[[], list[Tensor]], expected: list[Tensor], tolerance: float) -> str | None:
    try:
        found = [each.to(_HOST) for each in run()]
    except torch.OutOfMemoryError:
        raise  # it says nothing about the kernel
    except Exception as error:  # Triton's compiler, ptxas and the driver each have errors of their own
        lines = str(error).strip().splitlines() or [""]
        return f"does not build or run ({type(error).__name__}: {lines[-1]})"
    for ours, theirs in zip(found, expected):
        if not torch.allclose(ours.double(), theirs.double(), rtol=tolerance, atol=tolerance):
            return f"differs from torch's operators by {(ours.double() - theirs.double()).abs().max():.3g}"
    return None
