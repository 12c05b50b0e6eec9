"""Carries ids between ranks in two collectives: their counts and the batch's status first, then the ids."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from compilepath.distributed.collection import ShardedCollection
from compilepath.distributed.input_dist import InputDist, Message, Outgoing
from compilepath.distributed.ranks import Ranks
from compilepath.distributed.sources import LayoutChanged
from compilepath.distributed.spans import upload
from compilepath.errors import InvalidBatchError

_VALID, _INVALID, _LAYOUT_CHANGED = range(3)  # a batch's status


class IdsAllToAll:
    """The ids for some calls of sharded collections. With an `error`, this rank only tells the others."""

    def __init__(
        self, ranks: Ranks, collections: Sequence[ShardedCollection], outgoing: list[Outgoing], error: Exception | None
    ) -> None:
        self._ranks, self._collections, self._outgoing, self._error = ranks, collections, outgoing, error
        status = _VALID if error is None else _LAYOUT_CHANGED if isinstance(error, LayoutChanged) else _INVALID
        self._statuses = [status] if ranks.everyone.size == 1 else []
        self._job_statuses = ranks.job and _JobStatuses(ranks.job, status)
        self._work: Any = None
        self._sent: Any = None
        self._received: Any = None
        if ranks.size == 1:
            return
        # The header has a column for the status, and then room for each collection's feature shards on any rank.
        self._columns = np.cumsum([1, *(max(map(len, each.placement.pieces)) for each in collections)]).tolist()
        header = np.zeros((ranks.size, 2, self._columns[-1]), dtype=np.int64)
        header[:, 0, 0] = status
        for each, first in zip(outgoing, self._columns):
            for rank, message in enumerate(each.messages):
                header[rank, :, first : first + message.counts.shape[1]] = message.counts
        self._sent = upload(header, ranks.device)
        self._received = torch.empty_like(self._sent)
        self._work = dist.all_to_all_single(self._received, self._sent, group=ranks.group, async_op=True)

    def advance(self) -> None:
        """Waits for the counts and sends the ids, if that has not been done."""
        if self._statuses:
            return
        if self._job_statuses:
            self._statuses = self._job_statuses.wait()
        if self._ranks.size == 1:
            return
        self._work.wait()
        header, self._work = self._received.cpu().numpy(), None
        self._statuses = self._statuses or header[:, 0, 0].tolist()
        if any(self._statuses) or self._columns[-1] == 1:
            return
        ranks, words = self._ranks, []
        self._counts = []
        for collection, first in zip(self._collections, self._columns):
            counts = header[:, :, first : first + len(collection.placement.pieces[ranks.own])]
            self._counts.append(counts)
            words.append(_words_for(collection.input_dist, counts))
        self._words = np.stack(words, axis=1)
        parts = [
            [part.view(torch.int32) for each in self._outgoing for part in each.messages[rank].parts()]
            for rank in range(ranks.size)
        ]
        self._sent = torch.cat([part for own in parts for part in own])
        self._received = self._sent.new_empty(int(self._words.sum()))
        sizes = self._words.sum((1, 2)).tolist(), [sum(part.numel() for part in own) for own in parts]
        self._work = dist.all_to_all_single(self._received, self._sent, *sizes, group=ranks.group, async_op=True)

    def layout_changed_everywhere(self) -> bool:
        """After `advance`."""
        return all(status == _LAYOUT_CHANGED for status in self._statuses)

    def was_refused(self) -> bool:
        """Whether all ranks know that some rank's batch is bad."""
        return any(self._statuses)

    def finish(self) -> list[dict[str, Tensor]]:
        """The graph's inputs for each call. If any rank's batch is bad, every rank raises."""
        self.advance()
        if any(self._statuses):
            raise self._error_of_any_rank()
        received: Any = [each.messages for each in self._outgoing]
        if self._work is not None:
            self._work.wait()
            parts = iter(self._received.split_with_sizes(self._words.ravel().tolist()))
            received = [[] for _ in self._collections]
            for rank in range(self._ranks.size):
                for messages, collection, counts in zip(received, self._collections, self._counts):
                    messages.append(_next_message(collection.input_dist, counts[rank], parts))
        return list(map(ShardedCollection.inputs, self._collections, self._outgoing, received))

    def _error_of_any_rank(self) -> Exception:
        """A rank that has an error raises its own, and the others say whose it was."""
        error = self._error
        texts = self._ranks.everyone.gather(None if error is None else str(error) or type(error).__name__)
        rank = next(rank for rank, text in enumerate(texts) if text is not None)
        return InvalidBatchError(f"on rank {rank}, {texts[rank]}") if error is None else error

    def tensors(self) -> tuple[Any, ...]:
        """Holds those made so far that `finish` or the graph will read."""
        return self._outgoing, self._sent, self._received


class _JobStatuses:
    """Other sharding groups average their dense gradients with this one, so a bad batch must stop them too."""

    def __init__(self, job: Ranks, status: int) -> None:
        self._statuses = upload(status * (np.arange(job.size) == job.own), job.device)
        self._work: Any = dist.all_reduce(self._statuses, group=job.group, async_op=True)

    def wait(self) -> list[int]:
        self._work.wait()
        return self._statuses.tolist()


def _words_for(input_dist: InputDist, counts: np.ndarray) -> np.ndarray:
    """For each rank, the size of its lengths, ids and weights in words of 4 bytes."""
    (lengths, ids), words = counts.sum(2).T, input_dist.id_type.itemsize // 4
    return np.stack([lengths * words, ids * words, ids * input_dist.placement.sends_weights], axis=1)


def _next_message(input_dist: InputDist, counts: np.ndarray, parts: Iterator[Tensor]) -> Message:
    lengths, ids, weights = next(parts), next(parts), next(parts)
    if input_dist.id_type != torch.int32:
        lengths, ids = (each.clone().view(input_dist.id_type) for each in (lengths, ids))  # the copy aligns them
    pooled, weighted = input_dist.placement.pooled, input_dist.placement.sends_weights
    return Message(counts, [lengths] * pooled, [ids], [weights.view(torch.float32)] * weighted)
