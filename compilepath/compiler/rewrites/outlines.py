"""Replaces outlines by their bodies."""

from torch import fx

from compilepath.compiler.nodes import calls_to
from compilepath.embedding.ops.outlines import BODIES


def fill_in_outlines(graph: fx.Graph) -> None:
    for node in calls_to(graph, *BODIES):
        node.target = BODIES[node.target]
