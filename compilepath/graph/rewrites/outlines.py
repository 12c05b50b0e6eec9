"""Replaces outlines by their bodies."""

from torch import fx

from compilepath.graph.nodes import calls_to
from compilepath.ops.outlines import BODIES


def fill_in_outlines(graph: fx.Graph) -> None:
    for node in calls_to(graph, *BODIES):
        node.target = BODIES[node.target]
