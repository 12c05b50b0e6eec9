"""Records a whole step as a CUDA graph and replays it for every batch that fits its buffers."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compilepath.graph.capacities import Roles, capacity_for
from compilepath.sparse import faults

MOST_RECORDINGS = 16
_SIGHTINGS_BEFORE_RECORDING = 3  # a rare size, such as an epoch's last batch, is not worth its memory
_IDLE_STEPS_BEFORE_EVICTION = 1000  # recording is slow, so a full set must not churn
_REMEMBERED_SIZES = 4096

Run = Callable[[], Sequence[Any]]


class Recorder:
    """Shared by all of a step's graphs, whose recordings share one memory pool and one limit."""

    def __init__(self) -> None:
        self.recordings: dict[tuple[Any, ...], Recording] = {}
        self.clock = 0
        self._sightings: Counter[tuple[Any, ...]] = Counter()
        self._pool: Any = None
        self._stream: Any = None

    def has_room_for(self, sizes: tuple[Any, ...]) -> bool:
        """Counts a sighting of these sizes, and says whether to record them now."""
        if len(self._sightings) >= _REMEMBERED_SIZES:
            self._sightings.clear()
        self._sightings[sizes] += 1
        if self._sightings[sizes] < _SIGHTINGS_BEFORE_RECORDING:
            return False
        if len(self.recordings) >= MOST_RECORDINGS:
            oldest = min(self.recordings, key=lambda key: self.recordings[key].last_used)
            if self.clock - self.recordings[oldest].last_used < _IDLE_STEPS_BEFORE_EVICTION:
                return False
            del self.recordings[oldest]
        return True

    def forget(self, owner: object) -> None:
        self.recordings = {key: each for key, each in self.recordings.items() if key[0] is not owner}
        if not self.recordings:
            self._pool = None  # a pool dies with its last graph

    def record(self, run: Run, device: torch.device) -> tuple[Sequence[Any], Run]:
        """Runs the step once, which also builds and tunes its kernels. Returns its results, and a way to replay it."""
        if device.type != "cuda":
            return run(), run
        self._pool, self._stream = (
            self._pool or torch.cuda.graph_pool_handle(),
            self._stream or torch.cuda.Stream(device),
        )
        current, graph, recorded = torch.cuda.current_stream(device), torch.cuda.CUDAGraph(), []  # type: ignore[var-annotated]
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            results = run()
            with faults.collecting(recorded):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")  # runs nothing
                try:
                    outputs = run()
                finally:
                    graph.capture_end()
        current.wait_stream(self._stream)

        def replay() -> Sequence[Any]:
            graph.replay()
            for report in recorded:
                faults.submit(report)
            return outputs

        return results, replay


class Recording:
    def __init__(self, roles: Roles, arguments: Sequence[Any], device: torch.device) -> None:
        self._roles, self.arguments, self.last_used = roles, list(arguments), 0
        self.replay: Run
        for index in roles.copied:
            given = arguments[index]
            self.arguments[index] = torch.empty_strided(given.shape, given.stride(), dtype=given.dtype, device=device)
        for index, sizes in roles.padded.items():
            capacity = capacity_for(len(arguments[index]))
            self.arguments[index] = arguments[index].new_zeros(capacity)
            for size in sizes:
                self.arguments[size] = capacity
        self._filled = dict.fromkeys(roles.padded, 0)

    def fill(self, arguments: Sequence[Any]) -> None:
        for index in self._roles.copied:
            self.arguments[index].copy_(arguments[index], non_blocking=True)
        for index, before in self._filled.items():
            buffer, count = self.arguments[index], len(arguments[index])
            buffer[:count].copy_(arguments[index], non_blocking=True)
            if count < before:
                buffer[count:before].zero_()  # spare bags must be empty
            self._filled[index] = count


class Replayer:
    """Stands in for one compiled step. Its last argument is the true counts, which it supplies."""

    def __init__(self, compiled: Callable[..., Any], roles: Roles, recorder: Recorder, device: torch.device) -> None:
        self._compiled, self._roles, self._recorder, self._device = compiled, roles, recorder, device
        self._counts = self.new_counts(roles, device)
        self._moving = {*roles.copied, *roles.padded, *(size for sizes in roles.padded.values() for size in sizes)}

    @staticmethod
    def new_counts(roles: Roles, device: torch.device) -> Tensor:
        return torch.zeros((len(roles.counted), 2), dtype=torch.int64, device=device)

    def forget(self) -> None:
        self._recorder.forget(self)

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        roles, recorder = self._roles, self._recorder
        recorder.clock += 1
        if roles.counted:
            counts = [
                (len(arguments[ids]), len(arguments[bags]) if bags >= 0 else -1) for _, ids, bags in roles.counted
            ]
            self._counts.copy_(torch.tensor(counts, device="cpu"), non_blocking=True)
        arguments = (*arguments, self._counts)
        sizes = (self, *(arguments[index].shape for index in roles.copied), *self._fixed(arguments))
        key = (*sizes, *(capacity_for(len(arguments[index])) for index in roles.padded))
        recording = recorder.recordings.get(key)
        # Padding would hide too few weights, and a buffer cannot have the strides of a broadcast tensor.
        if any(len(arguments[ids]) != len(arguments[weights]) for ids, weights in roles.same_size) or (
            recording is None
            and (any(0 in arguments[i].stride() for i in roles.copied) or not recorder.has_room_for(sizes))
        ):
            return self._compiled(*arguments)
        if recording is None:
            recording = Recording(roles, arguments, self._device)
            recording.fill(arguments)
            buffers = recording.arguments
            results, recording.replay = recorder.record(lambda: self._compiled(*buffers), self._device)
            recorder.recordings[key] = recording
        else:
            recording.fill(arguments)
            results = recording.replay()
        recording.last_used = recorder.clock
        return [each.clone() if isinstance(each, Tensor) else each for each in results]  # the next step reuses them

    def _fixed(self, arguments: Sequence[Any]) -> list[Any]:
        """What a recording holds by value or by address."""
        return [
            (each.data_ptr() or each.shape) if isinstance(each, Tensor) else each
            for index, each in enumerate(arguments)
            if index not in self._moving
        ]
