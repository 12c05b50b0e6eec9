"""Mends Inductor where its code would be wrong, mostly for a size that may be 0 or 1, or that depends on data."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import sympy
from torch import SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_symbols

from compilepath._compat.patches import swapped
from compilepath._compat.probe import require

_ExternKernel = require("torch._inductor.ir:ExternKernel")
_FlexibleLayout = require("torch._inductor.ir:FlexibleLayout")
_TensorBox = require("torch._inductor.ir:TensorBox")
_tracing_context = require("torch._guards:TracingContext.get")
_Subgraph = require("torch._inductor.graph:SubgraphLowering")
_Lowering = require("torch._inductor.graph:GraphLowering")
_lower_output = require("torch._inductor.graph:GraphLowering.output")
_Min, _Max = (require(f"torch.utils._sympy.functions:{name}") for name in ("Min", "Max"))
_Sizes = require("torch._inductor.sizevars:SizeVarAllocator")
_Expansion = require("torch._inductor.ir:ExpandView")
_stock_expansion = require("torch._inductor.ir:ExpandView.make_reindexer")
_Node = require("torch._inductor.scheduler:SchedulerNode")
_stock_reshape_loops = require("torch._inductor.scheduler:SchedulerNode.recompute_size_and_body")
_ORDERINGS = tuple(require(f"torch._inductor.dependencies:{kind}Dep") for kind in ("Weak", "Star"))
_OrderedSet = require("torch.utils._ordered_set:OrderedSet")
_View = require("torch._inductor.ir:View")
_current = require("torch._inductor.virtualized:V")
require("torch._inductor.ir:View._dynamic_reshape_indexer")
for _name in ("check_equals", "evaluate_min", "evaluate_max"):
    require(f"torch._inductor.sizevars:SizeVarAllocator.{_name}")


@contextmanager
def with_fixes(saves_tensors: bool) -> Iterator[None]:
    """For one graph, under the compile lock."""
    with (
        swapped(
            _View, "_dynamic_reshape_indexer", staticmethod(partial(_index_reshape, _View._dynamic_reshape_indexer))
        ),
        # It takes n - 1 for the smaller of n - 1 and 0, because that divides 0. So `x[:-1]` would lose its gradient.
        swapped(_Sizes, "evaluate_min", lambda sizes, a, b: _extreme(_Min, sizes.statically_known_leq, a, b)),
        swapped(_Sizes, "evaluate_max", lambda sizes, a, b: _extreme(_Max, sizes.statically_known_geq, a, b)),
        swapped(_Expansion, "make_reindexer", _index_expansion),
        swapped(_Node, "recompute_size_and_body", _reshape_loops),
        swapped(_Lowering, "output", _output_with_traced_strides) if saves_tensors else nullcontext(),
    ):
        yield


def _index_expansion(expansion: Any) -> Callable[[Sequence[Any]], list[Any]]:
    """Inductor broadcasts only a constant 1, and not a symbol that it knows to be 1."""
    reindex, sizes = _stock_expansion(expansion), _current.graph.sizevars
    ones = [sizes.statically_known_equals(size, 1) for size in expansion.data.get_size()]
    return lambda index: [sympy.S.Zero if is_one else each for each, is_one in zip(reindex(index), ones)]


def _reshape_loops(node: Any, *args: Any, **kwargs: Any) -> None:
    """To fuse two loops on a CPU, Inductor reshapes one. It forgets which in-place writes that one must follow."""
    orderings = _OrderedSet(each for each in node.read_writes.reads if isinstance(each, _ORDERINGS))
    _stock_reshape_loops(node, *args, **kwargs)
    node.set_read_writes(node.read_writes.with_read(orderings).rename(node.mutation_renames))


def _extreme(kind: Any, always_wins: Callable[[Any, Any], bool], a: Any, b: Any) -> Any:
    return a if always_wins(a, b) else b if always_wins(b, a) else kind(a, b)


def _index_reshape(original: Any, old: Sequence[Any], new: Sequence[Any], dense_dim: int | None = None) -> Any:
    """From `[2 * n, 4]` to `[n, 8]`, Inductor pairs 8 with `8 * n` and takes n for 1. Every row is then row 0."""
    if dense_dim is not None or not free_symbols([*old, *new]):
        return original(old, new, dense_dim)
    try:
        with swapped(_current.graph.sizevars, "check_equals", _require_proof):
            return original(old, new)
    except (AssertionError, GuardOnDataDependentSymNode, IndexError):
        if len(old) > 1 and len(new) > 1:
            raise  # Inductor then goes by way of one flat dim
        return partial(index_before_reshape, old, new)


def _require_proof(left: Any, right: Any) -> None:
    if not _current.graph.sizevars.statically_known_equals(left, right):
        raise AssertionError(f"{left} may differ from {right}")


def index_before_reshape(old: Sequence[Any], new: Sequence[Any], index: Sequence[Any]) -> tuple[Any, ...]:
    modular, quotient = (require(f"torch.utils._sympy.functions:{name}") for name in ("ModularIndexing", "FloorDiv"))
    flat = sympy.Add(*(each * math.prod(new[dim + 1 :]) for dim, each in enumerate(index)))
    sizes = [_Max(size, 1) for size in old]  # Inductor tries the result on the first batch, which may be empty
    steps = [sympy.sympify(math.prod(sizes[dim + 1 :])) for dim in range(len(old))]
    return tuple(modular(flat, step, sizes[dim]) if dim else quotient(flat, step) for dim, step in enumerate(steps))


def _output_with_traced_strides(lowering: Any, target: Any, args: Any, kwargs: Any) -> Any:
    """Inductor may lay a saved tensor out anew, but can tell the backward graph only of constant strides."""
    if not isinstance(lowering, _Subgraph):
        count, nodes = _tracing_context().fw_metadata.num_forward, lowering.current_node.args[0]
        args = ([*args[0][:count], *map(_with_traced_strides, args[0][count:], nodes[count:])],)
    return _lower_output(lowering, target, args, kwargs)


def _with_traced_strides(result: Any, node: Any) -> Any:
    traced = getattr(node, "meta", {}).get("val")
    if not isinstance(traced, Tensor) or not free_symbols(traced):
        return result
    result = _TensorBox(_ExternKernel.realize_input(result))
    strides = [each.node.expr if isinstance(each, SymInt) else each for each in traced.stride()]
    is_alike = all(
        size == 1 or _unless_empty(wanted) == _unless_empty(found)
        for size, wanted, found in zip(result.get_size(), strides, result.get_stride())
    )
    is_settled = is_alike or not free_symbols([*strides, *result.get_stride()])
    if is_settled and not isinstance(result.get_layout(), _FlexibleLayout):
        return result
    return _ExternKernel.require_exact_strides(result, strides)


def _unless_empty(stride: Any) -> Any:
    """torch writes `max(1, n)` for a stride of n."""
    return sympy.sympify(stride).replace(_Max, lambda *sizes: _Max(*set(sizes) - {0, 1}))
