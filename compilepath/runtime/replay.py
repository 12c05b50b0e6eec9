"""Records a whole step as a CUDA graph and replays it for every batch that fits its buffers."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compilepath._compat.autograd import version_of
from compilepath.compiler.capacities import Roles, capacity_for, is_snug
from compilepath.embedding import error_flags
from compilepath.errors import warn_slow
from compilepath.kernels import transfers
from compilepath.optim import resting
from compilepath.runtime import cuda_graphs
from compilepath.runtime.collectives import CollectivesOutside

MAX_RECORDINGS = 16
_SIGHTINGS_BEFORE_RECORDING = 3  # a rare size, such as an epoch's last batch, is not worth its memory
_IDLE_STEPS_BEFORE_EVICTION = 1000  # recording is slow, so a full set must not churn
_REMEMBERED_SIZES = 4096
_STEPS_BEFORE_JUDGING = 200


class Recorder:
    """Shared by all of a step's graphs, whose recordings share one memory pool and one limit."""

    def __init__(self) -> None:
        self.recordings: list[Recording] = []
        self.clock = 0
        self._sightings: Counter[tuple[Any, ...]] = Counter()
        self.replayed = 0
        self._pool: cuda_graphs.Pool | None = None

    def has_room_for(self, sizes: tuple[Any, ...]) -> bool:
        """Counts a sighting of these sizes, and says whether to record them now."""
        if len(self._sightings) >= _REMEMBERED_SIZES:
            self._sightings.clear()
        self._sightings[sizes] += 1
        if self._sightings[sizes] < _SIGHTINGS_BEFORE_RECORDING:
            return False
        if len(self.recordings) >= MAX_RECORDINGS:
            oldest = min(self.recordings, key=lambda each: each.last_used)
            if self.clock - oldest.last_used < _IDLE_STEPS_BEFORE_EVICTION:
                return False
            self.recordings.remove(oldest)
        return True

    def smallest_for(self, sizes: tuple[Any, ...], counts: Sequence[int]) -> "Recording | None":
        """Among the recordings that could run this batch."""
        fitting = (
            each for each in self.recordings if each.sizes == sizes and all(map(operator.le, counts, each.capacities))
        )
        return min(fitting, key=lambda each: sum(each.capacities), default=None)

    def forget(self, owner: object) -> None:
        self.recordings = [each for each in self.recordings if each.sizes[0] is not owner]

    def tick(self) -> None:
        self.clock += 1
        if self.clock == _STEPS_BEFORE_JUDGING and 2 * self.replayed < self.clock:
            warn_slow(
                f"only {self.replayed} of the first {self.clock} steps were replayed. A CUDA graph serves one number "
                f"of samples, and one number of ids too if the model itself reads them; {MAX_RECORDINGS} are kept.",
                always=True,
            )

    def record(
        self, run: cuda_graphs.Run, constants: Sequence[Tensor], urgent: int, device: torch.device
    ) -> cuda_graphs.Run:
        """On a CPU, to replay is to run again."""
        if not cuda_graphs.has_graphs(device):
            return run
        if self._pool is not None and self._pool.device != device:
            self.recordings.clear()  # the model has moved
        if self._pool is None or not self.recordings:  # a pool dies with its last graph
            self._pool = cuda_graphs.Pool(device)
        pool, self._pool = self._pool, None  # a refused recording spoils it
        replay, self._pool = pool.capture(run, constants, urgent), pool
        return replay


class Recording:
    """Serves batches of these `sizes` whose padded inputs fit its `capacities`."""

    def __init__(self, roles: Roles, sizes: tuple[Any, ...], arguments: Sequence[Any], device: torch.device) -> None:
        self.sizes, self.capacities = sizes, [capacity_for(len(arguments[index])) for index in roles.padded]
        self._roles, self.arguments, self.last_used = roles, list(arguments), 0
        self.replay: cuda_graphs.Run
        self.written: list[Tensor] = []
        for index in roles.copied:
            given = arguments[index]
            self.arguments[index] = torch.empty_strided(given.shape, given.stride(), dtype=given.dtype, device=device)
        for (index, lengths), capacity in zip(roles.padded.items(), self.capacities):
            self.arguments[index] = arguments[index].new_zeros(capacity)
            for length in lengths:
                self.arguments[length] = capacity
        self._filled = dict.fromkeys(roles.padded, 0)

    def fill(self, arguments: Sequence[Any]) -> None:
        for index in self._roles.copied:
            buffer = self.arguments[index]
            buffer.copy_(transfers.pinned(arguments[index], buffer.device), non_blocking=True)
        for index, before in self._filled.items():
            buffer, count = self.arguments[index], arguments[index].size(0)
            buffer[:count].copy_(arguments[index], non_blocking=True)
            if count < before:
                buffer[count:before].zero_()  # spare bags must be empty
            self._filled[index] = count


class Replayer:
    """Stands in for one compiled step. Its last argument is the true counts, which it supplies.

    With `awaited`, the host waits for each batch's error flags, so a replay submits them as soon as they are set.
    """

    def __init__(
        self, compiled: Callable[..., Any], roles: Roles, recorder: Recorder, device: torch.device, awaited: bool
    ) -> None:
        self._compiled, self._roles, self._recorder, self._device = compiled, roles, recorder, device
        self._awaited = awaited
        self._counts, self._counted = roles.new_counts(device), [(0, 0)] * len(roles.counted)
        self._failed = False
        self._moving = {*roles.copied, *roles.padded, *(size for sizes in roles.padded.values() for size in sizes)}

    def forget(self) -> None:
        self._recorder.forget(self)

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        roles, recorder = self._roles, self._recorder
        self._send_counts(arguments)
        arguments = (*arguments, self._counts)
        # Padding would hide that there are too few weights.
        if self._failed or any(arguments[ids].shape != arguments[weights].shape for ids, weights in roles.same_size):
            return self._compiled(*arguments)
        recorder.tick()
        sizes = (self, *(arguments[index].shape for index in roles.copied), *self._fixed(arguments))
        counts = [arguments[index].size(0) for index in roles.padded]
        recording = recorder.smallest_for(sizes, counts)
        serves = recording is not None and is_snug(recording.capacities, counts)
        if not serves and self._can_record(sizes, arguments):
            results = self._run_and_record(sizes, arguments)
        elif recording is not None:
            recording.fill(arguments)
            with resting.lock:
                results = recording.replay()
            torch.autograd.graph.increment_version(recording.written)
            recording.last_used = recorder.clock
            recorder.replayed += 1
        else:
            return self._compiled(*arguments)
        return [each.clone() if isinstance(each, Tensor) else each for each in results]  # the next step reuses them

    def _can_record(self, sizes: tuple[Any, ...], arguments: Sequence[Any]) -> bool:
        is_writable = not any(_is_broadcast(arguments[index]) for index in self._roles.copied)
        return is_writable and self._recorder.has_room_for(sizes)

    def _send_counts(self, arguments: Sequence[Any]) -> None:
        counts = [
            (arguments[ids].size(0), -1 if lengths is None else arguments[lengths].size(0))
            for _, ids, lengths in self._roles.counted
        ]
        if counts != self._counted:
            self._counts.copy_(transfers.pinned(torch.tensor(counts, device="cpu"), self._device), non_blocking=True)
            self._counted = counts

    def _run_and_record(self, sizes: tuple[Any, ...], arguments: Sequence[Any]) -> Sequence[Any]:
        recording = Recording(self._roles, sizes, arguments, self._device)
        recording.fill(arguments)
        run = functools.partial(self._compiled, *recording.arguments)
        tensors = [each for each in recording.arguments if isinstance(each, Tensor) and not each.is_inference()]
        versions = list(map(version_of, tensors))
        constants: list[Tensor] = []
        reports: list[error_flags.Report] = []
        with transfers.constants_in(constants), error_flags.collecting(reports):
            results = run()
        cuda_graphs.submit_all(reports)
        recording.written = [each for each, before in zip(tensors, versions) if version_of(each) != before]
        recording.last_used = self._recorder.clock
        if self._roles.communicates and cuda_graphs.has_graphs(self._device):
            run = functools.partial(_without_collectives, run)
        try:
            recording.replay = self._recorder.record(run, constants, len(reports) * self._awaited, self._device)
        except RuntimeError as error:  # this batch has trained, so the step must still be counted
            self._failed = True
            cause = str(error.__context__ or error).partition("\n")[0]
            warn_slow(
                f"the step records no more CUDA graphs and replays none, because one failed: {cause}", always=True
            )
        else:
            self._recorder.recordings.append(recording)
        return results

    def _fixed(self, arguments: Sequence[Any]) -> list[Any]:
        """What a recording holds by value or by address."""
        return [
            (each.data_ptr() or each.shape) if isinstance(each, Tensor) else each
            for index, each in enumerate(arguments)
            if index not in self._moving
        ]


def _without_collectives(run: cuda_graphs.Run) -> Sequence[Any]:
    with CollectivesOutside():
        return run()


def _is_broadcast(tensor: Tensor) -> bool:
    """A buffer with its strides could not be written to."""
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride()))
