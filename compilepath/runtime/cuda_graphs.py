"""Records a function's launches as CUDA graphs, with whatever the host must do between them."""

import functools
import gc
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from compilepath._compat.cuda_graphs import stop_allocating_to
from compilepath.embedding import error_flags
from compilepath.kernels import transfers

Run = Callable[[], Sequence[Any]]
Action = Callable[[], object]

_recording: ContextVar["_GraphSequence | None"] = ContextVar("recording", default=None)
_refused: list[Any] = []  # torch's allocator of pinned memory goes on pointing at a graph whose capture failed


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def outside(action: Action) -> None:
    """Does this now. While a step is being recorded, it is done in each replay instead, between two graphs."""
    graphs = _recording.get()
    if graphs is None:
        action()
    else:
        graphs.cut(action)


class Pool:
    """Memory that recordings share. They never run at once, and each one's results are copied out before the next."""

    def __init__(self, device: torch.device) -> None:
        self._handle = torch.cuda.graph_pool_handle()
        # Only recordings use this stream, so cuBLAS takes its workspace for it from the pool too.
        self._stream, self.device = torch.cuda.Stream(device), device

    def capture(self, run: Run, constants_needed: Sequence[Tensor], urgent_reports: int = 0) -> Run:
        """Runs nothing. `run` has run before, which built and tuned its kernels. Returns a way to replay it.

        A replay submits the first `urgent_reports` reports as soon as they are all made, and the others at its end.
        If CUDA refuses the recording, this raises `RuntimeError` and the pool must not be used again.
        """
        graphs, constants = _GraphSequence(self._handle, self.device), transfers.Constants(constants_needed)
        reports = _Reports(urgent_reports)
        current, collects = torch.cuda.current_stream(self.device), gc.isenabled()
        self._stream.wait_stream(current)
        gc.disable()  # destroying another graph now would end the recording
        token = _recording.set(graphs)
        try:
            with torch.cuda.stream(self._stream), error_flags.collecting(reports), transfers.constants_in(constants):
                graphs.begin()
                try:
                    outputs = run()
                finally:
                    graphs.end()
        finally:
            _recording.reset(token)
            if collects:
                gc.enable()
        current.wait_stream(self._stream)
        constants.fill()
        return _Replay([*graphs.actions, reports.take()], outputs, constants)


class _GraphSequence:
    def __init__(self, pool: Any, device: torch.device) -> None:
        self._pool, self._device = pool, device
        self._graph: Any = None
        self.actions: list[Action] = []

    def begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")  # a loader's threads may go on
        self._graph = graph

    def end(self) -> None:
        graph, self._graph = self._graph, None
        if graph is None:
            return
        try:
            _end_capture(graph)
        except RuntimeError:
            _refused.append(graph)
            stop_allocating_to(self._pool, self._device)
            _release_generator()
            raise
        self.actions.append(graph.replay)

    def cut(self, action: Action) -> None:
        self.end()
        self.actions.append(action)
        self.begin()


def _end_capture(graph: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # as between two collectives
        graph.capture_end()


def _release_generator() -> None:
    """After a failed capture, torch refuses to draw random numbers until another capture has ended."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(None, capture_error_mode="thread_local")
    _end_capture(graph)


class _Reports(list[error_flags.Report]):
    def __init__(self, urgent: int) -> None:
        super().__init__()
        self._urgent = urgent

    def append(self, report: error_flags.Report) -> None:
        super().append(report)
        if len(self) == self._urgent:
            self._urgent = 0
            outside(self.take())

    def take(self) -> Action:
        """Returns the action that submits the reports so far."""
        taken, self[:] = list(self), []
        return functools.partial(submit_all, taken)


def submit_all(reports: Sequence[error_flags.Report]) -> None:
    for report in reports:
        error_flags.submit(report)


class _Replay:
    def __init__(self, actions: list[Action], outputs: Sequence[Any], constants: object) -> None:
        self._actions, self._outputs, self._constants = actions, outputs, constants

    def __call__(self) -> Sequence[Any]:
        for action in self._actions:
            action()
        return self._outputs
