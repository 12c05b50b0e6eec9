"""One-line assertions for your own test suite.

Each takes a list of batches, or one example from which it derives `awkward_batches`. It leaves the model as it was,
and if it fails, its message holds `explain`'s report.
"""

from compilepath.testing.assertions import (
    assert_export_round_trips,
    assert_matches_eager,
    assert_no_recompiles,
    assert_one_graph,
)
from compilepath.testing.awkward import awkward_batches

__all__ = [
    "assert_export_round_trips",
    "assert_matches_eager",
    "assert_no_recompiles",
    "assert_one_graph",
    "awkward_batches",
]
