"""Rewrites of Dynamo's graph. They come before autograd, so they simplify the backward pass too."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from compilepath._compat.compiler import take_graph
from compilepath.compiler import progress
from compilepath.compiler.assumptions import checker_of_assumptions
from compilepath.compiler.data_sizes import refuse_wrong_guesses
from compilepath.compiler.rewrites.attention import attend_jagged
from compilepath.compiler.rewrites.catalogue_loss import tile_catalogue_losses
from compilepath.compiler.rewrites.dead_code import fill_in_outlines, remove_unread_features
from compilepath.compiler.rewrites.dense import fuse_gru_layers, fuse_layers, fuse_pair_products
from compilepath.compiler.rewrites.indices import check_indices
from compilepath.compiler.rewrites.nested import swap_in_parts
from compilepath.compiler.rewrites.padding import look_up_padded
from compilepath.compiler.rewrites.penalties import PenaltyRoute, swap_in_sums, swap_out_penalised
from compilepath.compiler.rewrites.plain_tables import swap_in_handles
from compilepath.compiler.rewrites.slices import join_slices
from compilepath.compiler.rewrites.small_sizes import guard_small_sizes
from compilepath.compiler.rewrites.sparse_products import swap_in_matrices
from compilepath.compiler.settings import Settings
from compilepath.compiler.writes import note_hidden_writes

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

_FOR_PENALTIES = {PenaltyRoute.SWEPT: swap_out_penalised, PenaltyRoute.LAZY: swap_in_sums}


def _rewrites_for(settings: Settings) -> list[Callable[[fx.Graph], None]]:
    """In the order they run."""
    has_dense_kernels = settings.dense_kernels and settings.kernels != "triton"
    return [
        look_up_padded,
        join_slices,
        remove_unread_features,
        fill_in_outlines,
        *([tile_catalogue_losses] if settings.dense_kernels else []),
        *([fuse_layers, fuse_gru_layers, fuse_pair_products] if has_dense_kernels else []),
        guard_small_sizes,
        check_indices,
    ]


def with_rewrites(
    graph: fx.GraphModule, inputs: Sequence[Any], settings: Settings, compiler: Compiler, penalties: PenaltyRoute
) -> Callable[..., Any]:
    """Compiles the rewritten graph. The result takes the original's inputs."""
    refuse_wrong_guesses(graph.graph)
    check_assumptions = checker_of_assumptions(graph)
    take_graph(graph)
    with_parts = swap_in_parts(graph.graph, inputs)
    inputs = with_parts(inputs)
    parts = [part for part in graph.modules() if isinstance(part, fx.GraphModule)]
    for part in parts:
        note_hidden_writes(part.graph)
    if settings.dense_kernels:
        for part in parts:  # first, while a table of biases is still a plain tensor
            attend_jagged(part.graph, settings.kernels)
    with_carriers = swap_in_matrices(graph.graph, inputs)
    inputs = with_carriers(inputs)
    with_penalties = _FOR_PENALTIES[penalties](graph.graph, inputs) if penalties in _FOR_PENALTIES else list
    inputs = with_penalties(inputs)
    with_handles = swap_in_handles(graph, inputs, settings.kernels, penalties is PenaltyRoute.SWEPT)
    for part in parts:
        for rewrite in _rewrites_for(settings):
            rewrite(part.graph)
        part.recompile()
    progress.now_at("tracing the backward pass and generating code")
    compiled = compiler(graph, with_handles(inputs))

    def run(*arguments: Any) -> Any:
        if check_assumptions is not None:
            check_assumptions(arguments)
        return compiled(*with_handles(with_penalties(with_carriers(with_parts(arguments)))))

    return run
