"""Inductor's last stage, which turns one ATen graph into code, and what runs when that fails."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from compilepath._compat import buffers, cpp_builds, unbacked
from compilepath._compat.inductor_fixes import with_fixes
from compilepath._compat.old_inductor import for_every_size
from compilepath._compat.patches import swapped
from compilepath._compat.probe import require
from compilepath.errors import describe_failure, warn_slow

_stock_lowering = require("torch._inductor.compile_fx:compile_fx_inner")
_boxed = require("torch._functorch.aot_autograd:make_boxed_func")
_shape_config = require("torch.fx.experimental:_config")
_Wrapper = require("torch._inductor.codegen.wrapper:PythonWrapperCodegen")
_write_header = require("torch._inductor.codegen.wrapper:PythonWrapperCodegen.write_header")

# It rebinds two names of the generated module. As part of the code, it also holds when that comes from a cache.
_OUR_HEADER = f"""
from {buffers.__name__} import empty_strided_cpu
from {cpp_builds.__name__} import JoinedCompile
async_compile = JoinedCompile()
"""


def _write_our_header(wrapper: Any) -> None:
    _write_header(wrapper)
    wrapper.header.splice(_OUR_HEADER)


@for_every_size
def _compile_fx_inner(graph: fx.GraphModule, inputs: Sequence[Any], **keywords: Any) -> Any:
    with with_fixes(saves_tensors=not keywords.get("is_inference") and not keywords.get("is_backward")):
        return _stock_lowering(graph, inputs, **keywords)


@swapped(_Wrapper, "write_header", _write_our_header)
def lower(
    passes: Callable[[fx.Graph], None],
    lowers_backward: bool,
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    **keywords: Any,
) -> Any:
    """Inductor runs `passes` itself. They are given here for a graph that it cannot compile."""
    if keywords.get("is_backward"):
        if not lowers_backward:
            return _boxed(graph)
        traced = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
        inputs = [_with_symbolic_strides(*pair) for pair in zip(inputs, traced)]
    if not any(isinstance(each, Tensor) and each.is_cuda for each in inputs):
        cpp_builds.start_precompiling_header()
    untouched = copy.deepcopy(graph.graph)
    try:
        return _compile_fx_inner(graph, inputs, **keywords)
    except Exception as error:
        failure = describe_failure(error)
    if _shape_config.backed_size_oblivious:
        # Some operators, such as `diagonal`, must compare two sizes. Without this setting they may guard on that.
        try:
            with _shape_config.patch(backed_size_oblivious=False):
                return _compile_fx_inner(_with_graph(graph, copy.deepcopy(untouched)), inputs, **keywords)
        except Exception as error:
            failure = describe_failure(error)
    if unbacked.give_up():
        return _boxed(graph)  # it never runs. AOTAutograd would swallow an exception from a backward graph.
    warn_slow(f"a graph runs one operator at a time, because {failure}.", always=True)
    interpreted = _with_graph(graph, untouched)
    passes(interpreted.graph)
    interpreted.recompile()
    return _boxed(interpreted)


def _with_graph(module: fx.GraphModule, graph: fx.Graph) -> fx.GraphModule:
    twin = fx.GraphModule(module, graph)
    twin.meta.update(module.meta)
    return twin


def _with_symbolic_strides(given: Any, traced: Any) -> Any:
    """AOTAutograd fixes a saved tensor's strides at the first batch's. `with_fixes` keeps them as traced."""
    if not isinstance(given, Tensor) or not isinstance(traced, Tensor):
        return given
    return traced if free_symbols(traced.stride()) else given
