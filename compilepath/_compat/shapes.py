"""Dynamic shapes, and the Dynamo settings that last for one compilation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NoReturn

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental import symbolic_shapes

from compilepath._compat import old_slices
from compilepath._compat.patches import swapped
from compilepath._compat.probe import require

_shape_config = require("torch.fx.experimental:_config")
_dynamo_config = require("torch._dynamo:config")
_maybe_mark_dynamic = require("torch._dynamo:maybe_mark_dynamic")
_constrain_as_size = require("torch.fx.experimental.symbolic_shapes:_constrain_range_for_size")
check = require("torch:_check")
RESTART = require("torch._dynamo.exc:RestartAnalysis")  # a backend's way to have the frame traced again
_tracing_context = require("torch._guards:TracingContext.get")
_current_compilation = require("torch._guards:CompileContext.try_get")
_current_translator = require("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")
_RestartFromBackend = require("torch._dynamo.exc:TensorifyScalarRestartAnalysis")  # Dynamo lets no other kind out
_FIXES_SMALL_SIZES = "compilepath_fixes_small_sizes"
_make_symbol = require("torch.fx.experimental.symbolic_shapes:make_symbol")
_REMAINDERS = tuple(require(f"torch.utils._sympy.functions:{name}") for name in ("Mod", "PythonMod"))
require("torch.fx.experimental.symbolic_shapes:ShapeEnv.get_pruned_guards")
_MARKS = ("_dynamo_weak_dynamic_indices", "_has_dynamo_dim_marking")

# Each of these returns the function that undoes it.
_size_oblivious: Callable[[], Callable[[], None]] = _shape_config._make_closure_patcher(backed_size_oblivious=True)
trace_whole_models: Callable[[], Callable[[], None]] = _dynamo_config._make_closure_patcher(
    skip_nnmodule_hook_guards=False,  # by default a hook added after the first call never runs
    optimize_ddp=False,  # it compiles a graph in pieces, on fake inputs
    record_runtime_overhead=False,  # its profiler marks cost 50 µs a step
    recompile_limit=32,  # training, evaluation, id types and a batch of one multiply
)
# A step counter becomes a symbol when it first changes. By default each of its values is compiled.
follow_changing_integers: Callable[[], Callable[[], None]] = _dynamo_config._make_closure_patcher(
    allow_unspec_int_on_nn_module=True
)


def keep_zero_and_one_symbolic() -> Callable[[], None]:
    """Under the compile lock. Returns the function that undoes it."""
    undo = ExitStack()
    if not _shape_config.backed_size_oblivious and not hasattr(_current_compilation(), _FIXES_SMALL_SIZES):
        undo.callback(_size_oblivious())
        undo.enter_context(swapped(symbolic_shapes, "make_symbol", _make_symbol_from_zero))
        if old_slices.NEEDED:
            undo.callback(old_slices.trace_by_formula())
    return undo.close


def _make_symbol_from_zero(prefix: Any, idx: int, **kwargs: Any) -> Any:
    """torch tells sympy that a size is positive even when it may be 0. `if len(x) == 0` would then leave no guard."""
    if _shape_config.backed_size_oblivious and kwargs.get("positive") and kwargs.get("integer"):
        kwargs = {"nonnegative": True, "integer": True}
    return _make_symbol(prefix, idx, **kwargs)


def guard_or_fix_small_sizes(condition: bool | torch.SymBool) -> None:
    """In a backend: guards on the condition. If it is false now, traces again with each size of 0 or 1 a constant."""
    if not isinstance(condition, bool) and not symbolic_shapes.free_unbacked_symbols(condition) and not condition:
        _trace_again_with_small_sizes_fixed()


@contextmanager
def fixing_small_sizes_on_failure(failure: type[Exception] = Exception) -> Iterator[None]:
    """In a compilation. torch is better tried on sizes from 2 up, and compiles some models only for those."""
    try:
        yield
    except (RESTART, Warning):
        raise
    except failure:
        _trace_again_with_small_sizes_fixed()
        raise


def fix_sizes_held_to_one() -> None:
    """In a backend. torch may guard that a size is 1 and keep its symbol, which Inductor then fails to broadcast."""
    for guard in _tracing_context().fake_mode.shape_env.guards:
        if isinstance(guard.expr, sympy.Eq) and guard.expr.rhs == 1 and not isinstance(guard.expr.lhs, _REMAINDERS):
            _trace_again_with_small_sizes_fixed()


def _trace_again_with_small_sizes_fixed() -> None:
    """Returns if they are fixed already."""
    compilation = _current_compilation()
    if _shape_config.backed_size_oblivious and not hasattr(compilation, _FIXES_SMALL_SIZES):
        setattr(compilation, _FIXES_SMALL_SIZES, True)
        _shape_config.backed_size_oblivious = False  # whoever switched it on restores it
        trace_again("sizes of 0 and 1 must be constants")


def trace_again(reason: str, translator: Any = None) -> NoReturn:
    """Starts the frame over, and forgets where it had to break."""
    (translator or _current_translator()).speculation_log.clear()
    raise _RestartFromBackend(restart_reason=reason)


def caching_every_guard() -> AbstractContextManager[None]:
    """Inductor's cache drops a guard that names a size which was fixed later, and then serves code that needs it."""

    def guards_on(shape_env: Any, sizes: Sequence[torch.SymInt]) -> list[Any]:
        symbols = {size.node.expr for size in sizes}
        return [each for each in shape_env.guards if shape_env.replace(each.expr).free_symbols <= symbols]

    return swapped(symbolic_shapes.ShapeEnv, "get_pruned_guards", guards_on)


def keep_constant_sizes(graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """In a backend: a size of 0 or 1 that Dynamo made a constant must not become a symbol when it is traced again."""
    contexts = _tracing_context().tensor_to_context
    for node, given in zip(graph.graph.find_nodes(op="placeholder"), inputs):
        if isinstance(given, Tensor) and given in contexts:
            for dim, size in enumerate(node.meta["example_value"].shape):
                if isinstance(size, int) and size < 2:
                    contexts[given].dynamic_sizes[dim] = symbolic_shapes.DimDynamic.STATIC
                    contexts[given].constraint_sizes[dim] = None


def mark_dynamic(dims: Iterable[tuple[Tensor, int]]) -> list[Tensor]:
    """Returns the tensors to `unmark` afterwards: they are the user's. The user's own marks stand."""
    unmarked = [(tensor, dim) for tensor, dim in dims if tensor.is_nested or vars(tensor).keys().isdisjoint(_MARKS)]
    for tensor, dim in unmarked:
        _maybe_mark_dynamic(tensor, dim)
    return [tensor for tensor, _ in unmarked if not tensor.is_nested]  # torch has marked its ragged dim


def dynamic_locals(names: Iterable[str]) -> AbstractContextManager[None]:
    """These integers of the frame that is being compiled become symbols."""
    sources = [torch.compiler.config.dynamic_sources, *(f"L[{name!r}]" for name in names)]
    return torch.compiler.config.patch(dynamic_sources=",".join(filter(None, sources)))  # type: ignore[attr-defined]


def unmark(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        for name in _MARKS:
            tensor.__dict__.pop(name, None)


def new_size() -> int:
    """In a fake kernel: a size that depends on data. `new_dynamic_size` would need a global setting."""
    size = torch.library.get_ctx()._shape_env.create_unbacked_symint()
    _constrain_as_size(size)
    return size
