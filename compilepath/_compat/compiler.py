"""Tracing to ATen, and Inductor."""

import contextlib
import copy
import functools
import hashlib
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts

from compilepath._compat.cpp_builds import without_needless_probes
from compilepath._compat.lowering import lower
from compilepath._compat.old_inductor import with_empty_softmax
from compilepath._compat.patches import swapped
from compilepath._compat.probe import require
from compilepath._compat.shapes import caching_every_guard, fix_sizes_held_to_one, fixing_small_sizes_on_failure

if TYPE_CHECKING:
    _CustomGraphPass = object
else:
    _CustomGraphPass = require("torch._inductor.custom_graph_pass:CustomGraphPass")

_compile_fx = require("torch._inductor.compile_fx:compile_fx")
_inductor_config = require("torch._inductor:config")
_autograd_config = require("torch._functorch:config")
_graph_compile = require("torch._functorch._aot_autograd:graph_compile")
require("torch._functorch._aot_autograd.graph_compile:collect_bw_donated_buffer_idxs")
_mode_options = require("torch._inductor:list_mode_options")
_shape_config = require("torch.fx.experimental:_config")
_tracing_context = require("torch._guards:TracingContext.get")
_python_dispatcher = require("torch._dispatch.python:enable_python_dispatcher")
_counters = require("torch._dynamo.utils:counters")
_detect_fake_mode = require("torch._guards:detect_fake_mode")
_FakeTensor = require("torch._subclasses:FakeTensor")
_is_functorch_wrapper = require("torch:_C._functorch.is_functorch_wrapped_tensor")
require("torch.compiler:_is_compiling_flag")
_no_autocast = require("torch:_C._DisableAutocast")

# What `fullgraph=True` raises when a function does not fit in one graph.
NOT_ONE_GRAPH = tuple(
    require(f"torch._dynamo.exc:{name}")
    for name in ("Unsupported", "UserError", "FailOnRecompileLimitHit", "UncapturedHigherOrderOpError")
)

_WITHOUT_AUTOGRAD_CACHE = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
_ASSERTIONS = (torch._check, torch.ops.aten._assert_scalar.default, torch.ops.aten.sym_constrain_range_for_size.default)

GraphPass = Callable[[fx.Graph], None]


def inductor_options(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """`torch.compile`'s `mode` and `options` as Inductor settings."""
    settings = {**(_mode_options(mode) if mode else {}), **{k.replace("-", "_"): v for k, v in options.items()}}
    unknown = settings.keys() - _inductor_config.get_config_copy().keys()
    if unknown:
        raise ValueError(f"unknown option {min(unknown)!r}; torch._inductor.list_options() names the known ones")
    return settings


def has_option(name: str) -> bool:
    return hasattr(_inductor_config, name)


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    """Unless torch 2.11 is told so, compiled calls in other threads take this trace for FX's own, and raise."""
    with swapped(torch.compiler, "_is_compiling_flag", True), fixing_small_sizes_on_failure():
        fix_sizes_held_to_one()
        yield
        fix_sizes_held_to_one()


def run_inductor(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    settings: dict[str, Any],
    passes: Sequence[GraphPass],
    lowers_backward: bool = True,
) -> Callable[..., Any]:
    """`passes` see the functional ATen graph, ahead of Inductor's own."""
    hook = "post_grad_custom_pre_pass"
    users_pass = settings.get(hook, getattr(_inductor_config, hook))
    ours = _Passes(passes, users_pass)
    keywords = {"config_patches": {**without_needless_probes(), **settings, hook: ours}, **with_empty_softmax(settings)}
    # AOTAutograd's cache keeps no backward graph for compiled autograd. Nor does it keep the guard on a float that it
    # has compiled in, so it would serve one value's code for all the later ones.
    cached = lowers_backward and not any(map(_is_changing_float, graph.graph.nodes))
    with (
        _autograd_config.patch({} if cached else _WITHOUT_AUTOGRAD_CACHE),
        _compiling(),
        _keeping_saved_tensors(),
        caching_every_guard(),
    ):
        return _compile_fx(
            graph, list(inputs), inner_compile=functools.partial(lower, ours, lowers_backward), **keywords
        )


def _keeping_saved_tensors() -> contextlib.AbstractContextManager[None]:
    """A backward graph that may overwrite them refuses `retain_graph`. torch's own setting would have to stay off."""
    return swapped(_graph_compile, "collect_bw_donated_buffer_idxs", lambda *graphs: [])


def _is_changing_float(node: fx.Node) -> bool:
    number = node.meta.get("example_value", node.meta.get("val"))
    return isinstance(number, torch.SymFloat) and not all(each.is_integer for each in number.node._expr.free_symbols)


def run_inductor_on_forward(
    graph: fx.GraphModule, inputs: Sequence[Any], settings: dict[str, Any], passes: Sequence[GraphPass]
) -> Callable[..., Any]:
    """For a graph whose backward pass compiled autograd will take."""
    log = logging.getLogger("torch._functorch._aot_autograd.graph_compile")
    log.addFilter(_is_not_about_unused_backward)
    try:
        return run_inductor(graph, inputs, settings, passes, False)
    finally:
        log.removeFilter(_is_not_about_unused_backward)


def _is_not_about_unused_backward(record: logging.LogRecord) -> bool:
    """Inductor refuses a backward graph with hooks on modules, and says so at length. That graph never runs."""
    return "failed to eagerly compile backwards" not in str(record.msg)


class _Passes(_CustomGraphPass):
    def __init__(self, passes: Sequence[GraphPass], users_pass: Any) -> None:
        self._passes, self._users_pass = passes, users_pass
        # Inductor's cache key leaves this setting out, although the guards depend on it.
        self._oblivious = _shape_config.backed_size_oblivious

    def __call__(self, graph: fx.Graph) -> None:
        for run in self._passes:
            run(graph)
        if self._users_pass is not None:
            self._users_pass(graph)

    def uuid(self) -> Any:
        """Part of the key of Inductor's cache. None turns that cache off."""
        users = "" if self._users_pass is None else getattr(self._users_pass, "uuid", lambda: None)()
        names = tuple(run.__name__ for run in self._passes)
        return None if users is None else (_source_digest(), names, self._oblivious, users)


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def fake_inputs(inputs: Sequence[Any]) -> list[Any]:
    """The backend's example inputs as fake tensors, with the symbols that Dynamo gave them."""
    context = _tracing_context()

    def fake(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        symbols = context.tensor_to_context.get(value)
        source = symbols and symbols.tensor_source
        return context.fake_mode.from_tensor(
            value, static_shapes=symbols is None, symbolic_context=symbols, source=source, trace=False
        )

    return [fake(value) for value in inputs]


def fake_like(tensor: Tensor) -> Tensor:
    with _tracing_context().fake_mode:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def trace_to_aten(function: Callable[..., Any], fakes: Sequence[Any]) -> fx.GraphModule:
    with (
        _tracing_context().fake_mode,
        _python_dispatcher(),
        fx.traceback.preserve_node_meta(),
        _compiling(),
    ):
        return make_fx(function)(*fakes)


def replay(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """Runs a graph under `trace_to_aten`, so that its data-dependent sizes keep their symbols."""
    return PropagateUnbackedSymInts(graph).run(*inputs)


def autocast_off() -> contextlib.AbstractContextManager[None]:
    return _no_autocast()


@contextlib.contextmanager
def fake_mode_of(fakes: Any) -> Iterator[None]:
    with _detect_fake_mode(fakes), _python_dispatcher():
        yield


def graphs_compiled() -> int:
    """How many graphs this process has handed to AOTAutograd."""
    return _counters["aot_autograd"]["total"]


def was_written(fake: Tensor) -> bool:
    """Whether the traced code changed this tensor, or a view of it, in place."""
    return fake.is_inference() or fake._version > 0 or hasattr(fake, "compilepath_written")


def mark_written(fake: object) -> None:
    if isinstance(fake, Tensor):
        fake.compilepath_written = True  # type: ignore[attr-defined]


def is_plain_fake(value: object) -> bool:
    """Whether a traced value is an ordinary tensor: no subclass, and not inside `vmap` or the like."""
    return type(value) is _FakeTensor and not _is_functorch_wrapper(value)


def writes_in_place(node: fx.Node) -> bool:
    return hasattr(node.target, "_schema") and node.target._schema.is_mutable


def is_assertion(node: fx.Node) -> bool:
    return node.target in _ASSERTIONS


def source_name(placeholder: fx.Node) -> str:
    """The input as the user would spell it."""
    return readable(getattr(placeholder, "_dynamo_source", placeholder).name)


def readable(source: str) -> str:
    source = re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", source)
    source = re.sub(r"\.__closure__\[\d+\]\.cell_contents", "", source)
    return re.sub(r"\b[LG]\['([^']*)'\]", r"\1", source).removeprefix("function.")


def take_graph(module: fx.GraphModule) -> None:
    """Lets a backend remove inputs. Dynamo goes on to read the arguments of its call from the graph that it made."""
    originals, module.graph = module.graph.find_nodes(op="placeholder"), copy.deepcopy(module.graph)
    for node, original in zip(module.graph.find_nodes(op="placeholder"), originals):
        if hasattr(original, "_dynamo_source"):
            node._dynamo_source = original._dynamo_source


def stand_for(placeholder: fx.Node, tensor: Tensor) -> Tensor:
    """Makes an input of Dynamo's graph take this tensor, of fixed size, in place of what it was traced with."""
    placeholder.meta["example_value"] = _tracing_context().fake_mode.from_tensor(tensor, static_shapes=True)
    placeholder.meta["tensor_dict"] = {}
    placeholder._dynamo_source = getattr(placeholder, "_dynamo_source", None)  # type: ignore[attr-defined]
    return tensor


def stationary_inputs(graph: fx.GraphModule, inputs: Sequence[Any]) -> set[int]:
    """The positions of the parameters and buffers among the inputs of Dynamo's graph."""
    return {
        index
        for index, node in enumerate(graph.graph.find_nodes(op="placeholder"))
        if isinstance(inputs[index], torch.nn.Parameter)
        or node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    }
