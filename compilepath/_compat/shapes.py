"""Dynamic shapes, and the Dynamo settings that last for one call."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from compilepath._compat import old_slices
from compilepath._compat.probe import require

_shape_config = require("torch.fx.experimental:_config")
_dynamo_config = require("torch._dynamo:config")
_maybe_mark_dynamic = require("torch._dynamo:maybe_mark_dynamic")
_constrain_as_size = require("torch.fx.experimental.symbolic_shapes:_constrain_range_for_size")
check = require("torch:_check")
_MARKS = ("_dynamo_weak_dynamic_indices", "_has_dynamo_dim_marking")

# Each of these returns the function that undoes it. `config.patch` would cost ten times as much, on every call.
_size_oblivious: Callable[[], Callable[[], None]] = _shape_config._make_closure_patcher(backed_size_oblivious=True)
trace_whole_models: Callable[[], Callable[[], None]] = _dynamo_config._make_closure_patcher(
    skip_nnmodule_hook_guards=False,  # by default a hook added after the first call never runs
    optimize_ddp=False,  # it compiles a graph in pieces, on fake inputs
    record_runtime_overhead=False,  # its profiler marks cost 50 µs a step
    recompile_limit=32,  # training, evaluation, id types and a batch of one multiply
)


def keep_zero_and_one_symbolic() -> Callable[[], None]:
    """Returns the function that undoes it."""
    if not old_slices.NEEDED:
        return _size_oblivious()
    undo_sizes, undo_slices = _size_oblivious(), old_slices.trace_by_formula()

    def undo() -> None:
        undo_slices()
        undo_sizes()

    return undo


def mark_dynamic(dims: Iterable[tuple[Tensor, int]]) -> list[Tensor]:
    """Returns the tensors to `unmark` afterwards: they are the user's. The user's own marks stand."""
    marked = []
    for tensor, dim in dims:
        if _MARKS[0] not in tensor.__dict__ and _MARKS[1] not in tensor.__dict__:
            _maybe_mark_dynamic(tensor, dim)
            marked.append(tensor)
    return marked


def unmark(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        for name in _MARKS:
            tensor.__dict__.pop(name, None)


def new_size() -> int:
    """In a fake kernel: a size that depends on data. `new_dynamic_size` would need a global setting."""
    size = torch.library.get_ctx()._shape_env.create_unbacked_symint()
    _constrain_as_size(size)
    return size
