"""A stand-in for CUDA graphs on a CPU, as strict as the real thing.

While it records, nothing is written and nothing may be read back. A replay repeats the launches on the same memory,
and runs none of the Python that made them. It cannot see Inductor's C++ kernels, so graphs run as ATen operators,
after our own passes.
"""

import contextlib
import functools
from collections import Counter
from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from compilepath._compat import compiler
from compilepath.embedding.launch.triton import launch
from compilepath.kernels.cpp import calls
from compilepath.optim import penalties
from compilepath.runtime import cuda_graphs, program

aten = torch.ops.aten
_KERNEL = torch._C.DispatchKey.CompositeExplicitAutograd
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_run_kernel = launch.run_kernel


class Graph:
    """Stands for `torch.cuda.CUDAGraph`."""

    def __init__(self, tape):
        self._tape, self._launches = tape, []

    def capture_begin(self, pool, capture_error_mode):
        self._tape.launches = self._launches

    def capture_end(self):
        self._tape.launches = None

    def replay(self):
        with torch.no_grad():
            for each in self._launches:
                each()


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches, self._on_host = None, set()

    @contextlib.contextmanager
    def as_stream(self, stream):
        """Only recordings change the stream."""
        self._on_host.clear()
        in_cpp = mock.patch.object(penalties, "run", lambda *args: self.launches.append(lambda: calls.run(*args)))
        with mock.patch.object(launch, "run_kernel", self._note_kernel), in_cpp, self:
            yield

    def _note_kernel(self, *args, **kwargs):
        self.launches.append(functools.partial(_run_kernel, *args, **kwargs))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace == "compilepath":
            self._on_host.update(each.data_ptr() for each in args[: 2 if "check" in operator.name() else 1])
            with self:
                return operator._op_dk(_KERNEL, *args, **kwargs)
        if operator.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if operator is aten.lift_fresh.default:
            self._on_host.add(args[0].data_ptr())
            self.launches.append(args[0].numel)  # keeps its address from being used again
        elif tensors and tensors[0].data_ptr() in self._on_host:
            if operator not in (aten._local_scalar_dense.default, aten.detach_.default) and not operator.is_view:
                raise RuntimeError(f"{operator} uses a tensor from the host during a recording")
        elif torch.Tag.data_dependent_output in operator.tags or operator is aten.nonzero.default:
            raise RuntimeError(f"{operator} reads from the device during a recording")
        elif operator._schema.is_mutable:
            self.launches.append(functools.partial(operator, *args, **kwargs))
            return kwargs.get("out", args[0])
        elif not operator.is_view and operator is not aten._unsafe_view.default:
            return self._note_operator(operator, args, kwargs)
        return operator(*args, **kwargs)

    def _note_operator(self, operator, args, kwargs):
        with _disable_current_modes(), torch.random.fork_rng(devices=[]):
            results = operator(*args, **kwargs)
        buffers = [each for each in tree_leaves(results) if isinstance(each, torch.Tensor)]
        if "empty" in operator.name():
            for buffer in buffers:
                buffer.zero_()  # the operators that follow do run, and may index with it
            self.launches.append(functools.partial(_scramble, buffers))
            return results

        def again():
            fresh = [each for each in tree_leaves(operator(*args, **kwargs)) if isinstance(each, torch.Tensor)]
            for buffer, each in zip(buffers, fresh):
                buffer.copy_(each)

        self.launches.append(again)
        return results


def _scramble(buffers):
    """Other recordings share the memory."""
    for buffer in buffers:
        buffer.fill_(torch.nan if buffer.is_floating_point() else 1 << 30)


def _without_inductor(graph, inputs, settings, passes):
    def lower(functional, _):
        for run in passes:
            run(functional.graph)
        _write_in_place(functional.graph)
        functional.recompile()
        return make_boxed_func(functional.forward)

    return aot_autograd(fw_compiler=lower, keep_inference_input_mutations=True)(graph, inputs)


def _write_in_place(graph):
    """As Inductor does for the updater's handle, which `update_tables` only claims to write."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.auto_functionalized_v2):
        operator = node.args[0]
        named = {**node.kwargs, "updater": node.kwargs["_all_bases"][0]}
        with graph.inserting_before(node):
            graph.call_function(operator, tuple(named[each.name] for each in operator._schema.arguments))
        for result in list(node.users):
            for write in list(result.users):
                graph.erase_node(write)
            graph.erase_node(result)
        graph.erase_node(node)


def stand_in_for_graphs(monkeypatch):
    monkeypatch.setattr(compiler, "run_inductor", _without_inductor)
    for module in (cuda_graphs, program):
        monkeypatch.setattr(module, "has_graphs", lambda device: True)
    tape = Tape()
    cuda = mock.Mock(CUDAGraph=functools.partial(Graph, tape), stream=tape.as_stream)
    monkeypatch.setattr(cuda_graphs, "torch", mock.Mock(cuda=cuda))


def count_graphs(monkeypatch):
    counts, record, replay = Counter(), cuda_graphs.Pool.capture, cuda_graphs._Replay.__call__
    monkeypatch.setattr(cuda_graphs.Pool, "capture", lambda *args: counts.update(["recorded"]) or record(*args))
    monkeypatch.setattr(cuda_graphs._Replay, "__call__", lambda self: counts.update(["replayed"]) or replay(self))
    return counts
