"""Looks a sequence up straight into its padded form."""

from typing import Any

from torch import fx

from compilepath._compat.compiler import was_written
from compilepath.compiler.nodes import calls_to
from compilepath.embedding.ops.jagged import pad_rows
from compilepath.embedding.ops.sequences import padded_sequence, sequence_lengths, sequence_rows


def look_up_padded(graph: fx.Graph) -> None:
    """The number of the feature's ids then needs no symbol, and on a GPU no synchronisation."""
    for rows in calls_to(graph, sequence_rows):
        # Any other user might change the rows in place, and needs the symbol anyway.
        users = list(rows.users)
        if len(users) != 1 or users[0].target is not pad_rows:
            continue
        padded: Any = users[0]
        _, converted, length, padding = padded.args
        lengths = converted.args[0] if converted.target == "to" else converted
        if (
            lengths.target is sequence_lengths
            and lengths.args[:3] == rows.args[2:5]
            and not was_written(converted.meta["example_value"])
        ):
            padded.target, padded.args = padded_sequence, (*rows.args[:-1], lengths.args[3], length, padding)
