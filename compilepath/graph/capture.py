"""Records a function's launches as a CUDA graph."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compilepath.kernels import transfers
from compilepath.sparse import faults

Run = Callable[[], Sequence[Any]]


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class Pool:
    """Memory that recordings share. They never run at once, and each one's results are copied out before the next."""

    def __init__(self, device: torch.device) -> None:
        self._handle = torch.cuda.graph_pool_handle()
        # Only recordings use this stream, so cuBLAS takes its workspace for it from the pool too.
        self._stream, self.device = torch.cuda.Stream(device), device

    def capture(self, run: Run, constants_needed: Sequence[Tensor]) -> Run:
        """Runs nothing. `run` has run before, which built and tuned its kernels. Returns a way to replay it."""
        graph, constants = torch.cuda.CUDAGraph(), transfers.Constants(constants_needed)
        reports: list[faults.Report] = []
        current, collects = torch.cuda.current_stream(self.device), gc.isenabled()
        self._stream.wait_stream(current)
        gc.disable()  # destroying another graph now would end the recording
        try:
            with torch.cuda.stream(self._stream), faults.collecting(reports), transfers.constants_in(constants):
                graph.capture_begin(self._handle, capture_error_mode="thread_local")  # a loader's threads may go on
                try:
                    outputs = run()
                finally:
                    graph.capture_end()
        finally:
            if collects:
                gc.enable()
        current.wait_stream(self._stream)
        constants.fill()
        return _Replay(graph, outputs, reports, constants)


class _Replay:
    def __init__(self, graph: Any, outputs: Sequence[Any], reports: list[faults.Report], constants: object) -> None:
        self._graph, self._outputs, self._reports, self._constants = graph, outputs, reports, constants

    def __call__(self) -> Sequence[Any]:
        self._graph.replay()
        for report in self._reports:
            faults.submit(report)
        return self._outputs
