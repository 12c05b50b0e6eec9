"""The tickets that stand for an all-to-all's splits."""

import pytest

from compilepath.embedding.ops.exchange import splits_of, ticket_for


def test_a_ticket_means_the_same_splits_or_none():
    ticket = ticket_for([1, 2], [3, 4])
    assert ticket_for([1, 2], [3, 4]) == ticket != ticket_for([2, 1], [3, 4])
    assert (splits_of(ticket, False), splits_of(ticket, True)) == (([1, 2], [3, 4]), ([3, 4], [1, 2]))
    assert ticket not in [ticket_for([size], [0]) for size in range(2000)]
    with pytest.raises(RuntimeError, match="backward pass must come within"):
        splits_of(ticket, True)
