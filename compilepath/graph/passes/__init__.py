"""Rewrites of the functional ATen graph, in the order they run."""

from compilepath.graph.passes.guard_writes import guard_writes

PASSES = (guard_writes,)
